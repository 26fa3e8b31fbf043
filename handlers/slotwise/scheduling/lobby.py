"""Bounds the requests that are not admitted yet. One can be refused, and can evict nobody."""

from slotwise.common.errors import RequestError
from slotwise.scheduling.budget import Budget
from slotwise.settings.model import Settings

SMALL_BYTES = 1 << 16  # up to this, a body or a reply is bounded by the count of requests alone


def byte_budget(settings: Settings) -> int:
    """Return the bytes for the lobby. Admitted requests and unread replies have as many again."""
    return max(settings.max_held_bytes, 8 * settings.max_request_bytes) // 2


class Lobby:
    def __init__(self, settings: Settings) -> None:
        # A tenant that is alone gets half, which is as many as could be admitted.
        self.requests: Budget[Seat] = Budget(2 * max(settings.max_pending_requests, 256) + 2)
        self.bytes: Budget[Seat] = Budget(byte_budget(settings))


class Seat:
    """One request's place in the lobby. It needs none until it has to wait for something."""

    __slots__ = ("_lobby",)

    def __init__(self, lobby: Lobby) -> None:
        self._lobby = lobby

    def __enter__(self) -> "Seat":
        return self

    def __exit__(self, *_: object) -> None:
        self._lobby.requests.remove(self)
        self._lobby.bytes.remove(self)

    def take(self, tenant: str, size: int = 0) -> None:
        """Count the request and its body's bytes under this tenant alone, or raise a 429."""
        self.__exit__()
        lobby = self._lobby
        if not lobby.requests.leaves_room(tenant, 1):
            raise RequestError("the server is busy: too many requests are being read", 429)
        if size > SMALL_BYTES:
            if not lobby.bytes.leaves_room(tenant, size):
                message = (
                    "the server is busy: too many bytes are being read (option.max_held_bytes)"
                )
                raise RequestError(message, 429)
            lobby.bytes.add(tenant, self, size)
        lobby.requests.add(tenant, self, 1)

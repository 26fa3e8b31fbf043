"""Where a request's rendered bytes wait for the host to carry them."""

from collections.abc import Callable

import orjson

from slotwise.common.errors import RequestError

JSON = "application/json"

# Java writes a failure's body itself and escapes these. Every host then sends the same bytes.
_AS_JAVA = [(char.encode(), b"\\u%04x" % ord(char)) for char in "<>&='"]


def error_body(error: RequestError, request_id: str | None = None) -> bytes:
    body: dict[str, str | int] = {"error": error.message, "code": error.status}
    if request_id is not None:
        body["request_id"] = request_id
    encoded = orjson.dumps(body)
    for char, escape in _AS_JAVA:
        encoded = encoded.replace(char, escape)
    return encoded


def nested_error(error: RequestError) -> dict[str, object]:
    """Describe a failure as OpenAI does."""
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    inner = {"message": error.message, "type": kind, "param": error.param, "code": error.status}
    return {"error": inner}


class ReplyBuffer:
    """Written on the event loop and read by one host, which may be on another thread.

    `headers` are final once there are bytes or the box is done. `error` is set only for a failure
    that came before the first byte; a later one is a record among the bytes.
    """

    __slots__ = (
        "_taken",
        "body_id",
        "chunks",
        "done",
        "error",
        "headers",
        "notify",
        "whole",
        "written",
    )

    def __init__(self, notify: "Callable[[ReplyBuffer], None]") -> None:
        self.notify = notify
        self.headers: dict[str, str] = {}
        self.chunks: list[bytes] = []
        self.error: RequestError | None = None
        self.body_id: str | None = None
        self.done = False
        self.whole = True
        self.written = self._taken = 0

    @property
    def unsent(self) -> int:
        return self.written - self._taken

    def add(self, data: bytes) -> None:
        self.chunks.append(data)
        self.written += len(data)

    def close(self, data: bytes = b"", error: RequestError | None = None) -> None:
        if data:
            self.add(data)
        self.error = error
        self.done = True
        self.notify(self)

    def take(self, most: int) -> tuple[bytes, bool]:
        """Remove up to `most` bytes, never part of a character, and say if they are the last."""
        done = self.done  # read first: all bytes are in by the time it is set
        chunks = self.chunks
        count = len(chunks)
        data = chunks[0] if count == 1 else b"".join(chunks[:count])
        if len(data) > most:
            while data[most] & 0xC0 == 0x80:
                most -= 1
            chunks[:count] = [data[most:]]
            data, done = data[:most], False
        else:
            del chunks[:count]
        self._taken += len(data)
        return data, done

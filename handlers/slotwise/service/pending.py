"""Bounds the requests and sequences that are running or waiting, and chooses whom to refuse.

When a bound is reached, the tenant that holds the most loses its newest request. That is the one
that is arriving, if it is that tenant's.

Invariant: a request is under exactly one tenant, the one in its `pending_as`, or under none.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from slotwise.common.errors import RequestError
from slotwise.service.live import LiveRequest
from slotwise.settings.model import Settings
from slotwise.settings.tenants import PerTenant


@dataclass(slots=True)
class _Held:
    requests: dict[LiveRequest, int] = field(default_factory=dict)  # sequences, oldest first
    sequences: int = 0


class Pending:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._tenant_caps = PerTenant.parse(settings.tenant_max_pending, math.inf)
        self._held: dict[str, _Held] = {}
        self._requests = self._sequences = 0

    def __len__(self) -> int:
        return self._requests

    def __iter__(self) -> Iterator[LiveRequest]:
        return iter([live for held in self._held.values() for live in held.requests])

    def count(self, live: LiveRequest, sequences: int = 0) -> None:
        """Count a request under its tenant, or raise a 429. Call it again as more is known."""
        self.remove(live)
        tenant, settings = live.tenant, self._settings
        own = self._held.get(tenant, _Held())
        self._check_size(sequences, self._tenant_caps.of(tenant), "tenant_max_pending")
        self._check_size(sequences, settings.max_pending_sequences, "max_pending_sequences")
        if own.sequences + sequences > self._tenant_caps.of(tenant):
            raise RequestError(
                f"the tenant has {own.sequences} sequences pending (option.tenant_max_pending)", 429
            )
        if self._requests >= settings.max_pending_requests:
            error = _busy(settings.max_pending_requests, "requests")
            self._shed(len(own.requests) + 1, lambda held: len(held.requests), error)
        while self._sequences + sequences > settings.max_pending_sequences:
            error = _busy(settings.max_pending_sequences, "sequences")
            self._shed(own.sequences + sequences, lambda held: held.sequences, error)
        self._held[tenant], live.pending_as = own, tenant
        own.requests[live] = sequences
        own.sequences += sequences
        self._requests += 1
        self._sequences += sequences

    def remove(self, live: LiveRequest) -> None:
        tenant, live.pending_as = live.pending_as, None
        if tenant is None:
            return
        held = self._held[tenant]
        sequences = held.requests.pop(live)
        held.sequences -= sequences
        self._requests -= 1
        self._sequences -= sequences
        if not held.requests:
            del self._held[tenant]

    def _check_size(self, sequences: int, most: float, option: str) -> None:
        """A request that could never fit must not be told to try again."""
        if sequences > most:
            raise RequestError(
                f"the request has {sequences} sequences; option.{option} is {most:g}"
            )

    def _shed(self, would_hold: int, size: Callable[[_Held], int], error: RequestError) -> None:
        largest = max(self._held.values(), key=size)
        if not self._settings.fair_scheduling or size(largest) <= would_hold:
            raise error
        newest = next(reversed(largest.requests))
        self.remove(newest)
        newest.stop(error)


def _busy(most: int, what: str) -> RequestError:
    message = f"the server is busy: {most} {what} are pending (option.max_pending_{what})"
    return RequestError(message, 429)

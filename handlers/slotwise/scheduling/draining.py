"""Makes room for an adapter when every loaded one is busy. The scheduler drives it.

Example: the engine holds adapters a and b, both are busy, and a sequence for c is next. a becomes
DRAINING, so its new sequences wait. When its running ones end, c takes its place. If they have not
ended after a quarter of a second, a is opened again and b is drained instead. The time limit
doubles after each round, so it soon exceeds the length of any sequence, and yet one very long
stream does not hold up its adapter's other requests.

Invariant: at most one adapter is DRAINING.
"""

import asyncio
from collections.abc import Callable

from slotwise.adapters.registration import AdapterState, Registration
from slotwise.adapters.residency import Residency

_FIRST_SECONDS = 0.25


class Drainer:
    """Each method returns whether an adapter's state has changed."""

    def __init__(self, residency: Residency, on_expiry: Callable[[], None]) -> None:
        self._residency, self._on_expiry = residency, on_expiry
        self._draining: Registration | None = None
        self._tried: set[Registration] = set()  # in this round
        self._seconds = _FIRST_SECONDS
        self._timer: asyncio.TimerHandle | None = None

    def make_room_for(self, entry: Registration) -> bool:
        if self._residency.start_loading(entry, may_evict=True):
            self.stop()
            return True
        if self.draining:
            return False
        return self._drain_next()

    @property
    def draining(self) -> Registration | None:
        entry = self._draining
        return entry if entry and entry.state is AdapterState.DRAINING else None

    def stop(self) -> bool:
        self._tried.clear()
        self._seconds = _FIRST_SECONDS
        return self._reopen()

    def _drain_next(self) -> bool:
        self._reopen()
        resident = self._residency.resident
        candidates = [e for e in resident if e.state is AdapterState.LOADED and not e.pin]
        if not candidates:
            return False
        if self._tried.issuperset(candidates):
            self._tried.clear()
            self._seconds *= 2
        self._draining = next(entry for entry in candidates if entry not in self._tried)
        self._draining.move_to(AdapterState.DRAINING)
        self._tried.add(self._draining)
        self._timer = asyncio.get_running_loop().call_later(self._seconds, self._expire)
        return True

    def _expire(self) -> None:
        self._reopen()
        self._on_expiry()

    def _reopen(self) -> bool:
        entry, self._draining = self._draining, None
        if self._timer:
            self._timer.cancel()
        if entry is None or entry.state is not AdapterState.DRAINING:
            return False
        entry.move_to(AdapterState.LOADED)
        return True

"""Decides when each sequence goes to the engine. All waiting happens here.

A sequence is waiting, then running, then gone. It waits for two things: a place in the engine,
and its adapter. Smaller `priority` numbers go first, and equal ones in the order of arrival.

Invariants, which hold whenever `_dispatch` has returned:

- No sequence waits while the engine has a place for it and its adapter is LOADED.
- If the first sequence in the order needs an adapter, that adapter is LOADING, or room is being
  made for it. Meanwhile later sequences that can run do run.
- At most one adapter is DRAINING.

Example: the engine holds adapters a and b, both are busy, and a sequence for c arrives. a becomes
DRAINING, so its new sequences wait. When its running ones end, c takes its place. If they have not
ended after a quarter of a second, a is opened again and b is drained instead. The time limit
doubles after each round, so it soon exceeds the length of any sequence, and yet one very long
stream does not hold up its adapter's other requests.
"""

import asyncio
import contextlib
import copy
import heapq
import itertools
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from slotwise.adapters.registration import AdapterState, Registration
from slotwise.adapters.residency import Residency

_FIRST_DRAIN_SECONDS = 0.25


@dataclass(order=True, slots=True)
class _Ticket:
    priority: int
    arrival: int
    entry: Registration | None = field(compare=False)
    # Done when the sequence may start. A cancelled ticket stays in its queue until it is first.
    turn: "asyncio.Future[None]" = field(compare=False)


def _is_ready(entry: Registration | None) -> bool:
    return entry is None or entry.state is AdapterState.LOADED


class Scheduler:
    """Create it, and call its methods, on the event loop."""

    def __init__(self, batch_size: int, residency: Residency) -> None:
        # The engine queues a few sequences itself, so that it never idles between two of ours.
        self._places = batch_size + max(1, batch_size // 4)
        self._residency = residency
        residency.on_change = self._dispatch
        self._loop = asyncio.get_running_loop()
        self._queues: dict[Registration | None, list[_Ticket]] = {}  # a heap for each adapter
        self._arrivals = itertools.count()
        self._running: Counter[int] = Counter()  # by priority
        self._draining: Registration | None = None
        self._drained: set[Registration] = set()  # in this round
        self._drain_seconds = _FIRST_DRAIN_SECONDS
        self._drain_timer: asyncio.TimerHandle | None = None

    @contextlib.asynccontextmanager
    async def place(self, entry: Registration | None, priority: int) -> AsyncIterator[None]:
        """Wait until a sequence may run, and keep its place and its adapter until it has."""
        if not self._queues and _is_ready(entry) and self._has_place(priority):
            self._start(entry, priority)
        else:
            await self._wait(entry, priority)
        try:
            yield
        finally:
            self._end(entry, priority)

    async def _wait(self, entry: Registration | None, priority: int) -> None:
        ticket = _Ticket(priority, next(self._arrivals), entry, self._loop.create_future())
        heapq.heappush(self._queues.setdefault(entry, []), ticket)
        if entry:
            entry.waiting += 1
        self._dispatch()
        try:
            await ticket.turn
        except asyncio.CancelledError:
            if ticket.turn.cancelled():
                self._dispatch()
            elif ticket.turn.exception() is None:  # its turn came just before it was cancelled
                self._end(entry, priority)
            raise

    def _has_place(self, priority: int) -> bool:
        """Less urgent sequences do not count, since the engine will put this one before them."""
        ahead = sum(count for other, count in self._running.items() if other <= priority)
        return ahead < self._places

    def _start(self, entry: Registration | None, priority: int) -> None:
        self._running[priority] += 1
        if entry:
            entry.running += 1
            self._residency.note_use(entry)

    def _end(self, entry: Registration | None, priority: int) -> None:
        self._running[priority] -= 1
        if not self._running[priority]:
            del self._running[priority]
        if entry:
            entry.running -= 1
        if self._queues:
            self._dispatch()

    def _pop(self, entry: Registration | None) -> _Ticket:
        ticket = heapq.heappop(self._queues[entry])
        if not self._queues[entry]:
            del self._queues[entry]
        if entry:
            entry.waiting -= 1
        return ticket

    def _first_tickets(self) -> list[_Ticket]:
        """Return the first live ticket of each queue, and fail those whose adapter has failed."""
        for entry in list(self._queues):
            failure = entry.failure if entry else None
            while entry in self._queues and (failure or self._queues[entry][0].turn.done()):
                turn = self._pop(entry).turn
                if failure and not turn.done():
                    turn.set_exception(copy.copy(failure))
        return [queue[0] for queue in self._queues.values()]

    def _dispatch(self) -> None:
        while True:
            tickets = self._first_tickets()
            ready = min((t for t in tickets if _is_ready(t.entry)), default=None)
            if ready and self._has_place(ready.priority):
                self._start(ready.entry, ready.priority)
                self._pop(ready.entry).turn.set_result(None)
            elif not self._make_room(tickets, ready):
                return

    def _make_room(self, tickets: list[_Ticket], ready: _Ticket | None) -> bool:
        """Work toward loading the adapter that is next. Return whether any state has changed."""
        cold = [t for t in tickets if t.entry and t.entry.state is AdapterState.UNLOADED]
        first = min(cold, default=None)
        if first is None or first.entry is None or (ready and ready < first):
            return self._stop_draining()
        if self._residency.start_loading(first.entry, may_evict=True):
            self._stop_draining()
            return True
        if self._draining and self._draining.state is AdapterState.DRAINING:
            return False
        return self._drain_next()

    def _drain_next(self) -> bool:
        self._reopen()
        candidates = [e for e in self._residency.resident if _is_ready(e) and not e.pin]
        if not candidates:
            return False
        if self._drained.issuperset(candidates):
            self._drained.clear()
            self._drain_seconds *= 2
        self._draining = next(entry for entry in candidates if entry not in self._drained)
        self._draining.move_to(AdapterState.DRAINING)
        self._drained.add(self._draining)
        self._drain_timer = self._loop.call_later(self._drain_seconds, self._drain_expired)
        return True

    def _drain_expired(self) -> None:
        self._reopen()
        self._dispatch()

    def _reopen(self) -> bool:
        entry, self._draining = self._draining, None
        if self._drain_timer:
            self._drain_timer.cancel()
        if entry is None or entry.state is not AdapterState.DRAINING:
            return False
        entry.move_to(AdapterState.LOADED)
        return True

    def _stop_draining(self) -> bool:
        self._drained.clear()
        self._drain_seconds = _FIRST_DRAIN_SECONDS
        return self._reopen()

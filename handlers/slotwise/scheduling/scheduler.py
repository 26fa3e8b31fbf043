"""Decides when each admitted sequence goes to the engine.

A sequence waits, runs and may be paused (see `pausing.py`). It waits for a place in the engine, for
its adapter and for its tenant's turn. The tenant with the lowest counter goes first (see
`tenants.py`). Among one tenant's sequences, the smallest `priority` goes first, and then the
earliest arrival.

The engine is given a quarter more sequences than it runs at once, so that it never idles between
two of them. It queues those itself, and more when its cache is full. So that a quiet tenant does
not wait behind that queue, a tenant's first few sequences get extra places and an earlier
`queue_position`. If the engine honours that, a tenant that is alone may queue a whole batch there,
so that the engine starts full even when all its sequences end in one step.

Invariants, which hold whenever `_dispatch` has returned:

- No sequence waits while the engine has a place, its adapter is LOADED and its tenant is below
  its cap.
- If the first sequence in the order needs an adapter, that adapter is LOADING, or room is being
  made for it. Meanwhile later sequences that can run do run.
"""

import asyncio
import contextlib
import copy
import heapq
import itertools
import time
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from slotwise.adapters.registration import Registration
from slotwise.adapters.residency import Residency
from slotwise.protocol.engine import EngineInfo
from slotwise.scheduling import pausing
from slotwise.scheduling.draining import Drainer
from slotwise.scheduling.tenants import Tenant, Tenants
from slotwise.scheduling.tickets import Line, Place, Run, Ticket
from slotwise.settings.model import Settings

_REVIEW_SECONDS = 0.02
_FEW = 4  # a tenant with fewer running sequences than this is quiet


@dataclass(order=True, slots=True)
class _Waiter:
    priority: int
    arrival: int
    line: Line = field(compare=False)
    ticket: Ticket = field(compare=False)
    # Done when the sequence may start. A cancelled waiter stays in its line until it is first.
    turn: "asyncio.Future[None]" = field(compare=False)


class Scheduler:
    """Create it, and call its methods, on the event loop."""

    def __init__(
        self, settings: Settings, batch_size: int, residency: Residency, info: EngineInfo
    ) -> None:
        self._fair, self._batch_size = settings.fair_scheduling, batch_size
        self._pauses = self._fair and settings.pause_sequences and info.orders_its_queue
        self._spare = max(1, batch_size // 4)
        self._capacity = batch_size + self._spare
        self._capacity_alone = max(2 * batch_size if info.orders_its_queue else 0, self._capacity)
        self._last_alone: Tenant | None = None
        self.tenants = Tenants(settings)
        self._residency, self._drainer = residency, Drainer(residency, self._dispatch)
        residency.on_change = self._dispatch
        self._loop = asyncio.get_running_loop()
        self._lines: dict[Line, list[_Waiter]] = {}  # each is a heap, and none is empty
        self._arrivals, self._starts = itertools.count(), itertools.count()
        self.places: dict[Ticket, Place] = {}  # the oldest first
        self._priorities: Counter[int] = Counter()  # of the sequences that have places
        self._free_slots: list[int] = []  # a heap
        self._review: asyncio.TimerHandle | None = None
        self._has_turned_over, self._paused_at = False, 0.0

    def ticket(self, run: Run, tenant: str, entry: Registration | None) -> Ticket:
        priority = run.sequence.priority
        if self._fair:
            run.sequence.priority = 0  # the engine would compare it with other tenants'
        return Ticket(run, tenant, entry, priority, next(self._arrivals))

    @contextlib.asynccontextmanager
    async def place(self, ticket: Ticket) -> AsyncIterator[Tenant]:
        """Wait until a sequence may run, and keep its place and its adapter meanwhile."""
        tenant = self.tenants.arrive(ticket.tenant_name, (line.tenant for line in self._lines))
        line, ticket.is_paused = Line(tenant, ticket.entry), False
        self._review_soon()
        if not self._lines and line.is_loaded and self._has_room(tenant, ticket.priority):
            self._start(line, ticket)
        else:
            turn = self._loop.create_future()
            await self._wait(_Waiter(ticket.priority, ticket.arrival, line, ticket, turn))
        try:
            yield tenant
        finally:
            self._end(ticket)

    async def _wait(self, waiter: _Waiter) -> None:
        line = waiter.line
        heapq.heappush(self._lines.setdefault(line, []), waiter)
        line.tenant.waiting += 1
        if line.entry:
            line.entry.waiting += 1
        if self._lines[line][0] is waiter:  # behind another, it changes nothing
            self._dispatch()
        try:
            await waiter.turn
        except asyncio.CancelledError:
            if not waiter.turn.cancelled():
                if waiter.turn.exception() is None:  # its turn came just before it was cancelled
                    self._end(waiter.ticket)
            elif line in self._lines and self._lines[line][0] is waiter:
                self._dispatch()
            raise

    def _is_quiet(self, tenant: Tenant) -> bool:
        return self._fair and tenant.running < min(_FEW, self._spare)

    def _is_urgent(self, priority: int) -> bool:
        """A tenant that is alone may pass its own sequences in the engine's queue."""
        if not self._fair or len(self.tenants.active) > 1 or not self._priorities:
            return False
        return priority < max(self._priorities)

    def _has_room(self, tenant: Tenant, priority: int) -> bool:
        if tenant.running >= tenant.max_running:
            return False
        if not self._fair:
            return True
        taken = len(self.places)
        if self._is_urgent(priority):
            return taken < self._capacity_alone + self._spare
        if self._is_quiet(tenant):
            # The places that a tenant took while it was alone must not keep a quiet one out.
            lent = max(self._last_alone.running - self._capacity, 0) if self._last_alone else 0
            return taken < self._capacity + lent + self._spare
        return taken < (self._capacity_alone if len(self.tenants.active) == 1 else self._capacity)

    def _start(self, line: Line, ticket: Ticket) -> None:
        # Only so many later sequences can overtake one in the engine's queue, so none starves.
        run, free = ticket.run, self._free_slots
        run.sequence.queue_position = next(self._starts)
        is_quiet = self._is_quiet(line.tenant) and not ticket.places
        if is_quiet or self._is_urgent(ticket.priority):
            run.sequence.queue_position -= 2 * self._capacity
        if len(self.tenants.active) == 1:
            self._last_alone = line.tenant
        self._priorities[ticket.priority] += 1
        slot = heapq.heappop(free) if free else len(self.places)
        self.places[ticket] = Place(ticket, line, slot, time.monotonic(), run.all_tokens)
        # A pause is not the tenant's doing, so its prompt is counted once.
        self.tenants.note_start(line.tenant, 0 if ticket.places else run.sequence.prompt_length)
        ticket.places += 1
        if line.entry:
            line.entry.running += 1
            self._residency.note_use(line.entry)

    def _end(self, ticket: Ticket) -> None:
        place = self.places.pop(ticket)
        heapq.heappush(self._free_slots, place.slot)
        self._priorities[ticket.priority] -= 1
        if not self._priorities[ticket.priority]:
            del self._priorities[ticket.priority]
        self._has_turned_over = self._has_turned_over or not ticket.is_paused
        place.line.tenant.running -= 1
        self.tenants.rest_if_idle(place.line.tenant)
        if place.line.entry:
            place.line.entry.running -= 1
        if self._lines:
            self._dispatch()

    def _pop(self, line: Line) -> _Waiter:
        waiter = heapq.heappop(self._lines[line])
        if not self._lines[line]:
            del self._lines[line]
        line.tenant.waiting -= 1
        self.tenants.rest_if_idle(line.tenant)
        if line.entry:
            line.entry.waiting -= 1
        return waiter

    def _first_waiters(self) -> list[_Waiter]:
        """Return the first live waiter of each line, and fail those whose adapter has failed."""
        waiters = []
        for line, heap in list(self._lines.items()):
            failure = line.entry.failure if line.entry else None
            while heap and (failure or heap[0].turn.done()):
                turn = self._pop(line).turn
                if failure and not turn.done():
                    turn.set_exception(copy.copy(failure))
            if heap and line.tenant.running < line.tenant.max_running:
                waiters.append(heap[0])
        return waiters

    def _order(self, waiter: _Waiter) -> tuple[float, ...]:
        tenant = waiter.line.tenant
        turn = (tenant.counter, tenant.running) if self._fair else ()
        return (*turn, waiter.priority, waiter.arrival)

    def _dispatch(self) -> None:
        while True:
            waiters = self._first_waiters()
            ready = min((w for w in waiters if w.line.is_loaded), key=self._order, default=None)
            if ready and self._has_room(ready.line.tenant, ready.priority):
                self._start(ready.line, ready.ticket)
                self._pop(ready.line).turn.set_result(None)
                continue
            cold = min((w for w in waiters if w.line.is_unloaded), key=self._order, default=None)
            if cold and cold.line.entry and not (ready and self._order(ready) < self._order(cold)):
                changed = self._drainer.make_room_for(cold.line.entry)
            else:
                changed = self._drainer.stop()
            if not changed:
                return

    def _review_soon(self) -> None:
        if self._pauses and not self._review and len(self.tenants.active) > 1:
            self._review = self._loop.call_later(_REVIEW_SECONDS, self._pause_if_owed)

    def _pause_if_owed(self) -> None:
        has_turned_over, self._has_turned_over, self._review = self._has_turned_over, False, None
        self._review_soon()
        places = self.places.values()
        if has_turned_over or any(ticket.is_paused for ticket in self.places):
            return  # places are coming free anyway
        self._dispatch()  # the counters have moved, and with them the order
        waiters, now = self._first_waiters(), time.monotonic()
        overdue = now - pausing.PATIENCE_SECONDS
        ready = (waiter.line.tenant for waiter in waiters if waiter.line.is_loaded)
        chosen = pausing.for_a_place(
            places, ready, self._batch_size, overdue if self._paused_at < overdue else 0.0
        )
        cold = min((w for w in waiters if w.line.is_unloaded), key=self._order, default=None)
        if not chosen and cold and (draining := self._drainer.draining):
            chosen = pausing.for_an_adapter(places, draining, cold.line.tenant)
        for place in chosen:
            place.pause()
            self._paused_at = now

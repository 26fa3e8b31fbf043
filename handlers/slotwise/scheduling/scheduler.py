"""Decides when each admitted sequence goes to the engine.

A sequence is waiting, then running, then gone. It waits for a place in the engine, for its adapter
and for its tenant's turn. The tenant with the lowest counter goes first (see `tenants.py`). Among
one tenant's sequences, the smallest `priority` goes first, and then the earliest arrival.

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
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import NamedTuple

from slotwise.adapters.registration import AdapterState, Registration
from slotwise.adapters.residency import Residency
from slotwise.protocol.engine import Sequence
from slotwise.scheduling.draining import Drainer
from slotwise.scheduling.tenants import Tenant, Tenants
from slotwise.settings.model import Settings

_FEW = 4  # a tenant with fewer running sequences than this is quiet


class _Lane(NamedTuple):
    """The sequences of one lane can all run, or all cannot."""

    tenant: Tenant
    entry: Registration | None

    @property
    def is_loaded(self) -> bool:
        return self.entry is None or self.entry.state is AdapterState.LOADED

    @property
    def is_unloaded(self) -> bool:
        return self.entry is not None and self.entry.state is AdapterState.UNLOADED


@dataclass(order=True, slots=True)
class _Ticket:
    priority: int
    arrival: int
    lane: _Lane = field(compare=False)
    sequence: Sequence = field(compare=False)
    # Done when the sequence may start. A cancelled ticket stays in its queue until it is first.
    turn: "asyncio.Future[None]" = field(compare=False)


class Scheduler:
    """Create it, and call its methods, on the event loop."""

    def __init__(
        self, settings: Settings, batch_size: int, residency: Residency, is_ordered: bool
    ) -> None:
        self._fair = settings.fair_scheduling
        self._spare = max(1, batch_size // 4)
        self._places = batch_size + self._spare
        self._places_alone = max(2 * batch_size if is_ordered else 0, self._places)
        self._last_alone: Tenant | None = None
        self.tenants = Tenants(settings)
        self._residency, self._drainer = residency, Drainer(residency, self._dispatch)
        residency.on_change = self._dispatch
        self._loop = asyncio.get_running_loop()
        self._queues: dict[_Lane, list[_Ticket]] = {}  # each is a heap, and none is empty
        self._arrivals, self._starts = itertools.count(), itertools.count()
        self._priorities: Counter[int] = Counter()  # of the running sequences
        # Each running sequence has the lowest slot that was free when it started, by its key.
        self.slots: dict[str, int] = {}
        self._free_slots: list[int] = []  # a heap

    @contextlib.asynccontextmanager
    async def place(
        self, sequence: Sequence, tenant_name: str, entry: Registration | None
    ) -> AsyncIterator[Tenant]:
        """Wait until a sequence may run, and keep its place and its adapter until it has."""
        tenant = self.tenants.arrive(tenant_name, (lane.tenant for lane in self._queues))
        lane, priority = _Lane(tenant, entry), sequence.priority
        if self._fair:
            sequence.priority = 0  # the engine would compare it with other tenants'
        if not self._queues and lane.is_loaded and self._has_place(tenant, priority):
            self._start(lane, sequence, priority)
        else:
            turn = self._loop.create_future()
            await self._wait(_Ticket(priority, next(self._arrivals), lane, sequence, turn))
        try:
            yield tenant
        finally:
            self._end(lane, sequence, priority)

    async def _wait(self, ticket: _Ticket) -> None:
        lane = ticket.lane
        heapq.heappush(self._queues.setdefault(lane, []), ticket)
        lane.tenant.waiting += 1
        if lane.entry:
            lane.entry.waiting += 1
        if self._queues[lane][0] is ticket:  # behind another, it changes nothing
            self._dispatch()
        try:
            await ticket.turn
        except asyncio.CancelledError:
            if not ticket.turn.cancelled():
                if ticket.turn.exception() is None:  # its turn came just before it was cancelled
                    self._end(lane, ticket.sequence, ticket.priority)
            elif lane in self._queues and self._queues[lane][0] is ticket:
                self._dispatch()
            raise

    def _is_quiet(self, tenant: Tenant) -> bool:
        return self._fair and tenant.running < min(_FEW, self._spare)

    def _is_urgent(self, tenant: Tenant, priority: int) -> bool:
        """A tenant that is alone may pass its own sequences in the engine's queue."""
        if not self._fair or len(self.tenants.active) > 1 or not self._priorities:
            return False
        return priority < max(self._priorities)

    def _has_place(self, tenant: Tenant, priority: int) -> bool:
        if tenant.running >= tenant.max_running:
            return False
        if not self._fair:
            return True
        ahead = len(self.slots)
        if self._is_urgent(tenant, priority):
            return ahead < self._places_alone + self._spare
        if self._is_quiet(tenant):
            # The places that a tenant took while it was alone must not keep a quiet one out.
            lent = max(self._last_alone.running - self._places, 0) if self._last_alone else 0
            return ahead < self._places + lent + self._spare
        return ahead < (self._places_alone if len(self.tenants.active) == 1 else self._places)

    def _start(self, lane: _Lane, sequence: Sequence, priority: int) -> None:
        # Only so many later sequences can overtake one in the engine's queue, so none starves.
        sequence.queue_position = next(self._starts)
        if self._is_quiet(lane.tenant) or self._is_urgent(lane.tenant, priority):
            sequence.queue_position -= 2 * self._places
        if len(self.tenants.active) == 1:
            self._last_alone = lane.tenant
        self._priorities[priority] += 1
        free = self._free_slots
        self.slots[sequence.key] = heapq.heappop(free) if free else len(self.slots)
        self.tenants.note_start(lane.tenant, sequence.prompt_length)
        if lane.entry:
            lane.entry.running += 1
            self._residency.note_use(lane.entry)

    def _end(self, lane: _Lane, sequence: Sequence, priority: int) -> None:
        heapq.heappush(self._free_slots, self.slots.pop(sequence.key))
        self._priorities[priority] -= 1
        if not self._priorities[priority]:
            del self._priorities[priority]
        lane.tenant.running -= 1
        self.tenants.rest_if_idle(lane.tenant)
        if lane.entry:
            lane.entry.running -= 1
        if self._queues:
            self._dispatch()

    def _pop(self, lane: _Lane) -> _Ticket:
        ticket = heapq.heappop(self._queues[lane])
        if not self._queues[lane]:
            del self._queues[lane]
        lane.tenant.waiting -= 1
        self.tenants.rest_if_idle(lane.tenant)
        if lane.entry:
            lane.entry.waiting -= 1
        return ticket

    def _first_tickets(self) -> list[_Ticket]:
        """Return the first live ticket of each lane, and fail those whose adapter has failed."""
        tickets = []
        for lane, queue in list(self._queues.items()):
            failure = lane.entry.failure if lane.entry else None
            while queue and (failure or queue[0].turn.done()):
                turn = self._pop(lane).turn
                if failure and not turn.done():
                    turn.set_exception(copy.copy(failure))
            if queue and lane.tenant.running < lane.tenant.max_running:
                tickets.append(queue[0])
        return tickets

    def _order(self, ticket: _Ticket) -> tuple[float, ...]:
        tenant = ticket.lane.tenant
        turn = (tenant.counter, tenant.running) if self._fair else ()
        return (*turn, ticket.priority, ticket.arrival)

    def _dispatch(self) -> None:
        while True:
            tickets = self._first_tickets()
            ready = min((t for t in tickets if t.lane.is_loaded), key=self._order, default=None)
            if ready and self._has_place(ready.lane.tenant, ready.priority):
                self._start(ready.lane, ready.sequence, ready.priority)
                self._pop(ready.lane).turn.set_result(None)
                continue
            cold = min((t for t in tickets if t.lane.is_unloaded), key=self._order, default=None)
            if cold and cold.lane.entry and not (ready and self._order(ready) < self._order(cold)):
                changed = self._drainer.make_room_for(cold.lane.entry)
            else:
                changed = self._drainer.stop()
            if not changed:
                return

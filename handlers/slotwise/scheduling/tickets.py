"""What the scheduler knows of one sequence, from its admission to its end."""

import asyncio
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from slotwise.adapters.registration import AdapterState, Registration
from slotwise.protocol.engine import Sequence
from slotwise.scheduling.tenants import Tenant


class Run(Protocol):
    sequence: Sequence
    task: "asyncio.Task[None] | None"  # cancelling it takes the sequence out of the engine

    @property
    def all_tokens(self) -> int: ...

    @property
    def is_resumable(self) -> bool:
        """Say whether it would go on with the same tokens after a pause."""

    @property
    def length(self) -> int: ...


class Line(NamedTuple):
    """The sequences that wait in one line can all run, or all cannot."""

    tenant: Tenant
    entry: Registration | None

    @property
    def is_loaded(self) -> bool:
        return self.entry is None or self.entry.state is AdapterState.LOADED

    @property
    def is_unloaded(self) -> bool:
        return self.entry is not None and self.entry.state is AdapterState.UNLOADED


@dataclass(eq=False, slots=True)
class Ticket:
    run: Run
    tenant_name: str
    entry: Registration | None
    priority: int
    arrival: int
    places: int = 0  # that it has had
    is_paused: bool = False  # it has been told to give up its place


@dataclass(eq=False, slots=True)
class Place:
    ticket: Ticket
    line: Line
    slot: int  # the lowest that was free
    began: float
    tokens_before: int

    @property
    def tokens(self) -> int:
        """Count the tokens of this stay. With none, it may still be in the engine's own queue."""
        return self.ticket.run.all_tokens - self.tokens_before

    def pause(self) -> None:
        self.ticket.is_paused = True
        if self.ticket.run.task:
            self.ticket.run.task.cancel()

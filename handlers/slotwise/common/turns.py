"""Lets long work on the fair pool's threads give way to other tenants, and stop early."""

from collections.abc import Callable
from contextvars import ContextVar

BETWEEN_PIECES: ContextVar[Callable[[], None] | None] = ContextVar("slotwise_turn", default=None)


def give_way() -> None:
    """Call this between two pieces of work, holding no lock. It raises if the caller has left."""
    if between_pieces := BETWEEN_PIECES.get():
        between_pieces()

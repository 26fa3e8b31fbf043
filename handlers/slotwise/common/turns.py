"""Lets long work on the fair pool's threads give way to other tenants, and stop early."""

from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

BETWEEN_PIECES: ContextVar[Callable[[], None] | None] = ContextVar("slotwise_turn", default=None)
# The large work that has begun. An engine in this process leaves a core to each.
LARGE_WORK: set[object] = set()


def give_way() -> None:
    """Call this between two pieces of work, holding no lock. It raises if the caller has left."""
    if between_pieces := BETWEEN_PIECES.get():
        between_pieces()


def is_on_pool() -> bool:
    return BETWEEN_PIECES.get() is not None


def by_turns(items: Iterable[T]) -> Iterator[T]:
    """Give way before each item."""
    for item in items:
        give_way()
        yield item

"""A pool of objects that only one thread may use at a time."""

import contextlib
import queue
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class Spares(Generic[T]):
    """It makes `ready` objects at once, and another whenever all are in use."""

    def __init__(self, make: Callable[[], T], ready: int = 0) -> None:
        self._make = make
        self._idle: queue.SimpleQueue[T] = queue.SimpleQueue()
        for _ in range(ready):
            self._idle.put(make())

    @contextlib.contextmanager
    def borrow(self) -> Iterator[T]:
        try:
            item = self._idle.get_nowait()
        except queue.Empty:
            item = self._make()
        try:
            yield item
        finally:
            self._idle.put(item)

    def drain(self) -> Iterator[T]:
        """Remove and yield those that are not in use."""
        while not self._idle.empty():
            yield self._idle.get()

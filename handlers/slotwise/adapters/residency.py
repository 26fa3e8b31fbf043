"""Keeps at most so many adapters in the engine, and never unloads one that is in use."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from slotwise.adapters.registration import Registration
from slotwise.common.errors import EngineDeadError, RequestError, describe, show
from slotwise.common.logs import label, log
from slotwise.protocol.engine import Engine

_PATIENCE_SECONDS = 0.25


class Residency:
    """One task does all loading and unloading, in order, so no caller can cut it short."""

    def __init__(self, engine: Engine, capacity: int, delete: Callable[[Path], None]) -> None:
        self._engine, self.capacity, self._delete = engine, capacity, delete
        self._loaded: dict[Registration, None] = {}  # least recently used first
        self._wanted: dict[Registration, list[asyncio.Future[None]]] = {}
        self._discarded: list[Registration] = []
        # While others wait for room, this one takes no new sequences. Else busy tenants would
        # keep their places for ever.
        self._draining: Registration | None = None
        self._tried: set[Registration] = set()
        self._patience, self._drain_until = _PATIENCE_SECONDS, 0.0
        self._changed = asyncio.Event()
        self._worker: asyncio.Task[None] | None = None

    def has_room(self, evicting: bool) -> bool:
        """Whether an adapter could be loaded without waiting for a sequence to end."""
        if self._draining:
            return False
        return len(self._loaded) < self.capacity or (evicting and self._idle() is not None)

    async def enter(self, entry: Registration) -> None:
        """Wait until the adapter is in the engine, and keep it there until `leave`."""
        if entry in self._loaded and entry is not self._draining:
            self._use(entry)
            return
        ready = asyncio.get_running_loop().create_future()
        self._wanted.setdefault(entry, []).append(ready)
        self._wake()
        try:
            await ready
        except asyncio.CancelledError:
            if not ready.cancelled() and not ready.exception():
                self.leave(entry)
            self._changed.set()
            raise

    def leave(self, entry: Registration) -> None:
        entry.running -= 1
        if not entry.running:
            self._changed.set()

    def discard(self, entry: Registration) -> None:
        """Unload a registration that no request holds, and delete its copy."""
        self._discarded.append(entry)
        self._wake()

    def _use(self, entry: Registration) -> None:
        entry.running += 1
        self._loaded[entry] = self._loaded.pop(entry)

    def _idle(self) -> Registration | None:
        idle = [entry for entry in self._loaded if not entry.running and not entry.pin]
        return min(idle, key=lambda entry: not entry.retired, default=None)

    def _wake(self) -> None:
        self._changed.set()
        if self._worker is None or self._worker.done():
            self._worker = asyncio.get_running_loop().create_task(self._work())

    async def _work(self) -> None:
        while self._wanted or self._discarded:
            if self._discarded:
                entry = self._discarded.pop()
                await self._unload(entry)
                assert entry.adapter
                await asyncio.to_thread(self._delete, entry.adapter.path)
                continue
            entry = next(iter(self._wanted))
            self._answer(entry, await self._load(entry))

    def _answer(self, entry: Registration, failure: RequestError | None) -> None:
        for ready in self._wanted.pop(entry, ()):
            if ready.done():
                continue
            if failure:
                ready.set_exception(RequestError(failure.message, failure.status))
            else:
                self._use(entry)
                ready.set_result(None)

    def _is_awaited(self, entry: Registration) -> bool:
        return not all(ready.done() for ready in self._wanted[entry])

    async def _load(self, entry: Registration) -> RequestError | None:
        assert entry.adapter
        while entry not in self._loaded and self._is_awaited(entry):
            if len(self._loaded) < self.capacity:
                self._draining = None
                try:
                    await self._engine.load_adapter(entry.adapter)
                except EngineDeadError as error:
                    return error
                except Exception as error:
                    reason = f"the engine cannot load it: {error}"
                    return RequestError(f"adapter {show(entry.name)} is unusable: {reason}", 424)
                self._loaded[entry] = None
                log.info("adapter %s loaded", label(entry.name))
            elif idle := self._idle():
                await self._unload(idle)
            else:
                await self._drain()
        self._draining, self._tried, self._patience = None, set(), _PATIENCE_SECONDS
        return None

    async def _drain(self) -> None:
        """Wait for a change. An adapter that does not fall idle in time is let go for the next.

        The time doubles once each has had its turn, so one of them must get there.
        """
        loop = asyncio.get_running_loop()
        if self._draining is None or self._draining.pin or loop.time() >= self._drain_until:
            if self._draining in self._loaded:
                self._answer(self._draining, None)
            unpinned = [entry for entry in self._loaded if not entry.pin]
            if self._tried.issuperset(unpinned):
                self._tried, self._patience = set(), 2 * self._patience
            self._draining = next((entry for entry in unpinned if entry not in self._tried), None)
            self._tried.update([self._draining] if self._draining else [])
            self._drain_until = loop.time() + self._patience
        self._changed.clear()
        alarm = loop.call_later(self._drain_until - loop.time() + 0.01, self._changed.set)
        await self._changed.wait()
        alarm.cancel()

    async def _unload(self, entry: Registration) -> None:
        assert entry.adapter
        if entry in self._loaded:
            del self._loaded[entry]
            try:
                await self._engine.unload_adapter(entry.adapter)
            except Exception as error:
                log.warning("adapter %s was not unloaded: %s", label(entry.name), describe(error))

"""Loads and unloads adapters, so that the engine never holds more than it has room for.

Nothing waits here. `start_loading` either begins at once or says that there is no room, and the
scheduler tries again when `on_change` is called.

Invariants:

- `resident` has the adapters that are LOADING, LOADED or DRAINING, and at most `capacity`.
- Calls to the engine are made one at a time, in the order in which they were decided. So an
  eviction is over before the load that needs its place begins.
- Each call runs in a task of its own, which no request can cancel.
"""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path

from slotwise.adapters.registration import AdapterState, Registration
from slotwise.common.errors import EngineDeadError, RequestError, describe
from slotwise.common.logs import label, log
from slotwise.common.tasks import background
from slotwise.protocol.engine import Adapter, Engine

RELOAD_SECONDS = 10.0


class Residency:
    def __init__(self, engine: Engine, capacity: int, delete: Callable[[Path], None]) -> None:
        self._engine, self.capacity, self._delete = engine, capacity, delete
        self.resident: dict[Registration, None] = {}  # least recently used first
        self.on_change: Callable[[], None] = lambda: None
        self.on_load_ended: Callable[[Registration], None] = lambda entry: None
        self._discarded: set[Registration] = set()
        self._engine_calls = asyncio.Lock()

    def note_use(self, entry: Registration) -> None:
        self.resident[entry] = self.resident.pop(entry)

    def start_loading(self, entry: Registration, may_evict: bool) -> "asyncio.Task[None] | None":
        """Begin to load an UNLOADED adapter, or return None if there is no room for it."""
        if len(self.resident) >= self.capacity:
            victim = self._evictable() if may_evict else None
            if victim is None:
                return None
            self._start_unloading(victim)
        entry.move_to(AdapterState.LOADING)
        self.resident[entry] = None
        return background(self._load(entry))

    def discard(self, entry: Registration) -> None:
        """Unload a registration that no request holds, and delete its private copy."""
        self._discarded.add(entry)
        self._changed()

    def note_lost(self, adapter: Adapter) -> None:
        """A restarted engine lacks this adapter, so its next use must load it."""
        for entry in list(self.resident):
            if entry.adapter is adapter and entry.state is not AdapterState.LOADING:
                self._start_unloading(entry)

    def _evictable(self) -> Registration | None:
        def is_idle(entry: Registration) -> bool:
            if entry.running or entry.pin:
                return False
            if entry.state is AdapterState.LOADED:
                return not entry.waiting
            return entry.state is AdapterState.DRAINING

        idle = filter(is_idle, self.resident)
        return min(idle, key=lambda entry: not entry.retired, default=None)

    def _changed(self) -> None:
        for entry in list(self._discarded):
            if entry.state in (AdapterState.LOADED, AdapterState.DRAINING):
                self._start_unloading(entry)
            elif entry.state in (AdapterState.UNLOADED, AdapterState.FAILED):
                self._discarded.remove(entry)
                entry.move_to(AdapterState.REMOVED)
                if entry.adapter:
                    background(asyncio.to_thread(self._delete, entry.adapter.path))
        self.on_change()

    async def _load(self, entry: Registration) -> None:
        assert entry.adapter
        try:
            async with self._engine_calls:
                await self._engine.load_adapter(entry.adapter)
        except Exception as error:
            del self.resident[entry]
            entry.fail(f"the engine cannot load it: {error}")
            if not isinstance(error, RequestError):  # which means that it kills the engine
                entry.retry_at = time.monotonic() + RELOAD_SECONDS  # memory may have been short
            if isinstance(error, RequestError) and error.status == 503:
                entry.failure = EngineDeadError("none is left to load the adapter")
            log.error("adapter %s was not loaded: %s", label(entry.name), describe(error))
        else:
            entry.move_to(AdapterState.LOADED)
            entry.has_loaded = True
            log.info("adapter %s loaded", label(entry.name))
        self.on_load_ended(entry)
        self._changed()

    def _start_unloading(self, entry: Registration) -> None:
        entry.move_to(AdapterState.UNLOADING)
        del self.resident[entry]
        background(self._unload(entry))

    async def _unload(self, entry: Registration) -> None:
        assert entry.adapter
        try:
            async with self._engine_calls:
                await self._engine.unload_adapter(entry.adapter)
        except Exception as error:
            log.warning("adapter %s was not unloaded: %s", label(entry.name), describe(error))
        entry.move_to(AdapterState.UNLOADED)
        self._changed()

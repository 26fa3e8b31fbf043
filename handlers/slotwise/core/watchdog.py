"""Notices an engine that has died, or that takes requests and returns nothing."""

import asyncio
from collections.abc import Callable

from slotwise.core.errors import EngineDeadError, describe
from slotwise.core.generation import Pulse
from slotwise.core.logs import log
from slotwise.core.types import Engine


class Watchdog:
    def __init__(self, engine: Engine, stall_timeout: float) -> None:
        self._engine, self._stall_timeout = engine, stall_timeout
        self.pulse = Pulse()
        self.failure: EngineDeadError | None = None
        self.listeners: list[Callable[[EngineDeadError], object]] = []
        self._task = asyncio.get_running_loop().create_task(self._watch())

    async def healthy(self) -> bool:
        if not self.failure:
            try:
                await self._engine.check_health()
            except EngineDeadError as error:
                self.declare(error)
            except Exception as error:
                self.declare(EngineDeadError(describe(error)))
        return not self.failure

    def declare(self, failure: EngineDeadError) -> None:
        if not self.failure:
            self.failure = failure
            log.critical("%s", failure.message)
            for listener in self.listeners:
                listener(failure)

    def close(self) -> None:
        self._task.cancel()

    async def _watch(self) -> None:
        tick = min(1.0, self._stall_timeout / 2 or 1.0)
        seen, silent = 0, 0.0
        while await self.healthy():
            await asyncio.sleep(tick)
            # Ticks, not the clock: time in which this loop was blocked is not the engine's fault.
            silent = silent + tick if self.pulse.running and self.pulse.steps == seen else 0.0
            seen = self.pulse.steps
            if 0 < self._stall_timeout < silent:
                silent = 0.0
                reason = f"no token for {self._stall_timeout:g} s (option.stall_timeout)"
                if await self._engine.is_working() or self.pulse.steps != seen:
                    log.warning("%s, but the engine is still working", reason)
                else:
                    self.declare(EngineDeadError(reason))

"""Notices an engine that has died or returns nothing, and threads that are stuck for good."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from slotwise.common.errors import EngineDeadError, describe
from slotwise.common.logs import log
from slotwise.protocol.engine import Engine


@dataclass(slots=True)
class Progress:
    running: int = 0  # sequences in the engine
    steps: int = 0  # that it has returned so far


class Watchdog:
    def __init__(self, engine: Engine, stall_timeout: float) -> None:
        self._engine, self._stall_timeout = engine, stall_timeout
        self.progress = Progress()
        self.failure: EngineDeadError | None = None
        self.listeners: list[Callable[[EngineDeadError], object]] = []
        # Each is given the timeout, and says what has been stuck for that long, if anything has.
        self.thread_probe: Callable[[float], str | None] = lambda seconds: None
        self.engine_probe: Callable[[float], str | None] = lambda seconds: None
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

    async def _stuck(self) -> str | None:
        # A call to the engine may only be waiting for a long step to end.
        if self.engine_probe(self._stall_timeout) and not await self._engine.is_working():
            return self.engine_probe(self._stall_timeout)
        return self.thread_probe(self._stall_timeout)

    async def _watch(self) -> None:
        tick = min(1.0, self._stall_timeout / 2 or 1.0)
        seen, silent = 0, 0.0
        while await self.healthy():
            await asyncio.sleep(tick)
            # Ticks, not the clock: time in which this loop was blocked is not the engine's fault.
            silent = silent + tick if self.progress.running and self.progress.steps == seen else 0.0
            seen = self.progress.steps
            if self._stall_timeout and (stuck := await self._stuck()):
                self.declare(EngineDeadError(f"{stuck} (option.stall_timeout)"))
            if 0 < self._stall_timeout < silent:
                silent = 0.0
                reason = f"no token for {self._stall_timeout:g} s (option.stall_timeout)"
                if await self._engine.is_working() or self.progress.steps != seen:
                    log.warning("%s, but the engine is still working", reason)
                else:
                    self.declare(EngineDeadError(reason))

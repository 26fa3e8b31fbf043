"""Replaces an engine that has died or stalled, in the same process, while its requests wait.

    serving ──> restarting ──> serving, perhaps with trials (see `suspects.py`)
                     └───────> failed: every request gets a 503, and the host exits

Invariants:

- Every call to the engine that may hang is made in `attempt`, in a task of its own. A death cancels
  all of those tasks, and their owners then try again.
- A new engine has every adapter that the old one had before any attempt reaches it. One that it
  cannot load is lost, which fails only that adapter's sequences.
"""

import asyncio
import copy
import gc
import time
from collections.abc import Awaitable, Callable
from typing import Any

from slotwise.common.errors import EngineDeadError, RequestError, describe, show
from slotwise.common.logs import label, log
from slotwise.common.tasks import background
from slotwise.protocol.engine import Adapter, Engine
from slotwise.service.suspects import Case, Killers, Trials, killed_the_engine, report_on
from slotwise.service.watchdog import Progress, Watchdog

START_PAUSES = (0.0, 2.0, 8.0)  # seconds before each try at starting an engine
_MAX_FRUITLESS_DEATHS = 10  # in a row, each with no token and within a minute of the start
_POLL_SECONDS = 0.01


class Supervisor:
    def __init__(
        self,
        engine: Engine,
        load: Callable[[], Awaitable[Engine]],
        stall_timeout: float,
        start_timeout: float,
    ) -> None:
        self.engine, self._load = engine, load
        self._stall_timeout, self._start_timeout = stall_timeout, start_timeout
        self.progress, self.killers = Progress(), Killers()
        self.failure: EngineDeadError | None = None  # set once no restart can help
        self.on_failure: list[Callable[[EngineDeadError], object]] = []
        self.on_restart: Callable[[], object] = lambda: None
        self.on_adapter_lost: Callable[[Adapter], object] = lambda adapter: None
        # Given the timeout, it says which of this process's own threads are stuck for good.
        self.thread_probe: Callable[[float], str | None] = lambda seconds: None
        self._watchdog, self._trials = Watchdog(stall_timeout, self.progress), Trials()
        self._inside: dict[asyncio.Task[Any], Case] = {}
        self._adapters: dict[int, Adapter] = {}  # that the engine should have
        self._door = asyncio.Event()  # set, and replaced, whenever more attempts may enter
        self._restart: asyncio.Task[None] | None = None
        self.is_restarting = False
        self._started_at, self._steps_at_start, self._fruitless_deaths = time.monotonic(), 0, 0
        self._watching = background(self._watch())

    @property
    def running(self) -> int:
        return len(self._inside)

    async def attempt(self, case: Case, call: Callable[[Engine], Awaitable[None]]) -> None:
        """Run this as a task. The task is cancelled if the engine dies before `call` returns."""
        task = asyncio.current_task()
        assert task
        case.attempts += 1
        try:
            await self._wait_at_the_door(case)
            self._inside[task] = case
            await call(self.engine)
        except EngineDeadError as error:
            if task in self._inside:  # otherwise it is the death of an earlier engine
                self._declare_dead(error)
            raise asyncio.CancelledError from None
        finally:
            case.attempts -= 1
            self._inside.pop(task, None)

    async def _wait_at_the_door(self, case: Case) -> None:
        while self.is_restarting or not self._trials.admits(case):
            if case.is_guilty or self.failure:
                break
            await self._door.wait()
        if case.is_guilty:
            raise killed_the_engine(case.name)
        if self.failure:
            raise self.failure.for_caller({})

    async def wait_until_up(self) -> None:
        while self.is_restarting and not self.failure:
            await self._door.wait()

    async def load_adapter(self, adapter: Adapter) -> None:
        async def load(engine: Engine) -> None:
            await engine.load_adapter(adapter)
            self._adapters[adapter.engine_id] = adapter

        await self._until_done(Case(f"loading the adapter {label(adapter.name)}"), load)

    async def unload_adapter(self, adapter: Adapter) -> None:
        async def unload(engine: Engine) -> None:
            if self._adapters.pop(adapter.engine_id, None):
                await engine.unload_adapter(adapter)

        await self._until_done(Case(f"unloading the adapter {label(adapter.name)}"), unload)

    def check_loaded(self, adapter: Adapter | None) -> None:
        if adapter and adapter.engine_id not in self._adapters:
            raise RequestError(
                f"the engine was restarted, and did not load adapter {show(adapter.name)} again; "
                "send the request again",
                503,
            )

    async def _until_done(self, case: Case, call: Callable[[Engine], Awaitable[None]]) -> None:
        while not await has_returned(background(self.attempt(case, call))):
            pass

    async def check_health(self) -> None:
        """Raise EngineDeadError unless an engine is up now."""
        if not (self.is_restarting or self.failure):
            try:
                return await self.engine.check_health()
            except EngineDeadError as error:
                self._declare_dead(error)
            except Exception as error:
                self._declare_dead(EngineDeadError(describe(error)))
        raise copy.copy(self.failure or EngineDeadError("another is starting"))

    def fail(self, failure: EngineDeadError) -> None:
        if not self.failure:
            self.failure = failure
            log.critical("%s; no restart can help, so the process exits", failure.message)
            for listener in self.on_failure:
                listener(failure)
            self._open_the_door()

    async def close(self) -> None:
        self.is_restarting = True  # so that closing the engine is not taken for its death
        for task in filter(None, (self._watching, self._restart)):
            task.cancel()
        await self.engine.close()

    def _open_the_door(self) -> None:
        door, self._door = self._door, asyncio.Event()
        door.set()

    def _declare_dead(self, error: EngineDeadError) -> None:
        if self.is_restarting or self.failure:
            return
        self.is_restarting = True
        inside, self._inside = self._inside, {}
        log.error("%s; starting another, for %d sequences to resume", error.message, len(inside))
        if guilty := self._trials.note_death(list(dict.fromkeys(inside.values()))):
            log.error("%s kills the engine", guilty.name, extra={"facts": report_on(guilty)})
            if guilty.sequences:
                self.killers.add(guilty.sequences)
        for task in inside:
            task.cancel()
        if self._restart:
            self._restart.cancel()  # it was watching the trials
        self._restart = background(self._recover())

    async def _recover(self) -> None:
        began = time.monotonic()
        is_fruitless = self.progress.steps == self._steps_at_start and began - self._started_at < 60
        self._fruitless_deaths = self._fruitless_deaths + 1 if is_fruitless else 0
        if self._fruitless_deaths >= _MAX_FRUITLESS_DEATHS:
            return self.fail(EngineDeadError("it dies each time before it gives a token"))
        if obstacle := await self._replace_engine():
            return self.fail(EngineDeadError(obstacle))
        self._started_at, self._steps_at_start = time.monotonic(), self.progress.steps
        log.warning("the engine was restarted in %.1f s", self._started_at - began)
        self.on_restart()
        self._watchdog.reset()
        self.is_restarting = False
        self._open_the_door()
        while self._trials:
            await asyncio.sleep(_POLL_SECONDS)
            self._trials.advance()
            self._open_the_door()

    async def _replace_engine(self) -> str | None:
        """Return the reason if no engine can be started."""
        reason = ""
        for pause in START_PAUSES:
            await asyncio.sleep(pause)
            try:
                await asyncio.wait_for(self.engine.close(), self._start_timeout)
                if obstacle := self.engine.why_not_replaceable():
                    return obstacle
                await asyncio.wait_for(self._start_engine(), self._start_timeout)
                return None
            except asyncio.TimeoutError:
                return f"another did not start within {self._start_timeout:.0f} s"
            except Exception as error:
                reason = f"another did not start: {describe(error)}"
                log.error("%s", reason)
        return reason

    async def _start_engine(self) -> None:
        if was_frozen := gc.get_freeze_count():
            gc.unfreeze()
            gc.collect()  # the old engine's weights may be in a reference cycle
        self.engine = await self._load()
        for adapter in list(self._adapters.values()):
            await self._reload(adapter)
        if was_frozen:
            gc.freeze()

    async def _reload(self, adapter: Adapter) -> None:
        try:
            await self.engine.load_adapter(adapter)
        except Exception as error:
            await self.engine.check_health()
            log.error("adapter %s was not loaded again: %s", label(adapter.name), describe(error))
            del self._adapters[adapter.engine_id]
            self.on_adapter_lost(adapter)

    async def _watch(self) -> None:
        while not self.failure:
            await asyncio.sleep(self._watchdog.tick_seconds)
            if self._stall_timeout and (stuck := self.thread_probe(self._stall_timeout)):
                return self.fail(EngineDeadError(f"{stuck} (option.stall_timeout)"))
            try:
                await self.check_health()
            except EngineDeadError:
                continue
            engine, restart = self.engine, self._restart
            is_loading = any(not case.sequences for case in self._inside.values())
            stalled = await self._watchdog.tick(engine, bool(self._inside), is_loading)
            if stalled and restart is self._restart:
                self._declare_dead(EngineDeadError(stalled))


async def has_returned(attempt: "asyncio.Task[None]") -> bool:
    """Wait for an attempt, and raise what it raised. False means that it was cut short."""
    try:
        await asyncio.wait([attempt])
    finally:
        if not attempt.done():
            attempt.cancel()
            await asyncio.wait([attempt])
        if not attempt.cancelled():
            attempt.exception()  # if its owner has been cancelled, nobody is left to read that
    if attempt.cancelled():
        return False
    attempt.result()
    return True

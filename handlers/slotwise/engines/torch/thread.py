"""The thread on which a torch model runs, and what the event loop may ask of it."""

import asyncio
import functools
import gc
import queue
import threading
from abc import abstractmethod
from collections import abc
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Generic, Protocol, TypeVar

import torch

from slotwise.common.errors import EngineDeadError, RequestError, describe
from slotwise.common.logs import log
from slotwise.engines.torch.cores import ThreadCount
from slotwise.engines.torch.lora import Lora
from slotwise.protocol.engine import Adapter, Engine
from slotwise.settings.model import Settings, TorchOptions

Outbox = list[tuple[Any, Any]]  # receivers on the event loop, each with an item for its `put`


class Work(Protocol):
    """The sequences that the thread runs. Its length is how many there are."""

    lora: Lora

    @property
    def stages(self) -> abc.Sequence[Callable[[], None]]: ...

    def __len__(self) -> int: ...

    def take_outbox(self) -> Outbox: ...

    def fail_everything(self, error: RequestError) -> None: ...


W = TypeVar("W", bound=Work)


def _deliver(outbox: Outbox) -> None:
    for receiver, item in outbox:
        receiver.put(item)


def _uses_cuda() -> bool:
    return bool(torch.cuda.is_initialized())  # type: ignore[no-untyped-call]


def _check_device(outbox: Outbox) -> None:
    """After a device-side error, every later CUDA call raises. That is the engine's death."""
    if _uses_cuda() and any(isinstance(item, RequestError) for _, item in outbox):
        torch.cuda.synchronize()


class ThreadedEngine(Engine, Generic[W]):
    batch: W

    def __init__(self, settings: Settings) -> None:
        self._loop = asyncio.get_running_loop()
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._failure: str | None = None
        # torch keeps a pool of threads for each thread that calls it, so one does everything.
        self.loaded: Future[None] = Future()
        self._thread = threading.Thread(
            target=self._main, args=(settings,), name="slotwise-torch", daemon=True
        )
        self._thread.start()

    @abstractmethod
    def _load(self, settings: Settings, options: TorchOptions) -> None:
        """Set `info` and `batch`. It runs on the thread."""

    def _main(self, settings: Settings) -> None:
        try:
            threads = ThreadCount()
            self._load(settings, TorchOptions.model_validate(settings.engine_args))
            self.layers = self.batch.lora
        except BaseException as error:
            return self.loaded.set_exception(error)
        self.loaded.set_result(None)
        try:
            with torch.inference_mode():
                was_idle = True
                while self._run_commands():
                    threads.adjust(was_idle)
                    for work in self.batch.stages:
                        work()
                        if outbox := self.batch.take_outbox():
                            _check_device(outbox)
                            self._loop.call_soon_threadsafe(_deliver, outbox)
                    was_idle = not len(self.batch)
            self._failure = "it was closed"
        except BaseException as error:
            log.critical("the torch engine's thread failed", exc_info=error)
            self._failure = describe(error)
            self.batch.fail_everything(EngineDeadError(self._failure))
            self._loop.call_soon_threadsafe(_deliver, self.batch.take_outbox())

    def _run_commands(self) -> bool:
        """Carry out what the loop has asked for, waiting if there is nothing to run."""
        while not (len(self.batch) and self._commands.empty()):
            command = self._commands.get()
            if command is None:
                return False
            command()
            del command  # or its sequence would stay in memory while this thread waits
        return True

    async def load_adapter(self, adapter: Adapter) -> None:
        await self.check_health()
        weights = await asyncio.to_thread(self.batch.lora.read, adapter)
        self._commands.put(functools.partial(self.batch.lora.add, adapter.engine_id, weights))

    async def unload_adapter(self, adapter: Adapter) -> None:
        self._commands.put(functools.partial(self.batch.lora.remove, adapter.engine_id))

    async def check_health(self) -> None:
        if self._failure:
            raise EngineDeadError(self._failure)

    async def close(self) -> None:
        self._commands.put(None)
        await asyncio.to_thread(self._thread.join, 5)
        if not self._thread.is_alive():
            self.layers = None
            self._commands = queue.SimpleQueue()  # those left in it refer to the batch
            vars(self).pop("batch", None)

    def why_not_replaceable(self) -> str | None:
        if not _uses_cuda():
            return None
        if self._thread.is_alive():
            return "its thread is stuck, and keeps the GPU's memory"
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            return f"this process's CUDA context is spoilt: {error}"
        gc.unfreeze()
        gc.collect()
        torch.cuda.empty_cache()  # or the next engine would size its cache by what is left
        return None

"""Threads for the work that would hold up the event loop, and with it every stream.

Each model.py's request hook has a pool of its own, so a slow one delays only its own requests.
"""

import asyncio
import contextvars
import functools
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
_THREADS = 4


class Pool:
    def __init__(self, name: str) -> None:
        self.name = name
        self._executor = ThreadPoolExecutor(_THREADS, f"slotwise-{name}")
        self._busy_since: dict[int, float] = {}  # by thread

    async def run(self, function: Callable[..., T], *arguments: Any, on_thread: bool = True) -> T:
        """Small work stays on the loop, since handing it over would cost as much as doing it."""
        if not on_thread:
            return function(*arguments)
        call = functools.partial(contextvars.copy_context().run, function, *arguments)
        result: T = await asyncio.get_running_loop().run_in_executor(
            self._executor, self._timed, call
        )
        return result

    def _timed(self, call: Callable[[], Any]) -> Any:
        self._busy_since[threading.get_ident()] = time.monotonic()
        try:
            return call()
        finally:
            del self._busy_since[threading.get_ident()]

    def is_stuck(self, seconds: float) -> bool:
        """Say whether every thread has been in one call for that long. Nothing can stop those."""
        starts = list(self._busy_since.values())
        return len(starts) == _THREADS and time.monotonic() - max(starts) > seconds

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)


class Workers:
    def __init__(self) -> None:
        self.admission = Pool("admit")
        self.media = Pool("media")  # pictures take long, and must not hold up chats without any
        # A pool's threads end by themselves once its hook, and so the pool, is no longer in use.
        self._for_hooks: weakref.WeakKeyDictionary[Any, Pool] = weakref.WeakKeyDictionary()

    def for_hook(self, hook: Callable[..., Any]) -> Pool:
        if hook not in self._for_hooks:
            self._for_hooks[hook] = Pool("hook")
        return self._for_hooks[hook]

    def stuck(self, seconds: float) -> str | None:
        for pool in (self.admission, self.media, *self._for_hooks.values()):
            if pool.is_stuck(seconds):
                return f"every {pool.name} thread has been busy for {seconds:g} s"
        return None

    def close(self) -> None:
        for pool in (self.admission, self.media, *self._for_hooks.values()):
            pool.close()

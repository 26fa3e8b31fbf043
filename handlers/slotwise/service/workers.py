"""Threads for the work that would hold up the event loop, and with it every stream."""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


class Workers:
    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(4, "slotwise-admit")

    async def run(self, function: Callable[..., T], *arguments: Any, on_thread: bool) -> T:
        """Small work stays on the loop, since handing it over would cost as much as doing it."""
        if not on_thread:
            return function(*arguments)
        in_context = contextvars.copy_context().run
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._pool, in_context, function, *arguments)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

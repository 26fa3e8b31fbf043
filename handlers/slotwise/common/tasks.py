"""Tasks that belong to no request."""

import asyncio
import contextvars
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
_running: set["asyncio.Task[Any]"] = set()  # the loop keeps only weak references to tasks


def _forget(task: "asyncio.Task[Any]") -> None:
    _running.discard(task)
    if not task.cancelled():
        task.exception()  # those who awaited it may all have left, which is no fault


def background(work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
    """Start it in an empty context, or it would keep the request that set it off in memory."""
    task = contextvars.Context().run(asyncio.get_running_loop().create_task, work)
    _running.add(task)
    task.add_done_callback(_forget)
    return task


async def in_daemon_thread(function: Callable[[], T]) -> T:
    """Run a call that may take minutes or never return. The process can exit without it."""
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(function())
        except SystemExit as error:  # it would end the event loop
            result.set_exception(RuntimeError(f"it exited with {error.code}"))
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)

"""Tasks that belong to no request."""

import asyncio
import contextvars
from collections.abc import Coroutine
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

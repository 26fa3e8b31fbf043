"""Runs the lines of a JSON Lines body together, each as a request of its own."""

import asyncio
import dataclasses
import time
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

from slotwise.common import limits
from slotwise.common.errors import RETRYABLE, RequestError
from slotwise.protocol.dialect import RawRequest, Reply

# Serves one line, and returns its failure, if it has one, and its reply.
ServeLine = Callable[[RawRequest], Coroutine[Any, Any, tuple[RequestError | None, bytes]]]

PATIENCE_SECONDS = 30.0  # that a body waits while the server has room for none of its lines
_PAUSE_SECONDS = 0.1


class LineRunner:
    """Keeps up to `width` lines running. A 429 narrows that, and each answer widens it again.

    A line's own failure is its reply. If the server cannot serve at all, the whole body fails, so
    that the caller tries again.
    """

    def __init__(self, serve: ServeLine, requests: Iterator[RawRequest], width: int) -> None:
        self._serve, self._new = serve, enumerate(requests)
        self._width = self._max_width = width
        self._again: list[tuple[int, RawRequest]] = []
        self._running: dict[asyncio.Task[Any], tuple[int, RawRequest]] = {}
        self._ended: asyncio.Queue[asyncio.Task[Any]] = asyncio.Queue()
        self._replies: dict[int, bytes] = {}
        self._size, self._answered_at = 0, time.monotonic()

    async def run(self) -> list[bytes]:
        try:
            while self._fill():
                await self._collect(await self._ended.get())
        finally:
            for task in self._running:
                task.cancel()
        return [self._replies[index] for index in range(len(self._replies))]

    def _fill(self) -> bool:
        """Start lines while there is room, and say whether any is running."""
        while len(self._running) < self._width:
            line = self._again.pop() if self._again else next(self._new, None)
            if line is None:
                break
            task = asyncio.create_task(self._serve(dataclasses.replace(line[1])))
            task.add_done_callback(self._ended.put_nowait)
            self._running[task] = line
        return bool(self._running)

    async def _collect(self, task: "asyncio.Task[Any]") -> None:
        index, raw = self._running.pop(task)
        error, reply = task.result()
        if error and error.status in RETRYABLE:
            waited = time.monotonic() - self._answered_at
            is_hopeless = not self._running and waited + error.retry_after > PATIENCE_SECONDS
            if error.status == 503 or is_hopeless:
                raise error
            self._width = max(len(self._running), 1)
            self._again.append((index, raw))
            if not self._running:
                await asyncio.sleep(_PAUSE_SECONDS)
            return
        self._width = min(self._width + 1, self._max_width)
        self._replies[index], self._answered_at = reply, time.monotonic()
        self._size += len(reply)
        if self._size > limits.LINES_REPLY_BYTES:
            maximum = limits.LINES_REPLY_BYTES
            raise RequestError(f"the replies to the lines pass {maximum} bytes; send fewer at once")


def joined(replies: list[bytes]) -> Reply:
    # Only a model.py's formatter can write several lines.
    lines = (b" ".join(reply.splitlines()) + b"\n" for reply in replies)
    return Reply(b"".join(lines), {"Content-Type": "application/jsonlines"})

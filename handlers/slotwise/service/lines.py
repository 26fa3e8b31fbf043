"""Runs the lines of a JSON Lines body together, each as a request of its own."""

import asyncio
from collections.abc import Callable, Iterator

from slotwise.common import limits
from slotwise.common.errors import RequestError
from slotwise.protocol.dialect import RawRequest
from slotwise.service.buffer import ReplyBuffer
from slotwise.service.live import CLOSED, LiveRequest

Submit = Callable[[RawRequest, ReplyBuffer], LiveRequest]


class LineRunner:
    """Keeps up to `width` lines running. A 429 narrows that, and its line is sent again.

    A line's own failure is its reply. If the server cannot serve at all, the whole body fails, so
    that the caller tries again.
    """

    def __init__(self, submit: Submit, requests: Iterator[RawRequest], width: int) -> None:
        self._submit, self._new, self._width = submit, enumerate(requests), width
        self._again: list[tuple[int, RawRequest]] = []
        self._running: dict[ReplyBuffer, tuple[int, RawRequest, bytes, LiveRequest]] = {}
        self._ended: asyncio.Queue[ReplyBuffer] = asyncio.Queue()
        self._replies: dict[int, bytes] = {}
        self._size = 0

    async def run(self) -> list[bytes]:
        try:
            while self._fill():
                self._collect(await self._ended.get())
        finally:
            for *_, live in self._running.values():
                live.stop(RequestError("the rest of its JSON Lines body has ended", CLOSED))
        return [self._replies[index] for index in range(len(self._replies))]

    def _notify(self, buffer: ReplyBuffer) -> None:
        if buffer.done:
            self._ended.put_nowait(buffer)

    def _fill(self) -> bool:
        """Start lines while there is room, and say whether any is running."""
        while len(self._running) < self._width:
            line = self._again.pop() if self._again else next(self._new, None)
            if line is None:
                break
            (index, raw), buffer = line, ReplyBuffer(self._notify)
            self._running[buffer] = index, raw, bytes(raw.body), self._submit(raw, buffer)
        return bool(self._running)

    def _collect(self, buffer: ReplyBuffer) -> None:
        index, raw, body, _ = self._running.pop(buffer)
        error = buffer.error
        if error and error.status == 429 and self._width > 1:
            self._width = max(len(self._running), 1)
            raw.body = body
            return self._again.append((index, raw))
        if error and error.status in (429, 503):
            raise error
        self._replies[index] = buffer.error_body if error else buffer.take(buffer.written)[0]
        self._size += len(self._replies[index])
        if self._size > limits.LINES_REPLY_BYTES:
            most = limits.LINES_REPLY_BYTES
            raise RequestError(f"the replies to the lines pass {most} bytes; send fewer at once")

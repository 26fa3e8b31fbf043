"""Decides when a host is told of a stream's new bytes."""

import asyncio

from slotwise.common import machine
from slotwise.service.buffer import ReplyBuffer

# A write wakes a thread of the server's and one of the client's, whatever its size. This many keep
# about a twentieth of a core busy.
WRITES_A_SECOND_A_CORE = 500


class Pacer:
    """Lets several engine steps share a write, when there would be too many for this machine.

    A stream's first and last bytes go at once. The others wait up to `most_delay`, if another step
    is expected by then.
    """

    def __init__(self, most_delay: float) -> None:
        self._most_delay = most_delay
        self._seconds_a_write = 1 / (WRITES_A_SECOND_A_CORE * machine.cores())
        self._loop = asyncio.get_running_loop()
        self._held: dict[ReplyBuffer, None] = {}
        self._in_step = False
        self._stepped_at = self._affordable_at = self._deadline = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def write(self, buffer: ReplyBuffer, data: bytes) -> None:
        waits = buffer.written and self._most_delay
        buffer.add(data)
        if not waits:
            buffer.notify(buffer)
            return
        self._held[buffer] = None
        if not self._in_step:
            self._in_step = True
            self._loop.call_soon(self._after_step)

    def _after_step(self) -> None:
        self._in_step, now = False, self._loop.time()
        step_seconds, self._stepped_at = now - self._stepped_at, now
        if not self._timer:
            self._deadline = now + self._most_delay
        # Bytes never wait for a step that will come too late, nor when a write is affordable.
        if now >= self._affordable_at or now + step_seconds > self._deadline:
            self._release()
        elif not self._timer:
            self._timer = self._loop.call_at(self._deadline, self._release)

    def _release(self) -> None:
        if self._timer:
            self._timer.cancel()
        held, self._held, self._timer = self._held, {}, None
        self._affordable_at = self._loop.time() + len(held) * self._seconds_a_write
        for buffer in held:
            if buffer.chunks and not buffer.done:
                buffer.notify(buffer)

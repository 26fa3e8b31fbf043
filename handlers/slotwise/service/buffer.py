"""Where a request's rendered bytes wait for the host to carry them.

A buffer is open, and then done. It is written on the event loop and read by one host, which may be
on another thread. They share `chunks` without a lock: the writer only appends on the right, and
the reader only touches the left.

Invariants:

- `headers` are final once there are bytes or the buffer is done.
- Every byte has been added by the time `done` is set.
- `error` is set only for a failure before the first byte. A later one is a record among the bytes.
"""

from collections import deque
from collections.abc import Callable

from slotwise.common.errors import RequestError


def _start_of_character(data: bytes | memoryview, at: int, may_be_empty: bool) -> int:
    """Move a cut back to the start of a UTF-8 character. Bytes that are not UTF-8 are cut as is."""
    for cut in range(at, max(at - 4, -1 if may_be_empty else 0), -1):
        if data[cut] & 0xC0 != 0x80:
            return cut
    return at


class ReplyBuffer:
    __slots__ = (
        "_taken",
        "chunks",
        "done",
        "error",
        "error_body",
        "headers",
        "notify",
        "whole",
        "written",
    )

    def __init__(self, notify: "Callable[[ReplyBuffer], None]") -> None:
        self.notify = notify
        self.headers: dict[str, str] = {}
        self.chunks: deque[bytes | memoryview] = deque()
        self.error: RequestError | None = None
        self.error_body = b""  # for a host that writes it. DJL's Java mostly writes its own
        self.done = False
        self.whole = True  # the reply is not a stream
        self.written = self._taken = 0

    @property
    def unsent(self) -> int:
        return self.written - self._taken

    def add(self, data: bytes) -> None:
        self.chunks.append(data)
        self.written += len(data)

    def close(self, data: bytes = b"") -> None:
        if data:
            self.add(data)
        self.done = True
        self.notify(self)

    def refuse(self, error: RequestError, body: bytes = b"") -> None:
        self.error, self.error_body = error, body
        self.headers.update(error.headers)
        self.close()

    def take(self, most: int) -> tuple[bytes, bool]:
        """Remove up to `most` bytes, never part of a character, and say if they are the last."""
        done = self.done  # read before the chunks, which may grow meanwhile
        chunks, room = self.chunks, most
        if len(chunks) == 1 and type(only := chunks[0]) is bytes and len(only) <= most:
            chunks.popleft()  # the usual case: one step's record
            self._taken += len(only)
            return only, done
        parts: list[bytes | memoryview] = []
        while chunks:
            chunk = chunks.popleft()
            if len(chunk) > room:
                room = _start_of_character(chunk, room, may_be_empty=bool(parts))
                view = memoryview(chunk)  # so that a long reply is not copied again for each part
                parts.append(view[:room])
                chunks.appendleft(view[room:])
                done = False
                break
            parts.append(chunk)
            room -= len(chunk)
        data = b"".join(parts)
        self._taken += len(data)
        return data, done

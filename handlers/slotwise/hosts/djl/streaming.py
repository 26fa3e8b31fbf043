"""DJL's async mode: one call a request, and replies matched by a tracking id.

Each request has a generator. DJL passes everything that one yields through two threads, which
costs more than generating a token. So after an engine step, one generator yields the bytes of all
requests, each under its own id.

Invariant: while `_waiting` is not empty, the `turn` of at least one of its streams is set.
"""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

from slotwise.common.errors import CLOSED, RequestError
from slotwise.hosts.djl import compat, unpack, wire
from slotwise.service.buffer import ReplyBuffer
from slotwise.service.service import Service

_TRACKING = "request_tracking_id"


class _Stream:
    __slots__ = ("buffer", "finished", "opened", "properties", "turn")

    def __init__(self, tracking_id: str, buffer: ReplyBuffer) -> None:
        self.properties, self.buffer = {_TRACKING: tracking_id}, buffer
        self.opened = self.finished = False
        self.turn = asyncio.Event()


class StreamingHost:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._streams: dict[ReplyBuffer, _Stream] = {}
        self._waiting: dict[ReplyBuffer, None] = {}  # buffers with something to send

    def _notify(self, buffer: ReplyBuffer) -> None:
        if stream := self._streams.get(buffer):
            if not (compat.BULK and self._waiting):
                stream.turn.set()
            self._waiting[buffer] = None

    def _next(self, stream: _Stream) -> tuple[dict[str, str], list[bytes]]:
        buffer, properties = stream.buffer, stream.properties
        item, stream.finished = wire.next_item(buffer, is_first=not stream.opened)
        if not stream.opened:
            stream.opened, properties = True, {**buffer.headers, **properties}
        if stream.finished:
            stream.turn.set()
        elif buffer.chunks or buffer.done:
            self._notify(buffer)
        return properties, [item]

    async def serve(self, inputs: Any) -> AsyncGenerator[Any, None]:
        buffer = ReplyBuffer(self._notify)
        # Java overwrites a caller's header of this name but keeps its letter case, so ignore case.
        tracking_id = inputs.get_property(_TRACKING)
        stream = self._streams[buffer] = _Stream(tracking_id, buffer)
        raw = unpack.raw_request(inputs.properties, unpack.content_of(inputs))
        inputs.content.values.clear()
        exchange = self._service.submit(raw, buffer)
        try:
            while not stream.finished:
                await stream.turn.wait()
                stream.turn.clear()
                if buffer in self._waiting:
                    buffers = list(self._waiting) if compat.BULK else [buffer]
                    for taken in buffers:
                        del self._waiting[taken]
                    yield compat.messages([self._next(self._streams[taken]) for taken in buffers])
        finally:
            del self._streams[buffer]
            if not stream.finished:
                exchange.stop(RequestError("DJL closed the request", CLOSED))
                self._waiting.pop(buffer, None)
                for other in self._waiting:  # it may have been this generator's turn to carry them
                    self._streams[other].turn.set()

"""DJL's async mode: one call a request, and replies matched by a tracking id."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

from slotwise.core.errors import RequestError
from slotwise.core.exchange import CLOSED
from slotwise.core.mailbox import Mailbox
from slotwise.core.service import Service
from slotwise.hosts.djl import unpack, wire

_TRACKING = "request_tracking_id"


class _Stream:
    __slots__ = ("box", "finished", "opened", "properties", "turn")

    def __init__(self, tracking_id: str, box: Mailbox) -> None:
        self.properties, self.box = {_TRACKING: tracking_id}, box
        self.opened = self.finished = False
        self.turn = asyncio.Event()


class StreamingHost:
    """DJL passes each Output through two threads, which costs more than generating its token.

    So after an engine step one request's generator carries the bytes of all, each under its own id.
    """

    def __init__(self, service: Service) -> None:
        self._service = service
        self._streams: dict[Mailbox, _Stream] = {}
        self._waiting: dict[Mailbox, None] = {}  # boxes with something to send

    def _notify(self, box: Mailbox) -> None:
        if stream := self._streams.get(box):
            if not (wire.BULK and self._waiting):
                stream.turn.set()
            self._waiting[box] = None

    def _next(self, stream: _Stream) -> tuple[dict[str, str], list[bytes]]:
        box, properties = stream.box, stream.properties
        if not stream.opened:
            stream.opened, properties = True, {**box.headers, **properties}
        data, stream.finished = box.take(wire.MOST_BYTES)
        if stream.finished:
            stream.turn.set()
        elif box.chunks:
            self._notify(box)
        failed = stream.finished and box.error
        return properties, [wire.failure(failed) if failed else wire.piece(data, stream.finished)]

    async def serve(self, inputs: Any) -> AsyncGenerator[Any, None]:
        box = Mailbox(self._notify)
        # Java adds the id last, but under the spelling of any header that a caller named alike.
        tracking_id = inputs.get_property(_TRACKING)
        stream = self._streams[box] = _Stream(tracking_id, box)
        incoming = unpack.incoming(inputs.properties, unpack.content_of(inputs))
        inputs.content.values.clear()
        exchange = self._service.submit(incoming, box)
        try:
            while not stream.finished:
                await stream.turn.wait()
                stream.turn.clear()
                if box in self._waiting:
                    boxes = list(self._waiting) if wire.BULK else [box]
                    for taken in boxes:
                        del self._waiting[taken]
                    yield wire.messages([self._next(self._streams[taken]) for taken in boxes])
        finally:
            del self._streams[box]
            if not stream.finished:
                exchange.stop(RequestError("DJL closed the request", CLOSED))
                self._waiting.pop(box, None)
                for other in self._waiting:  # it may have been this generator's turn to carry them
                    self._streams[other].turn.set()

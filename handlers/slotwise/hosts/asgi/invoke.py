"""The routes that generate. Plain ASGI, since every token passes through here."""

import asyncio
import re
from collections.abc import AsyncIterator
from urllib.parse import parse_qsl

from starlette.types import Receive, Scope, Send

from slotwise.common.errors import CLOSED, RequestError
from slotwise.protocol.dialect import RawRequest
from slotwise.service.buffer import ReplyBuffer
from slotwise.service.service import Service
from slotwise.settings.tenants import UNKNOWN_TENANT

# The server applies back-pressure between sends, so a reader that has stopped leaves the rest in
# the buffer, where it is counted.
_SEND_BYTES = 1 << 18
IDLE_SECONDS = 60.0  # that a client may pause while it sends a body or reads a finished reply
_ROUTE = re.compile(r"(?:^|[\s,;])route=([^\s,;]*)")
_GONE = "the client closed the connection"


def headers_of(scope: Scope) -> dict[str, str]:
    headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
    attributes = headers.pop("x-amzn-sagemaker-custom-attributes", "")
    if route := _ROUTE.search(attributes):  # AWS's vLLM container parts attributes at blanks too
        headers["route"] = route[1]
    for item in attributes.split(";"):  # as DJL does
        name, equals, value = item.partition("=")
        if equals:
            headers.setdefault(name.strip().lower(), value.strip())
    return headers


class _Waker:
    """Wakes the one task that waits for a buffer. An `asyncio.Event` costs more for each write."""

    __slots__ = ("_future", "_loop")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._future = loop, loop.create_future()

    def wait(self) -> "asyncio.Future[None]":
        self._future = self._loop.create_future()
        return self._future

    def wake(self) -> None:
        if not self._future.done():
            self._future.set_result(None)


class _Call:
    """One request's connection: its upload, its client's leaving, and a reader that has stopped."""

    def __init__(self, service: Service, raw: RawRequest, receive: Receive) -> None:
        self._service, self._receive = service, receive
        self._loop = asyncio.get_running_loop()
        self.waker, self.buffer = _Waker(self._loop), ReplyBuffer(self._notify)
        self._watcher: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._is_open = True
        self.is_dropped = False
        raw.upload = self._upload()
        self._exchange = service.submit(raw, self.buffer)
        self._exchange.on_dropped = self._drop
        self._task = asyncio.current_task()

    async def _upload(self) -> AsyncIterator[bytes]:
        while True:
            # A timer, since `wait_for` would start a task for a body that has usually arrived.
            timer = self._loop.call_later(IDLE_SECONDS, self._give_up_on_body)
            try:
                message = await self._receive()
            finally:
                timer.cancel()
            if message["type"] == "http.disconnect":
                raise RequestError(_GONE, CLOSED)
            yield message.get("body", b"")
            if not message.get("more_body"):
                self._watcher = self._loop.create_task(self._watch())
                return

    def _give_up_on_body(self) -> None:
        self._exchange.stop(RequestError("the client stopped sending its body", 408))

    async def _watch(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        if not self.buffer.done:
            self._exchange.stop(RequestError(_GONE, CLOSED))

    def _notify(self, buffer: ReplyBuffer) -> None:
        self.waker.wake()
        if buffer.done and self._is_open and not self._timer:
            self._drop_unless_read(-1)
            self._count_unread()

    def _count_unread(self) -> None:
        """A stream that has failed, or has been shed, may still have much that is not sent."""
        tenant = self._exchange.tenant or UNKNOWN_TENANT
        try:
            self._service.pending.hold_bytes(tenant, self._exchange, self.buffer.unsent)
        except RequestError:
            self.buffer.chunks.clear()
            self._drop()

    def _drop_unless_read(self, before: int) -> None:
        unsent = self.buffer.unsent
        if unsent == before:
            self._drop()
        else:
            self._timer = self._loop.call_later(IDLE_SECONDS, self._drop_unless_read, unsent)

    def _drop(self) -> None:
        if self._is_open and self._task:
            self.is_dropped = True
            self._task.cancel()

    def close(self) -> None:
        self._is_open, self._exchange.on_dropped = False, None
        for waiting in (self._watcher, self._timer):
            if waiting:
                waiting.cancel()
        if self.buffer.done:
            self._service.pending.leave(self._exchange)
        else:
            self._exchange.stop(RequestError(_GONE, CLOSED))


class Invoke:
    def __init__(self, service: Service, route: str | None) -> None:
        self._service, self._route = service, route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        query = dict(parse_qsl(scope["query_string"].decode("latin-1")))
        raw = RawRequest(headers_of(scope), b"", self._route, query)
        raw.is_from_tgi_client = scope["path"] == "/"
        call = _Call(self._service, raw, receive)
        try:
            await self._relay(call.buffer, call.waker, send)
        except asyncio.CancelledError:
            if not call.is_dropped:  # else returning makes the server close the connection
                raise
        finally:
            call.close()

    async def _relay(self, buffer: ReplyBuffer, waker: _Waker, send: Send) -> None:
        await waker.wait()
        headers = [
            (name.lower().encode(), value.encode()) for name, value in buffer.headers.items()
        ]
        if buffer.error or buffer.whole:
            size = len(buffer.error_body) if buffer.error else buffer.written
            headers.append((b"content-length", b"%d" % size))
        status = buffer.error.status if buffer.error else 200
        if status in (408, 503):  # the server would otherwise wait for the rest of the body
            headers.append((b"connection", b"close"))
        await send({"type": "http.response.start", "status": status, "headers": headers})
        if buffer.error:
            return await send({"type": "http.response.body", "body": buffer.error_body})
        while True:
            data, last = buffer.take(_SEND_BYTES)
            await send({"type": "http.response.body", "body": data, "more_body": not last})
            if last:
                return
            if not (buffer.chunks or buffer.done):
                await waker.wait()
            elif len(data) > _SEND_BYTES // 2:
                await asyncio.sleep(0)  # with a quick reader, `send` never lets another task run

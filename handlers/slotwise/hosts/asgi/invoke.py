"""The routes that generate. Plain ASGI, since every token passes through here."""

import asyncio
from urllib.parse import parse_qsl

from starlette.types import Receive, Scope, Send

from slotwise.common.errors import RequestError
from slotwise.protocol.dialect import RawRequest
from slotwise.service.buffer import ReplyBuffer
from slotwise.service.live import CLOSED
from slotwise.service.service import Service

# The server applies back-pressure between sends, so a reader that has stopped leaves the rest in
# the buffer, where it is counted.
_SEND_BYTES = 1 << 18
IDLE_SECONDS = 60.0  # that a client may pause while it sends a body or reads a finished reply
_GONE = "the client closed the connection"


def _headers(scope: Scope) -> dict[str, str]:
    headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
    for item in headers.pop("x-amzn-sagemaker-custom-attributes", "").split(";"):  # as DJL does
        name, equals, value = item.partition("=")
        if equals:
            headers.setdefault(name.strip().lower(), value.strip())
    return headers


class Budget:
    """The bytes that wait outside the service's own bound: uploads, and replies not yet read."""

    def __init__(self, most: int) -> None:
        self.most, self.held = most, 0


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


class Invoke:
    def __init__(self, service: Service, route: str | None, budget: Budget) -> None:
        self._service, self._route, self._budget = service, route, budget

    async def _body(self, receive: Receive) -> bytes | None:
        """Read the body, or just enough of one that is too large. None if the client has gone."""
        parts, size, budget = [], 0, self._budget
        try:
            while size <= self._service.settings.max_request_bytes:
                if budget.held > budget.most:
                    raise RequestError("the server is busy: too many bytes are in transit", 429)
                message = await asyncio.wait_for(receive(), IDLE_SECONDS)
                if message["type"] == "http.disconnect":
                    return None
                parts.append(message.get("body", b""))
                size, budget.held = size + len(parts[-1]), budget.held + len(parts[-1])
                if not message.get("more_body"):
                    break
            return b"".join(parts)
        except asyncio.TimeoutError:
            raise RequestError("the client stopped sending its body", 408) from None
        finally:
            budget.held -= size

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = await self._body(receive)
        if body is None:
            return
        query = dict(parse_qsl(scope["query_string"].decode("latin-1")))
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task
        waker, unread, timer = _Waker(loop), 0, None

        def give_up_unless_read(before: int) -> None:
            nonlocal timer
            if buffer.unsent == before:
                task.cancel()
            else:
                timer = loop.call_later(IDLE_SECONDS, give_up_unless_read, buffer.unsent)

        def notify(buffer: ReplyBuffer) -> None:
            nonlocal unread
            waker.wake()
            if buffer.done and buffer.unsent and relaying and not unread:
                unread = buffer.unsent
                self._budget.held += unread
                give_up_unless_read(-1)

        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            live.stop(RequestError(_GONE, CLOSED))

        buffer, relaying = ReplyBuffer(notify), True
        raw = RawRequest(_headers(scope), body, self._route, query)
        raw.is_from_tgi_client = scope["path"] == "/"
        live = self._service.submit(raw, buffer)
        del body, raw
        watcher = loop.create_task(watch())
        try:
            await self._relay(buffer, waker, send)
        finally:
            relaying = False
            watcher.cancel()
            self._budget.held -= unread
            if timer:
                timer.cancel()
            if not buffer.done:
                live.stop(RequestError(_GONE, CLOSED))

    async def _relay(self, buffer: ReplyBuffer, waker: _Waker, send: Send) -> None:
        await waker.wait()
        headers = [
            (name.lower().encode(), value.encode()) for name, value in buffer.headers.items()
        ]
        if buffer.error or buffer.whole:
            size = len(buffer.error_body) if buffer.error else buffer.written
            headers.append((b"content-length", b"%d" % size))
        status = buffer.error.status if buffer.error else 200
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

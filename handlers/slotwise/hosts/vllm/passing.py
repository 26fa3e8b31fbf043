"""A request that vLLM's own route answers, such as a transcription, under Slotwise's limits."""

import asyncio

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from slotwise.common.errors import RequestError, ShuttingDownError
from slotwise.hosts.asgi.invoke import headers_of
from slotwise.protocol.dialect import RawRequest
from slotwise.service.buffer import ReplyBuffer
from slotwise.service.service import Service


async def pass_on(
    service: Service, vllm: ASGIApp, scope: Scope, receive: Receive, send: Send
) -> None:
    """Raise RequestError if the request ended before vLLM had sent anything."""
    status = 0

    async def note_status(message: Message) -> None:
        nonlocal status
        status = status or message.get("status", 200)
        await send(message)

    async def answer() -> None:
        await vllm(scope, receive, note_status)
        if status >= 400:  # for the log and the metrics
            raise RequestError("vLLM's own route refused the request", status)

    done = asyncio.Event()
    buffer = ReplyBuffer(lambda _: done.set())
    exchange = service.submit(RawRequest(headers_of(scope), b"", answer=answer), buffer)
    try:
        await done.wait()
    finally:
        exchange.stop(ShuttingDownError())
    if buffer.error and not status:
        raise buffer.error

"""DJL's dynamic batch, and its plain mode, which is a batch of one."""

import asyncio
from typing import Any

from slotwise.common.errors import RequestError
from slotwise.hosts.djl import unpack, wire
from slotwise.protocol.dialect import RawRequest
from slotwise.service.buffer import ReplyBuffer
from slotwise.service.service import Service


async def _answer(service: Service, raw: RawRequest) -> tuple[ReplyBuffer, bytes]:
    done = asyncio.Event()
    buffer = ReplyBuffer(lambda buffer: done.set() if buffer.done else None)
    exchange = service.submit(raw, buffer)
    await done.wait()
    if buffer.error:
        return buffer, buffer.error_body
    data, complete = buffer.take(wire.MOST_BYTES)
    if not complete:
        buffer.error = RequestError(
            f"the reply is over DJL's limit of {wire.MOST_BYTES} bytes", 413
        )
        return buffer, service.dialects.request_error_body(raw, buffer.error, exchange.body_id)
    return buffer, data


async def serve(service: Service, inputs: Any) -> Any:
    if not unpack.is_batch(inputs):
        raw = unpack.raw_request(inputs.properties, unpack.content_of(inputs))
        buffer, data = await _answer(service, raw)
        status = (buffer.error.status, buffer.error.message) if buffer.error else (200, "OK")
        return wire.plain(buffer.headers, [("data", data)], *status)
    # The members share one status and one set of headers, so neither may speak for one of them.
    found = unpack.members(inputs)
    members = [
        found.get(at, RawRequest({}, b"")) for at in range(int(inputs.properties["batch_size"]))
    ]
    answers = await asyncio.gather(*(_answer(service, member) for member in members))
    items = [(f"batch_{at}.data", data) for at, (_, data) in enumerate(answers)]
    return wire.plain({"Content-Type": "application/json"}, items)

"""DJL's dynamic batch, and its plain mode, which is a batch of one."""

import asyncio
from typing import Any

from slotwise.core.call import Incoming
from slotwise.core.errors import RequestError
from slotwise.core.mailbox import JSON, Mailbox, error_body
from slotwise.core.service import Service
from slotwise.hosts.djl import unpack, wire


async def _answer(service: Service, incoming: Incoming) -> tuple[Mailbox, bytes]:
    done = asyncio.Event()
    box = Mailbox(lambda box: done.set() if box.done else None)
    service.submit(incoming, box)
    await done.wait()
    data, complete = box.take(wire.MOST_BYTES)
    if not complete:
        box.error = RequestError(f"the reply is over DJL's limit of {wire.MOST_BYTES} bytes", 413)
    return box, error_body(box.error, box.body_id) if box.error else data


async def serve(service: Service, inputs: Any) -> Any:
    if not unpack.is_batch(inputs):
        incoming = unpack.incoming(inputs.properties, unpack.content_of(inputs))
        box, data = await _answer(service, incoming)
        status = (box.error.status, box.error.message) if box.error else (200, "OK")
        return wire.plain(box.headers, [("data", data)], *status)
    # The members share one status and one set of headers, so neither may speak for one of them.
    found = unpack.members(inputs)
    members = [
        found.get(at, Incoming({}, b"")) for at in range(int(inputs.properties["batch_size"]))
    ]
    answers = await asyncio.gather(*(_answer(service, member) for member in members))
    items = [(f"batch_{at}.data", data) for at, (_, data) in enumerate(answers)]
    return wire.plain({"Content-Type": JSON}, items)

"""Receives and decodes a request's body."""

import contextlib
import copy
import dataclasses
from collections import abc
from dataclasses import dataclass
from typing import Any

from slotwise.common.errors import RequestError
from slotwise.common.types import Json
from slotwise.dialects.fields import body_id, peek
from slotwise.dialects.options import TIMEOUT
from slotwise.protocol.dialect import RawRequest
from slotwise.scheduling.lobby import SMALL_BYTES, Seat
from slotwise.scheduling.pool import INLINE_BYTES, FairPool
from slotwise.wire.body import decode_body, split_lines
from slotwise.wire.framing import JSON

_JOINED_ON_LOOP_BYTES = 1 << 20  # a larger join releases the GIL


@dataclass(frozen=True, slots=True)
class Body:
    payload: Any
    size: int
    # It is kept, not raised, since an input formatter may accept a body that is not JSON.
    error: RequestError | None = None
    id: str | None = None
    timeout: float | None = None

    @property
    def fields(self) -> Json:
        return self.payload if isinstance(self.payload, dict) else {}


def body_of(payload: Any, size: int) -> Body:
    if not isinstance(payload, dict):
        return Body(payload, size)
    timeout = None
    with contextlib.suppress(RequestError):  # the dialect reports it, unless a hook mends it
        timeout = peek(payload, "timeout", TIMEOUT)
    return Body(payload, size, id=body_id(payload), timeout=timeout)


def decode(raw: RawRequest) -> Body:
    try:
        payload = decode_body(raw)
    except RequestError as error:
        return Body(None, len(raw.body), copy.copy(error))
    return body_of(payload, len(raw.body))


async def receive(raw: RawRequest, tenant: str, seat: Seat, max_bytes: int, pool: FairPool) -> None:
    """Put the whole body in `raw`, and count a large one in the lobby as it arrives."""
    size = len(raw.body)
    if raw.upload:
        parts = []
        async for part in raw.upload:
            parts.append(part)
            size += len(part)
            if size > max_bytes:
                break
            if size > SMALL_BYTES:
                seat.take(tenant, size)
        raw.upload = None
        if size <= _JOINED_ON_LOOP_BYTES:
            raw.body = b"".join(parts)
        elif size <= max_bytes:
            raw.body = await pool.sized(size).run(tenant, b"".join, parts)
    if size > max_bytes:
        raise RequestError(f"the body is larger than option.max_request_bytes={max_bytes}", 413)
    if size > INLINE_BYTES:
        seat.take(tenant, size)


def requests_in_lines(raw: RawRequest, request_id: str) -> abc.Iterator[RawRequest]:
    lines = split_lines(raw)
    raw.body = b""
    headers = {**raw.headers, "content-type": JSON}
    return (
        dataclasses.replace(raw, headers=dict(headers), body=line, host_id=request_id, is_line=True)
        for line in lines
    )

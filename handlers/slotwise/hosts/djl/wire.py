"""Encodes replies as DJL's Java reads them."""

import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from djl_python.outputs import Output

from slotwise.common.errors import RequestError
from slotwise.service.buffer import ReplyBuffer

# Java drops the connection, and every request on it, at 20 MiB in one item.
MOST_BYTES = 16 << 20

INT, SHORT = struct.Struct(">i"), struct.Struct(">h")
_DATA = struct.Struct(">hi4si")
_LAST = b"\0\0\0\x04last\0\0\0\x04true"
_NO_KEY = struct.Struct(">ii")


def encode_text(value: str) -> bytes:
    data = value.encode()
    return INT.pack(len(data)) + data


def piece(data: bytes, last: bool) -> bytes:
    """Encode the next bytes of one reply. `data` is always there: without it Java's loop dies."""
    if last:
        return _DATA.pack(2, 4, b"data", len(data)) + data + _LAST
    return _DATA.pack(1, 4, b"data", len(data)) + data


def failure(error: RequestError, last: bool = True) -> bytes:
    """Encode a status and a message, from which Java writes the body and ends the response."""
    fields = ("data", " ", "last", str(last), "code", str(error.status), "error", error.message)
    return SHORT.pack(len(fields) // 2) + b"".join(map(encode_text, fields))


def next_item(buffer: ReplyBuffer, is_first: bool) -> tuple[bytes, bool]:
    """Take a reply's next item from its buffer, and say whether it is the last.

    Java marks a reply as complete before it queues the last item, so its sender may stop without
    that item. It always waits for the first. So any other last item is sent empty.
    """
    data, last = buffer.take(MOST_BYTES)
    if last and buffer.error:
        return failure(buffer.error), True
    if not last or (data and not is_first):
        return _DATA.pack(1, 4, b"data", len(data)) + data, False
    return piece(data, True), True


NOTHING = piece(b"", False)


def encode_message(properties: Mapping[str, str], items: Sequence[bytes]) -> bytes:
    parts = [b"\0\xc8\0\0\0\x02OK", SHORT.pack(len(properties))]
    for key, value in properties.items():
        parts += encode_text(key), encode_text(value)
    parts.append(SHORT.pack(len(items)))
    size = _NO_KEY.pack
    for item in items:
        parts += size(-1, len(item)), item
    return b"".join(parts)


def plain(
    properties: Mapping[str, str],
    items: Iterable[tuple[str | None, bytes]],
    code: int = 200,
    message: str = "OK",
) -> Any:
    output = Output(code, message)
    output.properties.update(properties)
    for key, item in items:
        output.content.add(key, item)
    return output

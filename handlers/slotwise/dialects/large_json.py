"""Reads JSON that is mostly base64, without holding up the other threads.

A parse or a count keeps the interpreter throughout, some 3 ms a megabyte, and every stream would
wait. So the long runs of base64 are taken out first.
"""

import contextlib
import re
import string
import uuid
from typing import Any

import orjson

from slotwise.dialects.value_count import check_json

LONG = 1 << 16
_DATA_URL = re.compile(rb"(data:[\w.+/-]{1,80};base64,)?")
_BASE64 = (string.ascii_letters + string.digits + "+/=").encode()


def _lift(data: bytes | bytearray) -> tuple[bytes | bytearray, dict[str, str]]:
    """Put a random name in the place of each long base64 text or data URL between two quotes."""
    parts: list[bytes | bytearray] = []
    lifted, kept = {}, 0
    probe = LONG
    while (end := data.find(b'"', probe)) > 0:
        start = data.rfind(b'"', 0, probe) + 1
        head = _DATA_URL.match(data, start)
        assert head
        slices = (data[at : min(at + LONG, end)] for at in range(head.end(), end, LONG))
        if end - start >= LONG and not any(part.translate(None, _BASE64) for part in slices):
            name = uuid.uuid4().hex
            lifted[name] = str(memoryview(data)[start:end], "ascii")
            parts += data[kept:start], name.encode()
            kept = end
        probe = end + LONG
    return b"".join([*parts, data[kept:]]) if lifted else data, lifted


def _restore(value: Any, lifted: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _restore(item, lifted) for key, item in value.items()}
    if isinstance(value, list):
        return [_restore(item, lifted) for item in value]
    return lifted.pop(value, value) if isinstance(value, str) else value


def loads(data: bytes | bytearray) -> Any:
    """Refuse too many values. Otherwise return or raise just what orjson.loads would."""
    rest, lifted = _lift(data) if len(data) > LONG else (data, {})
    check_json(rest)
    if lifted:
        with contextlib.suppress(orjson.JSONDecodeError, RecursionError):
            value = _restore(orjson.loads(rest), lifted)
            if not lifted:  # one that is left over was in a key, or inside a longer string
                return value
    return orjson.loads(data)

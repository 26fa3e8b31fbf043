"""Reads JSON that is mostly base64, without holding up the other threads.

orjson keeps the interpreter for a whole parse, some 3 ms a megabyte, and every stream would wait.
"""

import contextlib
import string
import uuid
from typing import Any

import orjson

LONG = 1 << 20
_BASE64 = (string.ascii_letters + string.digits + "+/=").encode()


def _lift(data: bytes | bytearray) -> tuple[bytes, dict[str, str]]:
    """Put a random name in the place of each long run of base64 between two quotes."""
    parts: list[bytes | bytearray] = []
    lifted, kept = {}, 0
    probe = LONG
    while (end := data.find(b'"', probe)) > 0:
        start = data.rfind(b'"', 0, probe) + 1
        slices = (data[at : min(at + LONG, end)] for at in range(start, end, LONG))
        if end - start >= LONG and not any(part.translate(None, _BASE64) for part in slices):
            name = uuid.uuid4().hex
            lifted[name] = str(memoryview(data)[start:end], "ascii")
            parts += data[kept:start], name.encode()
            kept = end
        probe = end + LONG
    return b"".join([*parts, data[kept:]]) if lifted else b"", lifted


def _restore(value: Any, lifted: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _restore(item, lifted) for key, item in value.items()}
    if isinstance(value, list):
        return [_restore(item, lifted) for item in value]
    return lifted.pop(value, value) if isinstance(value, str) else value


def loads(data: bytes | bytearray) -> Any:
    """Return or raise just what orjson.loads would."""
    if len(data) > LONG:
        rest, lifted = _lift(data)
        with contextlib.suppress(orjson.JSONDecodeError, RecursionError):
            value = _restore(orjson.loads(rest), lifted)
            if not lifted:  # one that is left over was in a key, or inside a longer string
                return value
    return orjson.loads(data)

"""Refuses a body with too many values before any is built. Each costs some 60 bytes of memory."""

import itertools
from collections.abc import Iterator

import numpy as np

from slotwise.common import limits
from slotwise.common.errors import RequestError
from slotwise.common.turns import by_turns, give_way

_CHUNK_BYTES = 1 << 20
_QUOTE = ord('"')


def without_escapes(data: bytes | bytearray) -> bytes | bytearray:
    """Blank each escaped quote, so that the quotes which remain open and close texts."""
    return data.replace(b"\\\\", b"  ").replace(b'\\"', b"  ") if b"\\" in data else data


def unquoted(data: bytes | bytearray, marks: bytes) -> Iterator[np.ndarray]:
    """Yield, a part at a time, the places of these bytes where they are not between quotes."""
    view, inside = np.frombuffer(data, np.uint8), 0
    is_mark = np.isin(np.arange(256), list(marks))
    for start in range(0, len(view), _CHUNK_BYTES):
        give_way()
        chunk = view[start : start + _CHUNK_BYTES]
        quoted = (np.cumsum(chunk == _QUOTE, dtype=np.uint8) + inside) & 1
        yield start + np.flatnonzero(is_mark[chunk] & (quoted == 0))
        inside = int(quoted[-1])


def may_have_more_than(data: bytes | bytearray, marks: bytes, limit: int) -> bool:
    """Count quickly, also between quotes."""
    if len(data) <= limit:
        return False
    starts = by_turns(range(0, len(data), _CHUNK_BYTES))
    return sum(data.count(mark, at, at + _CHUNK_BYTES) for at in starts for mark in marks) > limit


def _more_than(data: bytes | bytearray, marks: bytes, limit: int) -> bool:
    if not may_have_more_than(data, marks, limit):
        return False
    return any(count > limit for count in itertools.accumulate(map(len, unquoted(data, marks))))


def check_json(data: bytes | bytearray) -> None:
    if len(data) <= limits.JSON_CONTAINERS:
        return
    data = without_escapes(data)
    if _more_than(data, b"[{", limits.JSON_CONTAINERS):
        raise RequestError(f"the JSON has more than {limits.JSON_CONTAINERS} lists and objects")
    if _more_than(data, b":", limits.JSON_KEYS):
        raise RequestError(f"the JSON has more than {limits.JSON_KEYS} keys")
    if _more_than(data, b",:", limits.JSON_VALUES):
        raise RequestError(f"the JSON has more than {limits.JSON_VALUES} values")


def check_csv(data: bytes) -> None:
    if _more_than(data, b",;\t\r\n", limits.JSON_CONTAINERS):
        raise RequestError(f"the CSV has more than {limits.JSON_CONTAINERS} cells")

"""Refuses a body with too many values before any is built. Each costs some 60 bytes of memory."""

import numpy as np

from slotwise.common import limits
from slotwise.common.errors import RequestError
from slotwise.common.turns import by_turns

_CHUNK_BYTES = 1 << 20
_QUOTE = ord('"')


def _more_than(data: bytes | bytearray, marks: bytes, limit: int) -> bool:
    """Count these bytes where they are not between quotes."""
    if len(data) <= limit:
        return False
    starts = range(0, len(data), _CHUNK_BYTES)
    counts = (data.count(mark, at, at + _CHUNK_BYTES) for at in by_turns(starts) for mark in marks)
    if sum(counts) <= limit:
        return False
    view, count, inside = np.frombuffer(data, np.uint8), 0, 0
    is_mark = np.isin(np.arange(256), list(marks))
    for start in by_turns(starts):
        chunk = view[start : start + _CHUNK_BYTES]
        quoted = (np.cumsum(chunk == _QUOTE, dtype=np.uint8) + inside) & 1
        count += int(np.count_nonzero(is_mark[chunk] & (quoted == 0)))
        inside = int(quoted[-1])
        if count > limit:
            return True
    return False


def check_json(data: bytes | bytearray) -> None:
    if len(data) <= limits.JSON_CONTAINERS:
        return
    if b"\\" in data:  # so that the quotes which remain open and close texts
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    if _more_than(data, b"[{", limits.JSON_CONTAINERS):
        raise RequestError(f"the JSON has more than {limits.JSON_CONTAINERS} lists and objects")
    if _more_than(data, b":", limits.JSON_KEYS):
        raise RequestError(f"the JSON has more than {limits.JSON_KEYS} keys")
    if _more_than(data, b",:", limits.JSON_VALUES):
        raise RequestError(f"the JSON has more than {limits.JSON_VALUES} values")


def check_csv(data: bytes) -> None:
    if _more_than(data, b",;\t\r\n", limits.JSON_CONTAINERS):
        raise RequestError(f"the CSV has more than {limits.JSON_CONTAINERS} cells")

"""Refuses a body with too many values before any is built. Each costs some 60 bytes of memory."""

import numpy as np

from slotwise.common import limits
from slotwise.common.errors import RequestError

_CHUNK_BYTES = 1 << 20
_QUOTE = ord('"')


def _more_than(data: bytes | bytearray, marks: bytes, most: int) -> bool:
    """Count these bytes where they are not between quotes."""
    if len(data) <= most or sum(map(data.count, marks)) <= most:
        return False
    view, count, inside = np.frombuffer(data, np.uint8), 0, 0
    is_mark = np.isin(np.arange(256), list(marks))
    for start in range(0, len(view), _CHUNK_BYTES):  # in parts, to stop early
        chunk = view[start : start + _CHUNK_BYTES]
        quoted = (np.cumsum(chunk == _QUOTE, dtype=np.uint8) + inside) & 1
        count += int(np.count_nonzero(is_mark[chunk] & (quoted == 0)))
        inside = int(quoted[-1])
        if count > most:
            return True
    return False


def check_json(data: bytes | bytearray) -> None:
    if len(data) <= limits.JSON_CONTAINERS:
        return
    if b'\\"' in data:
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

"""Decodes JSON that has very many values a piece at a time.

One call of orjson keeps the GIL for about 0.1 s for each million values, and every stream waits.
Here orjson still reads every value, but a long list or object is cut at its own commas.
"""

from typing import Any

import numpy as np
import orjson

from slotwise.common import limits
from slotwise.common.checks import too_deep
from slotwise.common.turns import give_way
from slotwise.wire.value_count import unquoted, without_escapes

PIECE_MARKS = 1 << 16  # brackets, commas and colons
_CLOSERS = {ord("["): b"]", ord("{"): b"}"}
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")], _DEPTH_CHANGE[list(b"]}")] = 1, -1


class _Pieces:
    """A span is given as the numbers of the marks on either side of it."""

    def __init__(self, data: bytes | bytearray) -> None:
        self._data = memoryview(data)
        places = np.concatenate(list(unquoted(without_escapes(data), b"[]{},:")))
        marks = np.frombuffer(data, np.uint8)[places]
        # A made-up mark stands on either side of the whole text.
        self._places, self._marks = np.r_[-1, places, len(data)], np.pad(marks, 1)
        self._depths = np.cumsum(_DEPTH_CHANGE[self._marks], dtype=np.int32)
        if self._depths.max() > limits.NESTING:
            raise too_deep()

    def _between(self, before: int, after: int) -> memoryview:
        return self._data[self._places[before] + 1 : self._places[after]]

    def whole(self) -> Any:
        return self._value(0, len(self._marks) - 1)

    def _value(self, before: int, after: int) -> Any:
        if after - before <= PIECE_MARKS:
            return orjson.loads(self._between(before, after))
        first, last = before + 1, after - 1
        opener, closer = bytes([self._marks[first]]), bytes([self._marks[last]])
        around = b"".join((self._between(before, first), self._between(last, after)))
        if _CLOSERS.get(opener[0]) != closer or around.strip(b" \t\r\n"):
            raise ValueError("it is not one list or object")
        result = orjson.loads(opener + closer)
        is_own = self._depths[first:last] == self._depths[first]
        commas = first + np.flatnonzero(is_own & (self._marks[first:last] == ord(",")))
        bounds, at = np.r_[first, commas, last], 0
        while at < len(bounds) - 1:
            give_way()
            fitting = int(np.searchsorted(bounds, bounds[at] + PIECE_MARKS, "right")) - 1
            following = max(fitting, at + 1)
            members = self._members(bounds[at], bounds[following], opener, closer)
            if isinstance(result, list):
                result.extend(members)
            else:
                result.update(members)
            at = following
        return result

    def _members(self, before: int, after: int, opener: bytes, closer: bytes) -> Any:
        """Read several small members, or one large one, as a list or an object."""
        if after - before <= PIECE_MARKS:
            members = orjson.loads(b"".join((opener, self._between(before, after), closer)))
            if not members:
                raise ValueError("a comma has no value")
            return members
        if opener == b"[":
            return [self._value(before, after)]
        key = orjson.loads(self._between(before, before + 1))
        if not isinstance(key, str) or self._marks[before + 1] != ord(":"):
            raise ValueError("a member has no key")
        return {key: self._value(before + 1, after)}


def loads_in_pieces(data: bytes | bytearray) -> Any:
    try:
        return _Pieces(data).whole()
    except ValueError:  # orjson says where, and finds it before it builds any value
        return orjson.loads(data)

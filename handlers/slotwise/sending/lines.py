"""Reads a file of JSON Lines one line at a time, so that a bad line spoils no other."""

import codecs
import functools
import json
from collections.abc import Iterator
from typing import IO, NamedTuple

from slotwise.common.errors import LoadError
from slotwise.common.types import Json

_LONGEST_LINE = 1 << 27
_GZIP = b"\x1f\x8b"


class BrokenLineError(Exception):
    """The line cannot be used, for the reason in the message."""


class Line(NamedTuple):
    number: int
    size: int  # in the file, in bytes
    data: bytes | None  # without a BOM or surrounding blanks; None if the line is too long

    def parse(self) -> Json:
        if self.data is None:
            raise BrokenLineError("it is longer than 128 MiB")
        try:
            record = json.loads(self.data.decode())
        except UnicodeError:
            raise BrokenLineError("it is not UTF-8") from None
        except (ValueError, RecursionError):
            raise BrokenLineError("it is not JSON; each record must be on one line") from None
        if not isinstance(record, dict):
            raise BrokenLineError("it is not a JSON object")
        return record


def read_lines(name: str, file: IO[bytes]) -> Iterator[Line]:
    """Yield the lines that are not blank. Any may have a BOM, as files that were joined do."""
    number, is_skipping = 0, False
    for raw in iter(functools.partial(file.readline, _LONGEST_LINE), b""):
        if not number and raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, _GZIP)):
            raise LoadError(f"{name} is UTF-16 or compressed; save it as plain UTF-8")
        is_cut = len(raw) == _LONGEST_LINE and not raw.endswith(b"\n")
        if not is_skipping:
            number += 1
            if is_cut:
                yield Line(number, len(raw), None)
            elif data := raw.removeprefix(codecs.BOM_UTF8).strip():
                yield Line(number, len(raw), data)
        is_skipping = is_cut

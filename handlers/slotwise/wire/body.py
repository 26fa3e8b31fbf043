"""Decodes a request's body, whatever its schema."""

import codecs
import re
from typing import Any

import orjson

from slotwise.common import limits
from slotwise.common.checks import check_nesting
from slotwise.common.errors import RequestError, show
from slotwise.common.turns import give_way
from slotwise.protocol.dialect import RawRequest
from slotwise.wire.csv_body import read_csv
from slotwise.wire.value_count import check_json

_SEND_JSON = "send JSON with the header Content-Type: application/json"
_FORMS = ("application/x-www-form-urlencoded", "multipart/form-data")
_MEDIA = ("image/", "audio/", "video/", "tensor/", "application/x-npy")
_LINES = (
    "application/jsonl",
    "application/x-jsonl",
    "application/json-lines",
    "application/x-ndjson",
)
_GZIP = b"\x1f\x8b"
# Python's names for real charsets. Its other codecs, such as punycode, can take quadratic time.
_CHARSETS = re.compile(r"utf-(8|16|32)|ascii|iso8859|cp\d|mac-|koi8|shift_jis|euc_|gb|big5")


def _content_type(raw: RawRequest) -> str:
    return raw.headers.get("content-type", "").strip().lower()


def _charset(raw: RawRequest) -> str:
    """Return Python's name for the declared charset, which is UTF-8 if none is declared."""
    declared = re.search(r"""charset\s*=\s*["']?([\w.:-]{1,40})""", _content_type(raw))
    if declared is None:
        return "utf-8"
    try:
        name = codecs.lookup(declared[1]).name
    except LookupError:
        name = ""
    if not _CHARSETS.match(name):
        raise RequestError(f"the charset {show(declared[1])} is not supported; send UTF-8", 415)
    return name


def _text(raw: RawRequest) -> str:
    charset = _charset(raw)
    try:
        return raw.body.decode(charset).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise RequestError(
            f"the body is not valid {charset} at byte {error.start}; "
            "send UTF-8, or name the charset in Content-Type"
        ) from None


def _utf8(raw: RawRequest) -> bytes | bytearray:
    """UTF-8 stays as bytes, which the JSON parser validates itself."""
    if _charset(raw) != "utf-8":
        return _text(raw).encode()
    return raw.body[3:] if raw.body.startswith(codecs.BOM_UTF8) else raw.body


def check_body(raw: RawRequest) -> None:
    """Refuse a body that cannot be text of any kind."""
    content_type = _content_type(raw)
    if content_type.startswith(_FORMS):
        raise RequestError(f"the body came as a form, which DJL drops; {_SEND_JSON}")
    if not raw.body:
        raise RequestError(f"the body is empty; {_SEND_JSON}")
    if raw.body.startswith(_GZIP):
        raise RequestError("the body is compressed with gzip; send it uncompressed", 415)
    if content_type.startswith(_MEDIA):
        raise RequestError(f"Content-Type {show(content_type)} is refused; {_SEND_JSON}", 415)


def has_lines(raw: RawRequest) -> bool:
    return _content_type(raw).startswith(_LINES)


def split_lines(raw: RawRequest) -> list[bytes]:
    """Return the lines of a JSON Lines body that are not blank."""
    check_body(raw)
    data = bytes(_utf8(raw))
    if b"\0" in data:  # no JSON has one, and it means that the line breaks cannot be trusted
        raise RequestError(
            "the body has NUL bytes; send UTF-8, or name the charset in Content-Type"
        )
    if max(data.count(b"\n"), data.count(b"\r")) > limits.LINES:
        raise RequestError(f"the body has more than {limits.LINES} lines")
    lines = [line for line in data.splitlines() if line.strip()]
    if not lines:
        raise RequestError("the body has only blank lines")
    return lines


def decode_body(raw: RawRequest) -> Any:
    check_body(raw)
    content_type = _content_type(raw)
    if content_type.startswith("text/plain"):
        return {"inputs": _text(raw)}
    if content_type.startswith("text/csv"):
        return {"inputs": read_csv(_text(raw))}
    data = _utf8(raw)
    check_json(data)
    give_way()
    try:
        value = orjson.loads(data)
    except orjson.JSONDecodeError as error:
        _text(raw)  # a wrong encoding is the better explanation
        message = f"the JSON is broken at line {error.lineno} column {error.colno}: {error.msg}"
        if error.lineno > 1 and error.colno == 1 and "after document" in error.msg:
            message += "; for one request a line, send Content-Type: application/jsonlines"
        raise RequestError(message) from None
    give_way()
    if len(data) > 1 << 16 or data.count(b"[") + data.count(b"{") > limits.NESTING:
        check_nesting(value)
    return value

"""Decodes a request's body, whatever its schema."""

import codecs
import re
from typing import Any

import orjson

from slotwise.common import limits
from slotwise.common.checks import check_nesting
from slotwise.common.errors import RequestError, show
from slotwise.dialects import large_json
from slotwise.dialects.csv_body import read_csv
from slotwise.protocol.dialect import RawRequest

_SEND_JSON = "send JSON with the header Content-Type: application/json"
_FORMS = ("application/x-www-form-urlencoded", "multipart/form-data")
_MEDIA = ("image/", "audio/", "video/", "tensor/", "application/x-npy")
_LINES = (
    "application/jsonl",
    "application/x-jsonl",
    "application/json-lines",
    "application/x-ndjson",
)
_UTF16 = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_GZIP = b"\x1f\x8b"


def _text(data: bytes | bytearray, content_type: str) -> str:
    named = re.search(r'charset="?([\w-]+)', content_type)
    charset = named[1] if named else "utf-8"
    if data.startswith(_UTF16):
        charset = "utf-16"
    if not re.fullmatch(r"utf-?(8|16(-?[lb]e)?)|(us-)?ascii|iso-8859-\d+|windows-125\d", charset):
        raise RequestError(f"the charset {show(charset)} is not supported; send UTF-8", 415)
    try:
        text = data.decode(charset).removeprefix("\ufeff")
    except (UnicodeError, LookupError):
        raise RequestError(f"the body is not valid {charset}; send UTF-8") from None
    return text


def split_lines(raw: RawRequest) -> list[bytes] | None:
    """Return the lines of a JSON Lines body that are not blank, or None for any other body."""
    content_type = raw.headers.get("content-type", "").lower()
    if not content_type.startswith(_LINES) or raw.body.startswith(_GZIP):
        return None
    data = bytes(raw.body)
    # Left as bytes, a line that is not UTF-8 fails alone.
    if data.startswith(_UTF16) or ("charset" in content_type and "utf-8" not in content_type):
        data = _text(data, content_type).encode()
    if max(data.count(b"\n"), data.count(b"\r")) > limits.LINES:
        raise RequestError(f"the body has more than {limits.LINES} lines")
    return [line for line in data.removeprefix(codecs.BOM_UTF8).splitlines() if line.strip()]


def decode_body(raw: RawRequest, most_bytes: int) -> Any:
    data, content_type = raw.body, raw.headers.get("content-type", "").lower()
    if len(data) > most_bytes:
        raise RequestError(
            f"the body is larger than option.max_request_bytes={most_bytes}", status=413
        )
    if content_type.startswith(_FORMS):
        raise RequestError(f"the body came as a form, which DJL drops; {_SEND_JSON}")
    if not data:
        raise RequestError(f"the body is empty; {_SEND_JSON}")
    if data.startswith(_GZIP):
        raise RequestError("the body is compressed with gzip; send it uncompressed", 415)
    if content_type.startswith(_MEDIA):
        raise RequestError(f"Content-Type {show(content_type)} is refused; {_SEND_JSON}", 415)
    if content_type.startswith("text/plain"):
        return {"inputs": _text(data, content_type)}
    if content_type.startswith("text/csv"):
        return {"inputs": read_csv(_text(data, content_type))}
    plain = data[0] < 0x80 and ("charset" not in content_type or "utf-8" in content_type)
    utf8 = data if plain else _text(data, content_type).encode()
    try:
        value = large_json.loads(utf8)
    except orjson.JSONDecodeError as error:
        if b"\0" in data[:4]:
            raise RequestError("the body looks like UTF-16; send UTF-8") from None
        _text(data, content_type)  # a wrong encoding is the better explanation
        message = f"the JSON is broken at line {error.lineno} column {error.colno}: {error.msg}"
        if error.lineno > 1 and error.colno == 1 and "after document" in error.msg:
            message += "; for one request a line, send Content-Type: application/jsonlines"
        raise RequestError(message) from None
    if len(data) > 1 << 16 or data.count(b"[") + data.count(b"{") > limits.NESTING:
        check_nesting(value)
    return value

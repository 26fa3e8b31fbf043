"""Decodes a request's body, whatever its schema."""

import codecs
import csv
import io
import re
from typing import Any

import orjson

from slotwise.common import limits
from slotwise.common.checks import check_nesting
from slotwise.common.errors import RequestError, show
from slotwise.dialects import large_json
from slotwise.dialects.value_count import check_csv, check_json
from slotwise.protocol.dialect import RawRequest

_SEND_JSON = "send JSON with the header Content-Type: application/json"
_FORMS = ("application/x-www-form-urlencoded", "multipart/form-data")
_MEDIA = ("image/", "audio/", "video/", "tensor/", "application/x-npy")
_CSV_COLUMNS = ("inputs", "question", "context")


def _text(data: bytes | bytearray, content_type: str) -> str:
    named = re.search(r'charset="?([\w-]+)', content_type)
    charset = named[1] if named else "utf-8"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        charset = "utf-16"
    if not re.fullmatch(r"utf-?(8|16(-?[lb]e)?)|(us-)?ascii|iso-8859-\d+|windows-125\d", charset):
        raise RequestError(f"the charset {show(charset)} is not supported; send UTF-8", 415)
    try:
        text = data.decode(charset).removeprefix("\ufeff")
    except (UnicodeError, LookupError):
        raise RequestError(f"the body is not valid {charset}; send UTF-8") from None
    return text


def _csv(text: str) -> dict[str, Any]:
    check_csv(text.encode())
    try:
        rows = list(csv.DictReader(io.StringIO(text, newline="")))
    except csv.Error as error:
        raise RequestError(f"the CSV is broken: {error}") from None
    column = next((name for name in _CSV_COLUMNS if rows and name in rows[0]), None)
    if column is None:
        raise RequestError("a text/csv body needs a header row with the column inputs")
    return {"inputs": [row[column] for row in rows]}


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
    if content_type.startswith(_MEDIA):
        raise RequestError(f"Content-Type {show(content_type)} is refused; {_SEND_JSON}", 415)
    if content_type.startswith("text/plain"):
        return {"inputs": _text(data, content_type)}
    if content_type.startswith("text/csv"):
        return _csv(_text(data, content_type))
    plain = data[0] < 0x80 and ("charset" not in content_type or "utf-8" in content_type)
    utf8 = data if plain else _text(data, content_type).encode()
    check_json(utf8)
    try:
        value = large_json.loads(utf8)
    except orjson.JSONDecodeError as error:
        if b"\0" in data[:4]:
            raise RequestError("the body looks like UTF-16; send UTF-8") from None
        _text(data, content_type)  # a wrong encoding is the better explanation
        raise RequestError(
            f"the JSON is broken at line {error.lineno} column {error.colno}: {error.msg}"
        ) from None
    if len(data) > 1 << 16 or data.count(b"[") + data.count(b"{") > limits.NESTING:
        check_nesting(value)
    return value

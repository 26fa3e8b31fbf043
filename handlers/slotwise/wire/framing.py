"""How records are written and separated."""

import json
import math
from collections.abc import Callable
from typing import Any

import orjson

from slotwise.common.turns import give_way, is_on_pool
from slotwise.protocol.dialect import RawRequest

JSON = "application/json"
_LOWEST_LOGPROB = -9999.0  # JSON has no minus infinity; this is vLLM's stand-in for it
# Legal in JSON, but Python's and JavaScript's line splitters would cut a record at them.
_LINE_BREAKS = [(c.encode(), b"\\u%04x" % ord(c)) for c in "\x85\u2028\u2029"]
_READS_ONLY_SSE = ("openai/", "hf_hub/", "huggingface_hub", "aiperf")
_PIECE_CHARACTERS = 1 << 18
_spaced = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode


def _on_one_line(data: bytes) -> bytes:
    for char, escape in _LINE_BREAKS:
        data = data.replace(char, escape)
    return data


def compact(value: Any) -> bytes:
    data = orjson.dumps(value)
    return data if data.isascii() else _on_one_line(data)


def spaced(value: Any) -> bytes:
    """Write JSON as LMI does, with a blank after each comma and colon. Some clients match on it."""
    text = _spaced(value)
    return text.encode() if text.isascii() else _on_one_line(text.encode())


def in_pieces(value: Any, encode: Callable[[Any], bytes]) -> bytes:
    """Write a whole reply as `compact` or `spaced` does, without keeping the GIL for long."""
    comma, colon = (b", ", b": ") if encode is spaced else (b",", b":")
    pieces: list[bytes] = []

    def write(value: Any, depth: int) -> None:
        if isinstance(value, str) and len(value) > _PIECE_CHARACTERS:
            pieces.append(b'"')
            for start in range(0, len(value), _PIECE_CHARACTERS):
                pieces.append(encode(value[start : start + _PIECE_CHARACTERS])[1:-1])
                give_way()
            pieces.append(b'"')
        elif isinstance(value, dict) and value and depth:
            for number, (key, item) in enumerate(value.items()):
                pieces.extend((comma if number else b"{", encode(key), colon))
                write(item, depth - 1)
            pieces.append(b"}")
        elif isinstance(value, list) and value and depth:
            for number, item in enumerate(value):
                pieces.append(comma if number else b"[")
                write(item, depth - 1)
            pieces.append(b"]")
        else:
            pieces.append(encode(value))
            give_way()

    if not is_on_pool():  # only a large reply is written there
        return encode(value)
    write(value, 3)  # as deep as the text of a choice
    return b"".join(pieces)  # a large join releases the GIL


def finite(logprob: float | None) -> float | None:
    return logprob if logprob is None or math.isfinite(logprob) else _LOWEST_LOGPROB


class Framing:
    """Wraps encoded records for the wire. User code is applied by subclasses."""

    def __init__(self, kind: str, ending: bytes = b"") -> None:
        """`kind` is json, jsonlines or sse. `ending` follows a whole reply."""
        self.kind, self.ending = kind, ending
        self.streams = kind != "json"
        self.content_type = {"jsonlines": "application/jsonlines", "sse": "text/event-stream"}.get(
            kind, JSON
        )
        self._template = b"data: %b\n\n" if kind == "sse" else b"%b\n"

    def record(self, data: bytes) -> bytes:
        return self._template % data

    def error(self, data: bytes) -> bytes:
        return self._template % data

    def named(self, name: str, record: bytes) -> bytes:
        """Give a framed record the name of its event, where the framing has a place for that."""
        if record and self.kind == "sse":
            return b"event: %b\n%b" % (name.encode(), record)
        return record

    def whole(self, data: bytes) -> bytes:
        return b"".join((data, self.ending)) if self.ending else data  # + would keep the GIL

    def done(self) -> bytes:
        """Close an OpenAI stream."""
        return b"data: [DONE]\n\n" if self.kind == "sse" else b""


def stream_kind(configured: str, raw: RawRequest, of_mode: str) -> str:
    if configured != "auto":
        return configured
    headers = raw.headers
    accept = headers.get("accept", "") + headers.get("x-amzn-sagemaker-accept", "")
    agent = headers.get("user-agent", "").lower()
    if raw.route or "text/event-stream" in accept.lower():
        return "sse"
    return "sse" if any(client in agent for client in _READS_ONLY_SSE) else of_mode

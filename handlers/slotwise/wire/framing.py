"""How records are written and separated."""

import json
import math
from typing import Any

import orjson

from slotwise.protocol.dialect import RawRequest

JSON = "application/json"
_LOWEST_LOGPROB = -9999.0  # JSON has no minus infinity; this is vLLM's stand-in for it
# Legal in JSON, but Python's and JavaScript's line splitters would cut a record at them.
_LINE_BREAKS = [(c.encode(), b"\\u%04x" % ord(c)) for c in "\x85\u2028\u2029"]
_READS_ONLY_SSE = ("openai/", "hf_hub/", "huggingface_hub", "aiperf")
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
        return data + self.ending if self.ending else data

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

"""A reply as it arrived: its framing, its records, and whether it is a failure."""

import functools
import json
from dataclasses import dataclass
from typing import Any

from slotwise.sagemaker.records import error_of

NO_ANSWER = 0  # the status of a request that got no reply
UNSTATED = -1  # the status of an error whose body is all that is known, and names none


def _decoded(data: bytes) -> Any:
    """What is not JSON is a formatter's own text, and every byte of it counts."""
    text = data.decode(errors="backslashreplace")
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _stated_status(record: Any) -> int | None:
    inner = record["error"] if isinstance(record.get("error"), dict) else record
    code = inner.get("code", inner.get("error_code"))
    return code if isinstance(code, int) and 400 <= code < 600 else None


def _is_error(record: Any) -> bool:
    """A formatter's own reply may have a `code` and a `message` without being an error."""
    return isinstance(record, dict) and bool(record.get("error") or _stated_status(record))


@dataclass
class Reply:
    http_status: int
    body: bytes
    seconds: float = 0.0
    first_seconds: float = 0.0  # to the first byte
    retry_after: str | None = None  # the header of a refusal

    @property
    def _is_sse(self) -> bool:
        return self.body.lstrip().startswith((b"data:", b"event:"))

    @functools.cached_property
    def records(self) -> list[Any]:
        if self._is_sse:
            lines = [line for line in self.body.splitlines() if line.startswith(b"data:")]
            lines = [line.removeprefix(b"data:").removeprefix(b" ") for line in lines]
            return [_decoded(line) for line in lines if line != b"[DONE]"]
        whole = _decoded(self.body)
        if not isinstance(whole, str):
            return [whole]
        records = [_decoded(line) for line in self.body.splitlines() if line.strip()]
        has_json = any(isinstance(record, dict | list) for record in records)
        return [record for record in records if record != "[DONE]"] if has_json else [whole]

    @property
    def framing(self) -> str:
        if self._is_sse:
            return "server-sent events"
        first = self.records[0] if self.records else None
        if len(self.records) != 1 or (isinstance(first, dict) and "token" in first):
            return "JSON lines"
        return "plain text" if isinstance(first, str) else "one JSON value"

    @functools.cached_property
    def _failure(self) -> Any:
        return next(filter(_is_error, self.records), None)

    @property
    def status(self) -> int:
        """A capture has no status, and a stream that fails has already sent its 200."""
        if self.http_status != 200 or not self._failure:
            return self.http_status
        return _stated_status(self._failure) or UNSTATED

    @property
    def has_error_body(self) -> bool:
        return bool(self._failure)

    @property
    def reason(self) -> str:
        """Return why a reply that is not a 200 failed."""
        return error_of(self._failure) or self.body.decode(errors="replace") or "it gave no reason"

"""Reads the text out of a reply, in any schema and framing, however its bytes were split."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from slotwise.common.errors import LoadError


def records(parts: Iterable[bytes]) -> Iterator[Any]:
    """Yield each JSON record. A part may end anywhere, even inside a character."""
    rest = b""
    for part in parts:
        *lines, rest = (rest + part).split(b"\n")
        yield from _decoded(lines)
    yield from _decoded([rest])


def _decoded(lines: list[bytes]) -> Iterator[Any]:
    for line in lines:
        line = line.removeprefix(b"data:").strip()
        if line and line != b"[DONE]" and not line.startswith((b":", b"event: ")):
            try:
                yield json.loads(line)
            except ValueError:
                yield line.decode(errors="replace") + "\n"  # a formatter's own text


def error_of(record: Any) -> str | None:
    if not isinstance(record, dict):
        return None
    error = record.get("error") or (record.get("message") if "code" in record else None)
    return str(error.get("message") if isinstance(error, dict) else error) if error else None


def text_of(record: Any) -> str:
    if isinstance(record, list):
        return "\n".join(map(text_of, record))
    if not isinstance(record, dict):
        return str(record)
    if error := error_of(record):
        raise LoadError(f"the server failed the request: {error}")
    if "token" in record:
        return str(record["token"]["text"])
    if "choices" in record:
        messages = [
            c.get("delta") or c.get("message") or {"content": c.get("text")}
            for c in record["choices"]
        ]
        return "\n".join(message.get("content") or "" for message in messages)
    return (
        str(record["generated_text"]) if "generated_text" in record else json.dumps(record) + "\n"
    )

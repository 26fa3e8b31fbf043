"""Reads a job's input, whose lines are OpenAI's batch lines or request bodies."""

import contextlib
import functools
import hashlib
import json
import os
import re
import sqlite3
from collections.abc import Generator
from typing import IO, NamedTuple

from slotwise.common.errors import LoadError
from slotwise.common.types import Json
from slotwise.sagemaker.client import Request, base_url
from slotwise.sending.lines import BrokenLineError, Line, read_lines

_START_OF_A_DOCUMENT = re.compile(rb"[\[{]$|\[\s*{")  # indented JSON, or an array of rows
_KEYS = ("custom_id", "method", "url", "body")
# A target with one route tells these schemas apart by the body's keys.
_ROUTES_KNOWN_BY_BODY = (
    *("/invocations", "/v1/chat/completions", "/v1/completions", "/v1/responses"),
    *("/v1/embeddings", "/v1/rerank"),
)
_OTHER_ROUTES = (
    *("/v1/messages", "/v1/messages/count_tokens", "/generate", "/rerank", "/v2/rerank"),
    *("/classify", "/tokenize", "/detokenize"),
)


class Row(NamedTuple):
    line: int
    custom_id: str | int | None
    request: Request | None  # None if the row cannot be sent
    fault: str = ""  # why not


def _routes_of(target: str) -> tuple[str, ...]:
    if base_url(target):
        return _ROUTES_KNOWN_BY_BODY + _OTHER_ROUTES
    own = tuple(route for route in _OTHER_ROUTES if "://" in target and target.endswith(route))
    return own or _ROUTES_KNOWN_BY_BODY


def _request(body: Json, data: bytes, route: str) -> Request:
    for fields in (body, body.get("parameters")):
        if isinstance(fields, dict) and str(fields.get("stream")).lower() in ("true", "1"):
            raise BrokenLineError("a row cannot stream; remove stream from its body")
    return Request(data, route=route)


def _batch_request(record: Json, routes: tuple[str, ...]) -> Request:
    if unknown := [key for key in record if key not in _KEYS]:
        raise BrokenLineError(f"it has the key {unknown[0][:80]}; use only {', '.join(_KEYS)}")
    if str(record.get("method") or "POST").upper() != "POST":
        raise BrokenLineError("its method is not POST")
    route, body = record.get("url"), record.get("body")
    if route is not None and route not in routes:
        raise BrokenLineError(f"for this target, its url must be one of {', '.join(routes)}")
    if not isinstance(body, dict):
        raise BrokenLineError("its body is not a JSON object")
    return _request(body, json.dumps(body).encode(), route or "/invocations")


class Input:
    """The file is read twice: first to count and identify it, and then to send it."""

    def __init__(self, name: str, file: IO[bytes], target: str) -> None:
        self._name, self._file, self._routes = name, file, _routes_of(target)
        self._version = self._current_version()
        self.rows = self.last_line = 0
        for line in read_lines(name, file):
            if not self.rows and _START_OF_A_DOCUMENT.match(line.data or b""):
                raise LoadError(f"{name} is one JSON value; write one object a line")
            self.rows += 1
            self.last_line = line.number
        if not self.rows:
            raise LoadError(f"{name} has no rows")
        file.seek(0)
        digest = hashlib.sha256()
        for block in iter(functools.partial(file.read, 1 << 20), b""):
            digest.update(block)
        self.digest = digest.hexdigest()[:16]

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def read(self) -> Generator[Row, None, None]:
        self._file.seek(0)
        # A database with no name is a temporary file, so a million ids take no more memory.
        with contextlib.closing(sqlite3.connect("")) as ids:
            ids.execute("CREATE TABLE ids (id TEXT PRIMARY KEY) WITHOUT ROWID")
            for line in read_lines(self._name, self._file):
                if self._current_version() != self._version:
                    break
                yield self._row(line, ids)
        if self._current_version() != self._version:
            raise LoadError(f"{self._name} changed while it was being sent")

    def _row(self, line: Line, ids: sqlite3.Connection) -> Row:
        """A row whose id is unusable gets none, so that it cannot be taken for another row."""
        custom_id = None
        try:
            record = line.parse()
            given = record.get("custom_id", f"line-{line.number}")
            if type(given) not in (str, int):
                raise BrokenLineError("its custom_id is not a string or an integer")
            added = ids.execute("INSERT OR IGNORE INTO ids VALUES (?)", (json.dumps(given),))
            if not added.rowcount:
                raise BrokenLineError(f"an earlier line has its custom_id, {str(given)[:80]}")
            custom_id = given
            if "custom_id" in record or {"url", "body"} <= record.keys():
                request = _batch_request(record, self._routes)
            else:
                request = _request(record, line.data or b"", "/invocations")
        except BrokenLineError as error:
            return Row(line.number, custom_id, None, str(error))
        return Row(line.number, custom_id, request)

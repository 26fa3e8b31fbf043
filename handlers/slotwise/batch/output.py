"""A job's output, which is also its only record of progress.

Each row is appended as one line, whose `id` has the input's digest and the row's line number. A
kill can therefore tear only the last line, and a row is done exactly if it is in the file.
"""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NoReturn

from slotwise.batch.rows import Input, Row
from slotwise.common.errors import LoadError
from slotwise.common.types import Json
from slotwise.sending.replies import Reply

_LONGEST_MESSAGE = 1000


def _finite(text: str) -> float:
    if text in ("NaN", "Infinity", "-Infinity") or abs(float(text)) == float("inf"):
        raise ValueError("JSON has no such number")
    return float(text)


def _body(text: str) -> Any:
    """A reply that is not JSON is kept as a string."""
    try:
        return json.loads(text, parse_constant=_finite, parse_float=_finite)
    except (ValueError, RecursionError):
        return text


def _outcome(row: Row, reply: Reply | None) -> Json:
    if reply is None:
        return {"response": None, "error": {"code": "invalid_row", "message": row.fault}}
    text, error = reply.body.decode(errors="replace"), None
    if reply.status != 200:
        error = {"code": "request_failed", "message": reply.reason[:_LONGEST_MESSAGE]}
    elif text.encode() != reply.body:
        error = {"code": "invalid_reply", "message": "the reply is not UTF-8 text"}
    return {"response": {"status_code": reply.http_status, "body": _body(text)}, "error": error}


class Output:
    def __init__(self, path: Path, file: IO[bytes], source: Input) -> None:
        self._path, self._file = path, file
        self._id_prefix = f"batch_req_{source.digest}_"
        self._last_line = source.last_line
        self._done = bytearray(source.last_line // 8 + 1)  # one bit for each line of the input
        self.rows = self.failed = 0
        self.first_failure = ""
        self._resume()

    def has(self, line: int) -> bool:
        return bool(self._done[line // 8] & (1 << line % 8))

    def add(self, row: Row, reply: Reply | None) -> None:
        record = {
            "id": f"{self._id_prefix}{row.line}",
            "line": row.line,
            "custom_id": row.custom_id,
            **_outcome(row, reply),
        }
        self._file.write(json.dumps(record).encode() + b"\n")
        self._file.flush()
        self._count(row.line, record["error"])

    def _count(self, line: int, error: Json | None) -> None:
        self._done[line // 8] |= 1 << line % 8
        self.rows += 1
        if error:
            self.failed += 1
            self.first_failure = self.first_failure or f"line {line}: {error['message']}"

    def _refuse(self, number: int, reason: str) -> NoReturn:
        raise LoadError(f"line {number} of {self._path} {reason}; name another --output")

    def _resume(self) -> None:
        """Nothing is changed until every line is known to be this job's."""
        self._file.seek(0)
        text = b"\n"
        for number, text in enumerate(self._file, 1):
            if not text.strip():
                continue
            try:
                self._take(number, json.loads(text))
            except (ValueError, LookupError, TypeError, RecursionError):
                if not self._is_torn(text):
                    self._refuse(number, "is not a row that this command wrote")
                self._file.truncate(self._file.tell() - len(text))
                return
        if not text.endswith(b"\n"):
            self._file.write(b"\n")

    def _take(self, number: int, record: Json) -> None:
        line = record["line"]
        if record["id"] != f"{self._id_prefix}{line}" or not 0 < line <= self._last_line:
            self._refuse(number, "answers another input, or this one before it was changed")
        if self.has(line):
            self._refuse(number, "repeats an earlier row")
        self._count(line, record["error"])

    def _is_torn(self, text: bytes) -> bool:
        start = f'{{"id": "{self._id_prefix}'.encode()
        return not text.endswith(b"\n") and (text.startswith(start) or start.startswith(text))


@contextlib.contextmanager
def appending(path: Path, source: Input) -> Iterator[Output]:
    if path.exists() and not path.is_file():
        raise LoadError(f"{path} is not a regular file, so the job could not resume from it")
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise LoadError(f"another job is writing {path}") from None
        yield Output(path, file, source)
        file.flush()
        os.fsync(file.fileno())

"""Reads and writes SageMaker's data capture. A line may also be a request's body by itself."""

import base64
import contextlib
import functools
import json
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from slotwise.common.errors import LoadError
from slotwise.common.s3 import split
from slotwise.common.types import Json
from slotwise.sagemaker import aws
from slotwise.sagemaker.client import Request
from slotwise.sending.lines import BrokenLineError, Line, read_lines
from slotwise.sending.replies import NO_ANSWER, UNSTATED, Reply

_JSON = "application/json"
_JSON_LINES = re.compile(r"application/(x-)?(jsonl|json-lines|ndjson)", re.IGNORECASE)
_ADAPTER_FIELDS = ("adapters", "adapter", "adapter_id", "model")


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass
class Exchange:
    where: Place
    body: bytes
    content_type: str = _JSON
    captured: Reply | None = None
    line_of_body: int = 0  # if it is one line of a body of JSON Lines

    @functools.cached_property
    def fields(self) -> Json:
        """Return the body's fields, with those in `parameters` among them."""
        with contextlib.suppress(ValueError, TypeError, AttributeError, RecursionError):
            body = json.loads(self.body)
            return {**body, **(body.get("parameters") or {})}
        return {}

    @property
    def request(self) -> Request:
        streams = str(self.fields.get("stream")).lower() == "true"
        return Request(self.body, self.content_type, streams)

    @property
    def adapter(self) -> str:
        """Return the adapter or model that the body names, if it names one."""
        named = next(filter(None, map(self.fields.get, _ADAPTER_FIELDS)), "")
        names = named if isinstance(named, list) else [named]
        return ", ".join(dict.fromkeys(map(str, names)))

    @functools.cached_property
    def lines(self) -> list["Exchange"]:
        """Return each line of a body of JSON Lines as a request, or nothing for another body."""
        if not _JSON_LINES.match(self.content_type):
            return []
        return [
            Exchange(self.where, line, self.content_type, line_of_body=number)
            for number, line in enumerate(self.body.splitlines(), 1)
            if line.strip()
        ]

    def changed(self, changes: Json) -> "Exchange":
        """Return the request with other values for some fields. None removes a field."""
        if not changes:
            return self
        body = json.loads(self.body)
        parameters = body.get("parameters") or {}
        for name, value in changes.items():
            body.pop(name, None)
            parameters.pop(name, None)
            if value is not None:
                (parameters if "inputs" in body else body)[name] = value
        if parameters:
            body["parameters"] = parameters
        return Exchange(self.where, json.dumps(body).encode(), self.content_type)


class Broken(NamedTuple):
    where: Place
    reason: str


def _data(side: Json) -> bytes:
    encoding = side.get("encoding", "JSON")
    if encoding == "BASE64":
        return base64.b64decode(side["data"], validate=True)
    if encoding not in ("JSON", "CSV"):
        raise BrokenLineError("its encoding is not JSON, CSV or BASE64")
    return str.encode(side["data"])


def _read_capture(where: Place, record: Json) -> Exchange:
    asked, answered = (record["captureData"].get(f"endpoint{s}") for s in ("Input", "Output"))
    if not asked:
        raise BrokenLineError("its request was not captured")
    content_type = str.strip(asked.get("observedContentType") or _JSON)
    if not (content_type.isascii() and content_type.isprintable()):
        raise BrokenLineError("its content type is not printable ASCII")
    status = record.get("status", 200)
    if not re.fullmatch(rf"{NO_ANSWER}|[1-5][0-9][0-9]", str(status)):
        raise BrokenLineError("its status is not an HTTP status")
    has_reply = answered and int(status) != NO_ANSWER
    captured = Reply(int(status), _data(answered)) if has_reply else None
    return Exchange(where, _data(asked), content_type, captured)


def _read_line(where: Place, line: Line) -> Exchange | Broken:
    try:
        record = line.parse()
        if "captureData" in record:
            return _read_capture(where, record)
        return Exchange(where, line.data or b"")
    except BrokenLineError as error:
        return Broken(where, str(error))
    except (ValueError, LookupError, TypeError, AttributeError):
        return Broken(where, "its captureData is not in SageMaker's form")


class Recording:
    """A file, a folder of .jsonl files, or the same in S3. It is read one line at a time."""

    def __init__(self, location: str, region: str | None) -> None:
        self._location, self._region = location, region
        self._sizes = self._list_s3() if location.startswith("s3://") else self._list_local()
        if not self._sizes:
            raise LoadError(f"{location} does not exist, or has no .jsonl files")
        self.size = sum(self._sizes.values())

    def has(self, file: Path) -> bool:
        return file.exists() and any(Path(name).resolve() == file.resolve() for name in self._sizes)

    def _list_local(self) -> dict[str, int]:
        path = Path(self._location)
        files = sorted(path.rglob("*.jsonl")) if path.is_dir() else [path]
        return {
            str(file): file.stat().st_size for file in files if file.exists() and not file.is_dir()
        }

    def _list_s3(self) -> dict[str, int]:
        bucket, prefix = split(self._location)
        with aws.session(self._region) as session:
            listing = session.client("s3").get_paginator("list_objects_v2")
            pages = listing.paginate(Bucket=bucket, Prefix=prefix)
            sizes = {
                item["Key"]: item["Size"] for page in pages for item in page.get("Contents", ())
            }
        folder = prefix.rstrip("/") + "/" if prefix else ""
        keys = [key for key in sizes if key.startswith(folder) and key.endswith(".jsonl")]
        return {key: sizes[key] for key in keys or {prefix} & sizes.keys()}

    def __iter__(self) -> Iterator[tuple[int, Exchange | Broken]]:
        """Yield what each line holds, after its size in bytes."""
        with contextlib.ExitStack() as stack:
            s3: Any = None
            if self._location.startswith("s3://"):
                s3 = stack.enter_context(aws.session(self._region)).client("s3")
            for name in self._sizes:
                with self._open(s3, name) as file:
                    for line in read_lines(name, file):
                        yield line.size, _read_line(Place(name, line.number), line)

    @contextlib.contextmanager
    def _open(self, s3: Any, name: str) -> Iterator[IO[bytes]]:
        # A copy on disk, since S3 would drop a connection that is read as slowly as replies come.
        with tempfile.TemporaryFile() if s3 else open(name, "rb") as file:
            if s3:
                s3.download_fileobj(split(self._location)[0], name, file)
                file.seek(0)
            yield file


def _side(mode: str, data: bytes, content_type: str) -> Json:
    side = {"observedContentType": content_type, "mode": mode}
    try:
        return {**side, "data": data.decode(), "encoding": "JSON"}
    except UnicodeError:
        return {**side, "data": base64.b64encode(data).decode(), "encoding": "BASE64"}


def as_line(exchange: Exchange, reply: Reply) -> str:
    """Write an answer as data capture, with the status and the source that SageMaker leaves out."""
    sides = {
        "endpointInput": _side("INPUT", exchange.body, exchange.content_type),
        "endpointOutput": _side("OUTPUT", reply.body, _JSON),
    }
    # One failed line does not fail a body of JSON Lines, and an error may name no status.
    status = reply.http_status if exchange.lines or reply.status == UNSTATED else reply.status
    return json.dumps({"source": str(exchange.where), "status": status, "captureData": sides})

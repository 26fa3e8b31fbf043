"""Reads and writes SageMaker's data capture. A line may also be a request's body by itself."""

import base64
import codecs
import contextlib
import functools
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from slotwise.common.errors import LoadError
from slotwise.common.s3 import split
from slotwise.common.types import Json
from slotwise.replay.replies import Reply
from slotwise.sagemaker import aws

_LONGEST_LINE = 1 << 27
_JSON = "application/json"


class Exchange(NamedTuple):
    where: str  # the file and the line
    body: bytes
    content_type: str = _JSON
    captured: Reply | None = None

    @property
    def fields(self) -> Json:
        """Return the body's fields, with those in `parameters` among them."""
        with contextlib.suppress(ValueError, TypeError, AttributeError, RecursionError):
            body = json.loads(self.body)
            return {**body, **(body.get("parameters") or {})}
        return {}


class Broken(NamedTuple):
    where: str
    reason: str


def _data(side: Json) -> bytes:
    if side.get("encoding") == "BASE64":
        return base64.b64decode(side["data"], validate=True)
    return str.encode(side["data"])


def _read_line(where: str, line: bytes) -> Exchange | Broken:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        return Broken(where, f"it is not JSON: {error}")
    if not isinstance(record, dict):
        return Broken(where, "it is not a JSON object")
    if "captureData" not in record:
        return Exchange(where, line.removeprefix(codecs.BOM_UTF8).strip())
    try:
        asked, answered = (record["captureData"].get(f"endpoint{s}") for s in ("Input", "Output"))
        if not asked:
            return Broken(where, "its request was not captured")
        captured = Reply(int(record.get("status", 200)), _data(answered)) if answered else None
        return Exchange(
            where, _data(asked), str(asked.get("observedContentType") or _JSON), captured
        )
    except (ValueError, LookupError, TypeError, AttributeError):
        return Broken(where, "its captureData is not in SageMaker's form")


def _read_file(name: str, file: IO[bytes]) -> Iterator[tuple[int, Exchange | Broken]]:
    number, is_skipping = 0, False
    for line in iter(functools.partial(file.readline, _LONGEST_LINE), b""):
        if not number and line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, b"\x1f\x8b")):
            raise LoadError(f"{name} is UTF-16 or compressed; save it as plain UTF-8")
        number += not is_skipping
        is_cut = len(line) == _LONGEST_LINE and not line.endswith(b"\n")
        if is_cut and not is_skipping:
            yield len(line), Broken(f"{name}:{number}", "it is longer than 128 MiB")
        elif not is_skipping and line.removeprefix(codecs.BOM_UTF8).strip():
            yield len(line), _read_line(f"{name}:{number}", line)
        is_skipping = is_cut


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
        return {str(file): file.stat().st_size for file in files if file.exists()}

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
                    yield from _read_file(name, file)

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
    return json.dumps({"source": exchange.where, "status": reply.status, "captureData": sides})

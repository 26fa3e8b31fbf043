"""The few calls that Slotwise makes to S3 while it serves. boto3 is imported on the first."""

import contextlib
import functools
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from slotwise.common.types import Json

_CHUNK_BYTES = 1 << 20
# A download may take this long, and a second more for each so many bytes that have arrived.
GRACE_SECONDS, _BYTES_A_SECOND = 20.0, 1 << 18


class S3Error(Exception):
    """S3 could not be reached, or refused."""


class S3Object(NamedTuple):
    key: str
    size: int
    etag: str
    modified: float


def split(url: str) -> tuple[str, str]:
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return bucket, key


@functools.cache
def _client() -> Any:
    import boto3
    from botocore.config import Config

    config = Config(connect_timeout=5, read_timeout=30, retries={"total_max_attempts": 3})
    return boto3.Session().client("s3", config=config)


@contextlib.contextmanager
def _calling() -> Iterator[Any]:
    try:
        from botocore.exceptions import BotoCoreError, ClientError
    except ImportError:
        raise S3Error("s3:// needs boto3; install Slotwise with its [sagemaker] extra") from None
    try:
        yield _client()
    except (BotoCoreError, ClientError) as error:
        raise S3Error(f"S3: {error}") from None


def list_objects(bucket: str, prefix: str, *, nested: bool, most: int) -> list[S3Object]:
    """List the first `most` keys under a prefix. Without `nested`, deeper ones are left out."""
    arguments: Json = {"Bucket": bucket, "Prefix": prefix, "PaginationConfig": {"MaxItems": most}}
    if not nested:
        arguments["Delimiter"] = "/"
    with _calling() as client:
        pages = client.get_paginator("list_objects_v2").paginate(**arguments)
        items = [item for page in pages for item in page.get("Contents", ())]
    return [
        S3Object(item["Key"], item["Size"], item["ETag"], item["LastModified"].timestamp())
        for item in items
    ]


def download(bucket: str, item: S3Object, target: Path) -> None:
    """Fetch the version that was listed, so that its size is known and files do not mix."""
    with _calling() as client, target.open("wb") as file:
        body = client.get_object(Bucket=bucket, Key=item.key, IfMatch=item.etag)["Body"]
        began = time.monotonic()
        with contextlib.closing(body):
            while chunk := _read_some(body):
                file.write(chunk)
                if time.monotonic() - began > GRACE_SECONDS + file.tell() / _BYTES_A_SECOND:
                    raise S3Error(f"S3: {item.key} is arriving too slowly")
        if file.tell() != item.size:
            raise S3Error(f"S3: {item.key} arrived incomplete")


def read_small(url: str, limit: int) -> bytes | None:
    """Return an object's content, or None if there is none. One over `limit` gives blanks."""
    bucket, key = split(url)
    listed = list_objects(bucket, key, nested=False, most=1)
    if not listed or listed[0].key != key:
        return None
    if listed[0].size >= limit:
        return b" " * limit
    with tempfile.TemporaryDirectory() as folder:
        download(bucket, listed[0], Path(folder, "object"))
        return Path(folder, "object").read_bytes()


def _read_some(body: Any) -> bytes:
    """Return whatever has arrived. botocore's own `read` waits for a whole chunk."""
    from urllib3.exceptions import HTTPError

    try:
        return bytes(body._raw_stream.read1(_CHUNK_BYTES))
    except HTTPError as error:
        raise S3Error(f"S3: {error}") from None

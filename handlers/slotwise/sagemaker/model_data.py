"""Shows packed or uploaded model data as a folder, for the pre-flight to look at.

Small files are copied. A large one is stood in for by an empty sparse file of its size.
"""

import contextlib
import tarfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import IO, Any

from slotwise.common.errors import LoadError
from slotwise.common.s3 import split

_READ_SUFFIXES = (".properties", ".py", ".json", ".jinja", ".j2", ".txt", ".yaml", ".yml")
_LARGEST_READ = 1 << 20
_LARGEST_REMOTE_ARCHIVE = 1 << 30  # it has to be downloaded whole
_MOST_KEYS = 20_000


class NotReadError(Exception):
    """The model data may be sound, but it cannot be looked at from here."""


def _place(folder: Path, name: str, size: int, read: Callable[[], bytes]) -> None:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts:
        return
    if path.parts[:1] == ("adapters",):  # vetting them would need their weights whole
        (folder / "adapters").mkdir(exist_ok=True)
        return
    file = folder / path
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("wb") as target:
        is_small = path.suffix in _READ_SUFFIXES and size <= _LARGEST_READ
        # An adapter that is the model itself gets vetted, so it is needed whole.
        if (is_small and path.parts[0] != "slotwise") or path.stem == "adapter_model":
            target.write(read())
        else:
            target.truncate(size)


def unpack(stream: IO[bytes], name: str, folder: Path) -> None:
    try:
        with tarfile.open(fileobj=stream, mode="r|*") as packed:

            def read() -> bytes:
                content = packed.extractfile(member)
                return content.read() if content else b""

            for member in packed:
                if member.isfile():
                    _place(folder, member.name, member.size, read)
    except (tarfile.TarError, EOFError):
        raise LoadError(f"{name} is not an archive from slotwise package") from None


def _download(s3: Any, url: str, folder: Path) -> None:
    bucket, key = split(url)
    limit = {"MaxItems": _MOST_KEYS}
    pages = s3.get_paginator("list_objects_v2").paginate(
        Bucket=bucket, Prefix=key, PaginationConfig=limit
    )
    sizes = {item["Key"]: item["Size"] for page in pages for item in page.get("Contents", ())}

    def read() -> bytes:
        return bytes(s3.get_object(Bucket=bucket, Key=name)["Body"].read())

    if url.endswith("/") and sizes:
        for name, size in sizes.items():
            if not name.endswith("/"):
                _place(folder, name.removeprefix(key), size, read)
    elif key not in sizes:
        is_prefix = any(name.startswith(f"{key}/") for name in sizes)
        raise LoadError(
            f"{url} " + ("is a prefix; end it with /" if is_prefix else "does not exist")
        )
    elif sizes[key] > _LARGEST_REMOTE_ARCHIVE:
        raise NotReadError("the archive is larger than 1 GiB")
    else:
        with contextlib.closing(s3.get_object(Bucket=bucket, Key=key)["Body"]) as body:
            unpack(body, url, folder)


def download(s3: Any, url: str, folder: Path) -> None:
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        _download(s3, url, folder)
    except (BotoCoreError, ClientError) as error:  # the endpoint's role may see more than we do
        raise NotReadError(str(error)) from None

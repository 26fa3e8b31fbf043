"""Where an adapter's files come from: a folder, an archive, S3 or the hub. Use it on a thread.

A source writes into its target by the files' bare names alone, so no name can lead out of it.
"""

import contextlib
import functools
import gzip
import hashlib
import io
import itertools
import math
import os
import shutil
import tarfile
import zlib
from abc import ABC, abstractmethod
from collections import abc
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from slotwise.adapters import layout
from slotwise.adapters.files import (
    CONFIG,
    TEMPLATE_FILES,
    TOKEN_FILES,
    WEIGHTS,
    BadAdapterError,
    UnavailableError,
    weights_file,
)
from slotwise.common import s3
from slotwise.common.errors import describe
from slotwise.common.s3 import S3Object

ARCHIVE = ".tar.gz"
_MOST_FILES = 1000
_MOST_MEMBERS = 10_000  # of an archive
_MOST_HELPER_BYTES = 16 << 20  # of each file beside a model.py
_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True, slots=True)
class Rules:
    roots: abc.Sequence[Path] | None = None  # the folders that a link may lead into
    most_bytes: float = math.inf
    with_helpers: bool = True  # the files that its model.py may read


class Source(ABC):
    @abstractmethod
    def version(self) -> str | None:
        """Return text that changes whenever the files do, or None if there are none."""

    def write_times(self) -> tuple[float, float] | None:
        """Return when its config and its weights were written, if they can change one by one."""
        return None

    @abstractmethod
    def copy_to(self, target: Path, rules: Rules) -> None: ...


def _wanted(sizes: Mapping[str, int], rules: Rules) -> list[str]:
    """Choose what serving needs. A training folder also holds optimiser states and checkpoints."""
    if CONFIG not in sizes:
        raise BadAdapterError(f"it has no {CONFIG}")
    weights = next((name for name in WEIGHTS if name in sizes), None)
    if weights is None:
        raise BadAdapterError(f"it has no {' or '.join(WEIGHTS)}")
    optional = (*TEMPLATE_FILES, *TOKEN_FILES, "model.py")
    names = [CONFIG, weights, *(name for name in optional if name in sizes)]
    if "modules.json" in sizes:  # an engine that pools refuses an adapter that has one
        names.append("modules.json")
    if "model.py" in sizes and rules.with_helpers:
        others = sorted(sizes.keys() - {*names, "", ".", ".."})
        names += [name for name in others if sizes[name] < _MOST_HELPER_BYTES]
    _check_size(sum(sizes[name] for name in names), rules)
    return names


def _check_size(size: int, rules: Rules) -> None:
    if size > rules.most_bytes:
        raise BadAdapterError(f"it is larger than option.adapter_max_bytes={rules.most_bytes}")


def _check_link(file: Path, rules: Rules) -> None:
    if rules.roots is not None and not any(map(file.resolve().is_relative_to, rules.roots)):
        raise BadAdapterError(f"its {file.name} is a link that leaves the allowed folders")


def _stamp(file: Path) -> tuple[int, int, int]:
    stat = file.stat()
    return stat.st_ino, stat.st_size, stat.st_ctime_ns


class _BoundedReads(io.FileIO):
    """tarfile reads a member's long name whole, whatever size its header claims."""

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= _CHUNK_BYTES:
            raise tarfile.ReadError("a header is too large")
        return super().read(size)


def _unpack(archive: Path, target: Path, rules: Rules) -> None:
    """Take the regular files of the adapter's folder."""
    plain = target.with_suffix(".tar")
    try:
        with gzip.open(archive) as packed, plain.open("wb") as file:
            while chunk := packed.read(_CHUNK_BYTES):
                _check_size(file.tell() + len(chunk), rules)
                file.write(chunk)
        with _BoundedReads(plain) as bounded, tarfile.open(fileobj=bounded, mode="r:") as tar:
            listed = list(itertools.islice(tar, _MOST_MEMBERS + 1))
            if len(listed) > _MOST_MEMBERS:
                raise BadAdapterError(f"it has over {_MOST_MEMBERS} files; pack only the adapter")
            folder = layout.folder_in_archive(m.name for m in listed)
            files = {PurePosixPath(m.name): m for m in listed if m.isfile()}
            members = {path.name: m for path, m in files.items() if path.parent == folder}
            for name in _wanted({name: m.size for name, m in members.items()}, rules):
                content = tar.extractfile(members[name])
                assert content
                with (target / name).open("wb") as file:
                    shutil.copyfileobj(content, file)
    except (tarfile.TarError, gzip.BadGzipFile, EOFError, zlib.error, ValueError) as error:
        raise BadAdapterError(f"it is not a sound {ARCHIVE}: {error}") from None
    finally:
        plain.unlink(missing_ok=True)


class Folder(Source):
    def __init__(self, path: Path) -> None:
        self._path = path

    def _sizes(self) -> dict[str, int]:
        return {file.name: file.stat().st_size for file in self._path.iterdir() if file.is_file()}

    def _nested_files(self) -> Iterator[str]:
        for folder, _, names in itertools.islice(os.walk(self._path), _MOST_FILES):
            yield from (Path(folder, name).relative_to(self._path).as_posix() for name in names)

    def chosen_files(self, rules: Rules) -> list[str]:
        """Name the files to copy, or raise BadAdapterError if this is not one adapter."""
        sizes = self._sizes()
        layout.refuse_nested(sizes, self._nested_files())
        return _wanted(sizes, rules)

    def version(self) -> str | None:
        try:
            return repr([_stamp(self._path / name) for name in self.chosen_files(Rules())])
        except (BadAdapterError, OSError) as error:
            return str(error) if os.path.isdir(self._path) else None

    def write_times(self) -> tuple[float, float] | None:
        try:
            return (self._path / CONFIG).stat().st_ctime, weights_file(self._path).stat().st_ctime
        except (BadAdapterError, OSError):
            return None

    def copy_to(self, target: Path, rules: Rules) -> None:
        """Copy, not link: a link would follow a file that is overwritten in place."""
        if not self._path.is_dir():
            raise BadAdapterError("its src is not a folder on this machine")
        before = self.version()
        for name in self.chosen_files(rules):
            _check_link(self._path / name, rules)
            shutil.copyfile(self._path / name, target / name)
        if self.version() != before:
            raise UnavailableError("its files changed while they were being copied")


class Archive(Source):
    def __init__(self, path: Path) -> None:
        self._path = path

    def version(self) -> str | None:
        return repr(_stamp(self._path)) if os.path.isfile(self._path) else None

    def copy_to(self, target: Path, rules: Rules) -> None:
        _check_link(self._path, rules)
        _unpack(self._path, target, rules)


class S3Folder(Source):
    def __init__(self, url: str) -> None:
        self._bucket, self._prefix = s3.split(url.rstrip("/") + "/")

    def _list(self, nested: bool) -> dict[str, S3Object]:
        listed = s3.list_objects(self._bucket, self._prefix, nested=nested, most=_MOST_FILES)
        return {item.key.removeprefix(self._prefix): item for item in listed}

    @functools.cached_property
    def _tree(self) -> dict[str, S3Object]:
        """List the folder's own objects, and the first of those in its subfolders."""
        tree = self._list(nested=True)
        return tree if len(tree) < _MOST_FILES else {**tree, **self._list(nested=False)}

    @functools.cached_property
    def _objects(self) -> dict[str, S3Object]:
        return {name: item for name, item in self._tree.items() if name and "/" not in name}

    def version(self) -> str | None:
        listing: list[Any] = sorted(self._objects.values())
        listing = listing or sorted(layout.adapter_folders(self._tree))
        return hashlib.sha256(repr(listing).encode()).hexdigest() if listing else None

    def write_times(self) -> tuple[float, float] | None:
        weights = next((self._objects[name] for name in WEIGHTS if name in self._objects), None)
        config = self._objects.get(CONFIG)
        return (config.modified, weights.modified) if config and weights else None

    def copy_to(self, target: Path, rules: Rules) -> None:
        layout.refuse_nested(self._objects, self._tree)
        for name in _wanted({name: item.size for name, item in self._objects.items()}, rules):
            s3.download(self._bucket, self._objects[name], target / name)


class S3Archive(Source):
    def __init__(self, url: str) -> None:
        self._bucket, self._key = s3.split(url)

    @functools.cached_property
    def _object(self) -> S3Object | None:
        listed = s3.list_objects(self._bucket, self._key, nested=False, most=1)
        return listed[0] if listed and listed[0].key == self._key else None

    def version(self) -> str | None:
        return self._object.etag if self._object else None

    def copy_to(self, target: Path, rules: Rules) -> None:
        if self._object is None:
            raise BadAdapterError("its src does not exist")
        _check_size(self._object.size, rules)
        archive = target.with_suffix(".gz")
        try:
            s3.download(self._bucket, self._object, archive)
            _unpack(archive, target, rules)
        finally:
            archive.unlink(missing_ok=True)


class HubRepository(Source):
    def __init__(self, url: str) -> None:
        self._id, _, revision = url.removeprefix("hf://").partition("@")
        self._revision = revision or None

    @contextlib.contextmanager
    def _calling(self) -> Iterator[Any]:
        import huggingface_hub

        try:
            yield huggingface_hub
        except Exception as error:  # its errors come from whichever HTTP library it uses
            status = getattr(getattr(error, "response", None), "status_code", None)
            is_final = status in (400, 401, 403, 404) or isinstance(error, ValueError)
            kind = BadAdapterError if is_final else UnavailableError
            raise kind(f"the hub did not give it: {describe(error)}") from None

    @functools.cached_property
    def _info(self) -> Any:
        with self._calling() as hub:
            return hub.model_info(self._id, revision=self._revision, files_metadata=True)

    def version(self) -> str | None:
        return str(self._info.sha)

    def copy_to(self, target: Path, rules: Rules) -> None:
        files = self._info.siblings
        sizes = {f.rfilename: f.size for f in files if "/" not in f.rfilename}
        layout.refuse_nested(sizes, (f.rfilename for f in files))
        names = _wanted(sizes, rules)
        with self._calling() as hub:
            for name in names:
                hub.hf_hub_download(self._id, name, revision=self._info.sha, local_dir=target)


def is_remote(src: str) -> bool:
    return "://" in src


def open_source(src: str) -> Source:
    """What the source says of its files is read once, so open it again to see a change."""
    if src.startswith("s3://"):
        return S3Archive(src) if src.endswith(ARCHIVE) else S3Folder(src)
    if src.startswith("hf://"):
        return HubRepository(src)
    return (
        Archive(Path(src)) if src.endswith(ARCHIVE) and os.path.isfile(src) else Folder(Path(src))
    )

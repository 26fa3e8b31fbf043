"""Private copies of adapters' files, and the list that outlives a restart of the worker."""

import contextlib
import errno
import hashlib
import json
import os
import shutil
import tempfile
import uuid
from pathlib import Path
from typing import Any

from slotwise.adapters.files import BadAdapterError, UnavailableError
from slotwise.adapters.sources import Rules, Source
from slotwise.common import processes
from slotwise.common.errors import LoadError

_JOURNAL = "registered.json"
# Any other error is about this machine, such as a full disk or a lost mount.
_ABOUT_THE_FILES = (
    errno.ENOENT,
    errno.EACCES,
    errno.EISDIR,
    errno.ENOTDIR,
    errno.ELOOP,
    errno.ENAMETOOLONG,
)


def _root() -> Path:
    return Path(tempfile.gettempdir()) / f"slotwise-{processes.user()}"


def _is_ours(root: Path) -> bool:
    return root.is_dir() and not root.is_symlink() and root.stat().st_uid == processes.user()


def sweep() -> None:
    """Delete the folders whose owners have ended."""
    root = _root()
    for folder in root.iterdir() if _is_ours(root) else ():
        with contextlib.suppress(ValueError):
            owner, started, _ = folder.name.split("-")
            if processes.started(int(owner)) != int(started):
                shutil.rmtree(folder, ignore_errors=True)


class Copies:
    """A folder that belongs to the process `owner`, and is swept away once that has ended.

    Under DJL the owner is the JVM, so a restarted worker finds what its predecessor left.
    """

    def __init__(self, owner: int, identity: str = "") -> None:
        self.owner, self._root = owner, _root()
        digest = hashlib.sha256(identity.encode()).hexdigest()[:12]
        self._folder = self._root / f"{owner}-{processes.started(owner)}-{digest}"

    def open(self) -> list[dict[str, Any]] | None:
        """Return the registrations that an earlier worker recorded, if there was one."""
        self._root.mkdir(mode=0o700, exist_ok=True)
        if not _is_ours(self._root):
            raise LoadError(f"{self._root} belongs to another user; set TMPDIR to another folder")
        sweep()
        self._folder.mkdir(exist_ok=True)
        try:
            records: list[dict[str, Any]] = json.loads((self._folder / _JOURNAL).read_bytes())
        except FileNotFoundError:
            return None
        kept = {_JOURNAL, *(record["copy"] for record in records)}
        for entry in self._folder.iterdir():
            if entry.name not in kept:
                shutil.rmtree(entry, ignore_errors=True)
        return records

    def path(self, copy: str) -> Path:
        return self._folder / copy

    def make(self, source: Source, rules: Rules) -> Path:
        target = self._folder / uuid.uuid4().hex
        try:
            target.mkdir(parents=True)
            source.copy_to(target, rules)
        except BaseException as error:
            self.delete(target)
            if isinstance(error, OSError):
                kind = BadAdapterError if error.errno in _ABOUT_THE_FILES else UnavailableError
                raise kind(f"its files could not be copied: {error.strerror}") from None
            raise
        return target

    def delete(self, path: Path) -> None:
        shutil.rmtree(path, ignore_errors=True)

    def record(self, records: list[dict[str, Any]]) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        draft = self._folder / f"{_JOURNAL}.new"
        draft.write_text(json.dumps(records))
        os.replace(draft, self._folder / _JOURNAL)

    def close(self) -> None:
        self.delete(self._folder)

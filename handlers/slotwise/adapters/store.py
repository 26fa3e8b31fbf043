"""Private copies of adapters' files, and the list that outlives a restart of the worker."""

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from slotwise.adapters.files import CONFIG, TEMPLATE_FILES, BadAdapterError, weights_file
from slotwise.common import processes
from slotwise.common.errors import LoadError

_JOURNAL = "registered.json"


def _wanted_files(src: Path) -> list[Path]:
    """List what serving needs. A training folder also holds optimiser states and checkpoints."""
    if not src.is_dir():
        raise BadAdapterError("its src is not a folder on this machine")
    if not (src / CONFIG).is_file():
        raise BadAdapterError(f"it has no {CONFIG}")
    wanted = [src / CONFIG, weights_file(src)]
    wanted += [src / name for name in TEMPLATE_FILES if (src / name).is_file()]
    if (src / "model.py").is_file():  # with what it may read from beside itself
        wanted += [
            file
            for file in sorted(src.iterdir())
            if file.is_file() and file not in wanted and file.stat().st_size < 16 << 20
        ]
    return wanted


def fingerprint(src: Path) -> str | None:
    """Tell whether the files have changed, without reading them. None if they are gone."""
    try:
        stats = [file.stat() for file in _wanted_files(src)]
    except (BadAdapterError, OSError):
        return None
    return repr([(stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in stats])


class Store:
    """A folder that belongs to the process `owner`, and is swept away once that has ended.

    Under DJL the owner is the JVM, so a restarted worker finds what its predecessor left.
    """

    def __init__(self, owner: int, identity: str = "") -> None:
        self._root = Path(tempfile.gettempdir()) / f"slotwise-{processes.user()}"
        digest = hashlib.sha256(identity.encode()).hexdigest()[:12]
        self._folder = self._root / f"{owner}-{processes.started(owner)}-{digest}"

    def open(self) -> list[dict[str, Any]] | None:
        """Return the registrations that an earlier worker recorded, if there was one."""
        self._root.mkdir(mode=0o700, exist_ok=True)
        if self._root.is_symlink() or self._root.stat().st_uid != processes.user():
            raise LoadError(f"{self._root} belongs to another user; set TMPDIR to another folder")
        for folder in self._root.iterdir():
            with contextlib.suppress(ValueError):
                owner, started, _ = folder.name.split("-")
                if processes.started(int(owner)) != int(started):
                    shutil.rmtree(folder, ignore_errors=True)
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

    def copy(self, src: Path, roots: Sequence[Path] | None) -> Path:
        """Copy, not link: a link would follow a file that is overwritten in place."""
        target = self._folder / uuid.uuid4().hex
        try:
            files = _wanted_files(src)
            for file in files:
                if roots is not None and not any(map(file.resolve().is_relative_to, roots)):
                    raise BadAdapterError(
                        f"its {file.name} is a link that leaves the allowed folders"
                    )
            target.mkdir(parents=True)
            for file in files:
                shutil.copyfile(file, target / file.name)
        except OSError as error:
            self.delete(target)
            raise BadAdapterError(f"its files could not be copied: {error.strerror}") from None
        return target

    def delete(self, path: Path) -> None:
        shutil.rmtree(path, ignore_errors=True)

    def record(self, records: list[dict[str, Any]]) -> None:
        draft = self._folder / f"{_JOURNAL}.new"
        draft.write_text(json.dumps(records))
        os.replace(draft, self._folder / _JOURNAL)

    def close(self) -> None:
        self.delete(self._folder)

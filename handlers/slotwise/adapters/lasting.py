"""Keeps the native host's live changes to adapters across restarts. Use it on a thread.

Each model directory has a folder under XDG_STATE_HOME. It holds changes.json, and a copy of the
files of each adapter that was registered or updated.

Invariants:

- A copy is on disk before changes.json names it, and changes.json is replaced in one step. So a
  process that dies at any moment leaves the state before a change or the state after it.
- Every reader and writer holds the lock, so servers that share a model directory lose nothing.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

import pydantic

from slotwise.adapters.files import CONFIG, BadAdapterError, read_config, read_tensors
from slotwise.adapters.registration import Registration
from slotwise.adapters.versions import version_of
from slotwise.common.errors import LoadError, describe
from slotwise.common.logs import label, log
from slotwise.settings.model import find_adapters

FORMAT = 1
_FILE, _LOCK, _COPIES = "changes.json", "lock", "copies"


class Saved(pydantic.BaseModel):
    src: str
    pin: bool
    preload: bool
    fingerprint: str
    version: str
    folder: str = pydantic.Field(pattern="^[0-9a-f]+$")  # under copies/


class Change(pydantic.BaseModel):
    adapter: Saved | None  # None is a removal
    own_version: str | None  # of the model directory's adapter of that name, at the time


class _State(pydantic.BaseModel):
    format: int = FORMAT
    model_dir: str
    changes: dict[str, Change] = {}


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class LastingChanges:
    def __init__(self, model_dir: Path) -> None:
        self._model_dir = model_dir.resolve()
        home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
        digest = hashlib.sha256(os.fsencode(self._model_dir)).hexdigest()[:16]
        self.folder = Path(home, "slotwise", digest).absolute()

    def path_of(self, saved: Saved) -> Path:
        return self.folder / _COPIES / saved.folder

    def read(self) -> dict[str, Change]:
        """Return the changes in force. A newer adapter in the model directory ends one."""
        if not os.path.exists(self.folder / _FILE):
            return {}
        try:
            with self._locked():
                state = self._read()
                outdated = [name for name, c in state.changes.items() if self._is_outdated(name, c)]
                for name in outdated:
                    del state.changes[name]
                    log.warning("adapters/%s has changed, and ends its live change", label(name))
                if outdated:
                    self._write(state)
        except OSError as error:
            raise self._unreadable(describe(error)) from None
        return state.changes

    def save(self, entry: Registration, pin: bool, preload: bool) -> None:
        with self._locked():
            state = self._read()
            is_whole = entry.saved and version_of(entry.saved) == entry.version
            folder = entry.saved if entry.saved and is_whole else self._copy(entry)
            saved = Saved(
                src=entry.src,
                pin=pin,
                preload=preload,
                fingerprint=entry.fingerprint,
                version=entry.version,
                folder=folder.name,
            )
            own = self._own_version(entry.name)
            state.changes[entry.name] = Change(adapter=saved, own_version=own)
            self._write(state)
            entry.saved = folder

    def remove(self, name: str) -> None:
        with self._locked():
            state = self._read()
            state.changes.pop(name, None)
            if own := self._own_version(name):
                state.changes[name] = Change(adapter=None, own_version=own)
            self._write(state)

    def forget(self) -> bool:
        """Delete every change, and say whether there was a record of any."""
        if not os.path.exists(self.folder / _FILE):
            return False
        with self._locked():
            (self.folder / _FILE).unlink()
            shutil.rmtree(self.folder / _COPIES, ignore_errors=True)
        return True

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(self.folder / _LOCK, os.O_RDONLY | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)

    def _own_version(self, name: str) -> str | None:
        for folder in find_adapters(self._model_dir):
            if folder.name == name:
                try:
                    read_config(folder)  # these two fail for a folder that is half copied
                    read_tensors(folder)
                    return version_of(folder)
                except (OSError, BadAdapterError):
                    return "unreadable"
        return None

    def _is_outdated(self, name: str, change: Change) -> bool:
        """A folder that cannot be read, or is gone, says nothing of which weights are newer."""
        return self._own_version(name) not in (change.own_version, None, "unreadable")

    def _unreadable(self, reason: str) -> LoadError:
        return LoadError(
            f"the live changes in {self.folder / _FILE} cannot be read: {reason}. "
            "To do without them, run slotwise adapters forget on the model directory"
        )

    def _read(self) -> _State:
        try:
            content = json.loads((self.folder / _FILE).read_bytes())
            if content["format"] != FORMAT:
                raise self._unreadable(f"this release reads only format {FORMAT}")
            return _State.model_validate(content)
        except FileNotFoundError:
            return _State(model_dir=str(self._model_dir))
        except (ValueError, LookupError, TypeError):
            raise self._unreadable("the file is damaged") from None

    def _copy(self, entry: Registration) -> Path:
        assert entry.adapter
        folder = self.folder / _COPIES / uuid.uuid4().hex
        folder.mkdir(parents=True)
        try:
            for file in filter(Path.is_file, entry.adapter.path.iterdir()):
                if file.name == CONFIG:
                    (folder / CONFIG).write_bytes(entry.config)
                else:
                    shutil.copyfile(file, folder / file.name)
                _sync(folder / file.name)
            _sync(folder)
            _sync(folder.parent)
        except OSError:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        return folder

    def _write(self, state: _State) -> None:
        draft = self.folder / f"{_FILE}.new"
        draft.write_text(json.dumps(state.model_dump(), indent=1))
        _sync(draft)
        os.replace(draft, self.folder / _FILE)
        _sync(self.folder)
        named = {change.adapter.folder for change in state.changes.values() if change.adapter}
        for folder in (self.folder / _COPIES).glob("*"):
            if folder.name not in named:
                shutil.rmtree(folder, ignore_errors=True)

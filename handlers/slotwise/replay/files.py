"""Writes a result file without ever losing the one that had its name."""

import contextlib
import itertools
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from slotwise.common.errors import LoadError


def _unused(file: Path, label: str) -> Path:
    """The number comes last, so that a replay of the folder does not take this for a capture."""
    names = (file.with_name(f"{file.name}.{label}{number}") for number in itertools.count(1))
    return next(name for name in names if not name.exists())


def _open(file: Path, mode: str, shown: Path) -> IO[str]:
    try:
        return file.open(mode, encoding="utf-8", errors="replace")
    except OSError as error:
        raise LoadError(f"{shown} cannot be written: {error.strerror}") from None


@contextlib.contextmanager
def writing(file: Path) -> Iterator[IO[str]]:
    """Write FILE.partN, and rename it at the end. An existing FILE then becomes FILE.oldN.

    If the run stops early, FILE is as it was, and FILE.partN keeps what was written.
    """
    if file.is_relative_to("/dev/fd") or file.parent == Path("/dev") or file.is_fifo():
        with _open(file, "a", file) as stream:
            yield stream
        return
    if file.is_dir():
        raise LoadError(f"{file} is a folder; name a file")
    final = file.resolve()
    partial = _unused(final, "part")
    stream = _open(partial, "x", file)
    try:
        with stream:
            if final.exists():
                shutil.copymode(final, partial)  # a private file's successor is private too
            yield stream
    except BaseException:
        if partial.stat().st_size:
            print(f"What was written so far is in {partial}", file=sys.stderr)
        else:
            partial.unlink()
        raise
    if final.exists():
        earlier = final.rename(_unused(final, "old"))
        print(f"The earlier {file} is now {earlier}", file=sys.stderr)
    partial.rename(final)

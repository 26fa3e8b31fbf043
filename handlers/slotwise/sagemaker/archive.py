"""Builds a model directory that brings Slotwise with it, for a stock LMI image with no network."""

import contextlib
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import slotwise
from slotwise.common.errors import LoadError
from slotwise.settings.model import WEIGHT_SUFFIXES
from slotwise.settings.sources import FILE_NAME

# The handler's other imports (pydantic, numpy, prometheus_client, transformers) come with vLLM.
_NOT_IN_THE_IMAGE = ("orjson>=3.9", "pybase64>=1.3")
DEFAULT_PYTHONS = ("3.12", "3.13")


def _download(target: Path, pythons: Sequence[str], machine: str) -> None:
    """Install for each Python. Compiled modules carry its version in their name, so they merge."""
    for python in pythons:
        with tempfile.TemporaryDirectory() as folder:
            command = [
                sys.executable,
                "-m",
                "pip",
                "install",
                "--quiet",
                "--no-deps",
                "--no-compile",
            ]
            command += ["--only-binary=:all:", "--python-version", python, "--target", folder]
            for tag in ("manylinux2014", "manylinux_2_28"):
                command += ["--platform", f"{tag}_{machine}"]
            done = subprocess.run([*command, *_NOT_IN_THE_IMAGE], capture_output=True, text=True)
            if done.returncode:
                reason = (done.stderr.strip().splitlines() or ["it gave no reason"])[-1]
                raise LoadError(
                    f"pip could not fetch orjson and pybase64 for Python {python}: {reason}"
                )
            shutil.copytree(folder, target, dirs_exist_ok=True)


def _files(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = sorted(name for name in folders if name[0] != "." and name != "__pycache__")
        yield from (Path(parent, name) for name in sorted(names) if name[0] != ".")


def _contents(model_dir: Path, staging: Path, output: Path, weights: bool) -> dict[Path, Path]:
    """Map each path in the package to the file that it comes from."""
    contents = {}
    for file in _files(model_dir):
        name = file.relative_to(model_dir)
        is_ours = name.parts[0] == "slotwise" or file.is_relative_to(output)
        if not (
            is_ours or (not weights and file.suffix in WEIGHT_SUFFIXES and len(name.parts) == 1)
        ):
            contents[name] = file
    package = Path(slotwise.__file__).parent
    contents.update({file.relative_to(package.parent): file for file in _files(package)})
    contents.update({file.relative_to(staging): file for file in _files(staging)})
    return contents


def _readable_by_all(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    member.mode = 0o644
    return member


def build(
    model_dir: Path,
    properties: bytes,
    output: Path,
    pythons: Sequence[str] = DEFAULT_PYTHONS,
    machine: str = "x86_64",
    advance: Callable[[int, int], None] = lambda done, total: None,
) -> None:
    """Write a .tar.gz with everything, or else a folder with everything but the base weights."""
    model_dir, output = model_dir.resolve(), output.resolve()
    as_archive = output.name.endswith((".tar.gz", ".tgz"))
    if not as_archive and output.exists() and (output.is_file() or any(output.iterdir())):
        raise LoadError(f"{output} is not an empty folder; remove it, or choose another --output")
    with tempfile.TemporaryDirectory() as temporary:
        staging = Path(temporary)
        _download(staging / "slotwise" / "_vendor", pythons, machine)
        (staging / FILE_NAME).write_bytes(properties)
        contents = _contents(model_dir, staging, output, weights=as_archive)
        done, total = 0, sum(file.stat().st_size for file in contents.values())
        output.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            if as_archive:  # weights hardly compress, so speed wins
                archive = stack.enter_context(
                    tarfile.open(output, "w:gz", compresslevel=1, dereference=True)
                )
            for name, file in contents.items():
                if as_archive:
                    archive.add(file, name.as_posix(), filter=_readable_by_all)
                else:
                    (output / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(file, output / name)
                advance(done := done + file.stat().st_size, total)

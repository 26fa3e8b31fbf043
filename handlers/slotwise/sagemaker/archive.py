"""Builds a model directory that brings Slotwise with it, for a stock image with no network."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import slotwise
from slotwise.common.errors import LoadError
from slotwise.settings.model import WEIGHT_SUFFIXES
from slotwise.settings.sources import FILE_NAME

# The handler's other imports, such as pydantic, jsonschema and transformers, come with vLLM.
_NOT_IN_THE_IMAGE = ("javaproperties>=0.8", "orjson>=3.9", "pybase64>=1.3")
DIST_INFO = "slotwise-*.dist-info"
# vLLM finds a plugin by these, in any folder of the import path. pyproject.toml has the same.
_ENTRY_POINTS = """\
[vllm.endpoint_plugins]
slotwise = slotwise.vllm_plugin:Plugin

[vllm.general_plugins]
slotwise = slotwise.vllm_plugin:prepare
"""
SUFFIXES = (".tar.gz", ".tgz")
DEFAULT_PYTHONS = ("3.12", "3.13")
_CONFIGS = ("config.json", "adapter_config.json")
# What transformers' Trainer, accelerate and DeepSpeed save beside the weights that they trained.
_TRAINING_STATE = re.compile(
    r"(tmp-)?checkpoint-\d+|global_step\d+|runs|wandb|trainer_state\.json|training_args\.bin"
    r"|(optimizer|scheduler|scaler|rng_state|random_states)(_\d+)?\.(pt|pth|bin|pkl)"
)


class Recipe(NamedTuple):
    properties: bytes = b""  # the package's serving.properties
    named: frozenset[Path] = frozenset()  # what the settings name, relative to the model directory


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
                    f"pip could not fetch the dependencies for Python {python}: {reason}"
                )
            shutil.copytree(folder, target, dirs_exist_ok=True)


def _write_dist_info(parent: Path) -> None:
    folder = parent / DIST_INFO.replace("*", slotwise.__version__)
    folder.mkdir()
    metadata = f"Metadata-Version: 2.1\nName: slotwise\nVersion: {slotwise.__version__}\n"
    (folder / "METADATA").write_text(metadata)
    (folder / "entry_points.txt").write_text(_ENTRY_POINTS)


def _files(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = sorted(name for name in folders if name[0] != "." and name != "__pycache__")
        yield from (Path(parent, name) for name in sorted(names) if name[0] != ".")


def _training_state(model_dir: Path, name: Path, recipe: Recipe) -> Path | None:
    """Return the file or folder of training state that `name` is in, unless a setting needs it.

    Only what lies beside a config counts, so an adapter may itself be named checkpoint-500.
    """
    for part in reversed([name, *name.parents]):
        if (
            _TRAINING_STATE.fullmatch(part.name)
            and any((model_dir / part.parent / config).is_file() for config in _CONFIGS)
            and not any(path.is_relative_to(part) for path in recipe.named)
        ):
            return part
    return None


def _model_files(
    model_dir: Path, recipe: Recipe, output: Path, weights: bool
) -> tuple[dict[Path, Path], list[Path]]:
    """Map each path in the package to its file, and list the training state that is left out."""
    contents, left_out = {}, set()
    for file in _files(model_dir):
        name = file.relative_to(model_dir)
        is_base_weights = file.suffix in WEIGHT_SUFFIXES and len(name.parts) == 1
        is_earlier_copy = name.parts[0] == "slotwise" or Path(name.parts[0]).match(DIST_INFO)
        if is_earlier_copy or file.is_relative_to(output):
            continue
        if state := _training_state(model_dir, name, recipe):
            left_out.add(state)
        elif weights or not is_base_weights:
            contents[name] = file
    return contents, sorted(left_out)


def _readable_by_all(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    member.mode = 0o644
    return member


def _write(
    contents: dict[Path, Path], target: Path, as_archive: bool, advance: Callable[[int, int], None]
) -> None:
    done, total = 0, sum(file.stat().st_size for file in contents.values())
    with contextlib.ExitStack() as stack:
        if as_archive:  # weights hardly compress, so speed wins
            archive = stack.enter_context(
                tarfile.open(target, "w:gz", compresslevel=1, dereference=True)
            )
        for name, file in contents.items():
            if as_archive:
                archive.add(file, name.as_posix(), filter=_readable_by_all)
            else:
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, target / name)
            advance(done := done + file.stat().st_size, total)


def build(
    model_dir: Path,
    recipe: Recipe,
    output: Path,
    pythons: Sequence[str] = DEFAULT_PYTHONS,
    machine: str = "x86_64",
    advance: Callable[[int, int], None] = lambda done, total: None,
) -> list[Path]:
    """Write a .tar.gz with everything, or else a folder with everything but the base weights.

    `output` changes only once the package is complete. Return the training state that is left out.
    """
    model_dir, output = model_dir.resolve(), output.resolve()
    as_archive = output.name.endswith(SUFFIXES)
    if not as_archive and output.exists() and (output.is_file() or any(output.iterdir())):
        raise LoadError(f"{output} is not an empty folder; remove it, or choose another --output")
    beside = output.parent if as_archive else output  # on the same file system, for the renaming
    try:
        contents, left_out = _model_files(model_dir, recipe, output, weights=as_archive)
        beside.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".slotwise-", dir=beside) as temporary:
            added, written = Path(temporary, "added"), Path(temporary, "written")
            _download(added / "slotwise" / "_vendor", pythons, machine)
            _write_dist_info(added)
            (added / FILE_NAME).write_bytes(recipe.properties)
            package = Path(slotwise.__file__).parent
            contents.update({file.relative_to(package.parent): file for file in _files(package)})
            contents.update({file.relative_to(added): file for file in _files(added)})
            _write(contents, written, as_archive, advance)
            for path in [written] if as_archive else list(written.iterdir()):
                path.replace(beside / (output.name if as_archive else path.name))
    except OSError as error:
        raise LoadError(f"{output} was not written: {error}") from None
    return left_out

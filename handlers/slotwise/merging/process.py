"""Runs a merge in a child process, and gives its folder its name only once it is whole."""

import contextlib
import dataclasses
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from slotwise.merging.job import Comparison, Job, MergeError

_DRAFT = ".slotwise-merging-"


@contextlib.contextmanager
def locked(folder: Path, *, wait: bool = True) -> Iterator[None]:
    """Hold a folder's lock, which the kernel frees however this process ends."""
    import fcntl  # Windows has none, and runs the commands that do not merge

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _draft_in(parent: Path) -> Iterator[Path]:
    """Yield a hidden folder. Those that killed merges left in `parent` are deleted first."""
    parent.mkdir(parents=True, exist_ok=True)
    for left in parent.glob(f"{_DRAFT}*"):
        with contextlib.suppress(OSError), locked(left, wait=False):
            shutil.rmtree(left)
    draft = parent / f"{_DRAFT}{uuid.uuid4().hex}"
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, draft, ignore_errors=True)
        draft.mkdir()
        with contextlib.suppress(OSError):  # on a file system without locks, no draft is swept
            stack.enter_context(locked(draft))
        yield draft


def _run_child(job: Job, draft: Path, report: Callable[[str], None]) -> Comparison:
    # DJL adds to the import path of its worker, and a packaged Slotwise is found only there.
    variables = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "PYTHONSAFEPATH": "1"}
    if not os.isatty(2):
        variables["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    arguments = [json.dumps(dataclasses.asdict(job)), str(draft)]
    last = {}
    with subprocess.Popen(
        [sys.executable, "-m", "slotwise.merging.child", *arguments],
        stdin=subprocess.PIPE,  # the child ends when this closes
        stdout=subprocess.PIPE,
        env={"HF_HUB_DISABLE_TELEMETRY": "1", **os.environ, **variables},
    ) as child:
        try:
            for line in child.stdout or ():
                last = json.loads(line)
                if "step" in last:
                    report(last["step"])
        except BaseException:
            child.kill()
            child.wait()
            raise
    if "comparison" in last:
        return Comparison(**last["comparison"])
    if "error" in last:
        raise MergeError(last["error"])
    if child.returncode == -signal.SIGKILL:
        raise MergeError("the process that merges was killed, most likely for lack of memory")
    raise MergeError(f"the process that merges ended with the code {child.returncode}")


def _refuse_to_overwrite(output: Path) -> None:
    if os.path.lexists(output):
        raise MergeError(f"{output} exists already, and is never overwritten")


def merge_into(output: Path, job: Job, report: Callable[[str], None]) -> Comparison:
    """Make the folder `output`, or raise MergeError and leave nothing. `report` gets each step."""
    _refuse_to_overwrite(output)
    found = importlib.util.find_spec("peft")
    if not (found and found.origin):  # any folder with that name is found, without an origin
        raise MergeError(
            "merging needs the package peft, which is not installed; "
            "install Slotwise with its [peft] extra"
        )
    try:
        with _draft_in(output.absolute().parent) as draft:
            comparison = _run_child(job, draft, report)
            for path in filter(Path.is_file, draft.rglob("*")):
                with contextlib.suppress(OSError):  # some file systems have no permissions
                    path.chmod(draft.stat().st_mode & 0o666)  # safetensors ignores the umask
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            _refuse_to_overwrite(output)
            draft.rename(output)
    except OSError as error:
        raise MergeError(f"{output} cannot be written: {error}") from None
    return comparison

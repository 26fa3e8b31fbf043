"""Facts about processes, and a reaper that ends an engine's when their owner is killed.

DJL restarts a worker with SIGKILL to that one process, so its children would keep the GPUs.
The reaper is this file run as a script, so it imports nothing but the standard library.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys

_Process = tuple[int, int]  # an id and a start time, since ids are used again


def user() -> int:
    return os.getuid() if hasattr(os, "getuid") else 0


def _stat(pid: int | str) -> list[bytes]:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()
    except OSError:
        return []


def started(pid: int) -> int | None:
    """Return when a process started, or None if there is none. Without /proc the time is 0."""
    if fields := _stat(pid):
        return int(fields[19])
    if os.name == "posix":
        try:
            os.kill(pid, 0)
        except OSError:
            return None
    return 0


def descendants(roots: set[_Process]) -> set[_Process]:
    """Return those of `roots` that still run, with everything below them."""
    children: dict[int, list[_Process]] = {}
    found = []
    for name in os.listdir("/proc"):
        if name.isdigit() and (fields := _stat(name)):
            process = (int(name), int(fields[19]))
            children.setdefault(int(fields[1]), []).append(process)
            if process in roots:
                found.append(process)
    for pid, _ in found:
        found.extend(children.pop(pid, ()))
    return set(found)


class Reaper:
    """Start one before the engine. It does nothing where there is no /proc."""

    def __init__(self) -> None:
        self._process = None
        if os.path.isdir("/proc/self"):
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", __file__, str(os.getpid())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                start_new_session=True,
            )
            os.register_at_fork(after_in_child=self._let_go)

    def _let_go(self) -> None:
        if self._process and self._process.stdin:
            self._process.stdin.close()

    def settle(self) -> None:
        """Say that the engine has started its processes, so the reaper may look less often."""
        if self._process and self._process.stdin:
            with contextlib.suppress(OSError):
                self._process.stdin.write(b".")


def _reap(owner: int) -> None:
    family = {(owner, started(owner) or 0)}
    pause = 0.25
    while True:
        family = descendants(family)
        if select.select([0], [], [], pause)[0]:
            if not os.read(0, 1):
                break
            pause = 30
    for pid, _ in descendants(family):
        if pid not in (owner, os.getpid()):
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    _reap(int(sys.argv[1]))

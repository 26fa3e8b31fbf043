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
import time

_SCAN_SECONDS = 30
_FLUSH_SECONDS = 1.0  # for a line to reach the log through the owner's filter, which is killed too
_STARTING = b"s"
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


def kill(family: set[_Process]) -> None:
    """Kill those of these processes that still run, with everything below them."""
    for pid, _ in descendants(family):
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)


class Reaper:
    """Start one before the engine. It does nothing where there is no /proc.

    With `frozen_after`, it also kills this process after that many seconds without a `beat`.
    """

    def __init__(self, frozen_after: float = 0) -> None:
        self._frozen_after = frozen_after
        self.process: subprocess.Popen[bytes] | None = None
        if os.path.isdir("/proc/self"):
            self._start()
            os.register_at_fork(after_in_child=self._let_go)

    def _start(self) -> None:
        self._let_go()
        self.process = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(self._frozen_after)],
            stdin=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        assert self.process.stdin
        os.set_blocking(self.process.stdin.fileno(), False)

    def _let_go(self) -> None:
        if self.process and self.process.stdin:
            self.process.stdin.close()

    def beat(self, is_starting: bool = False) -> None:
        """Say that this process is alive, and whether an engine is starting its processes."""
        if self.process and self.process.poll() is not None:
            self._start()  # something has killed it
        if self.process and self.process.stdin:
            with contextlib.suppress(OSError, ValueError):
                self.process.stdin.write(_STARTING if is_starting else b".")


def _reap(owner: int, frozen_after: float) -> None:
    family = {(owner, started(owner) or 0)}
    has_beaten, silent_seconds, scanned_at = False, 0.0, 0.0
    while True:
        # While the engine starts, its processes come quickly. After that they rarely change.
        if not has_beaten or time.monotonic() - scanned_at > _SCAN_SECONDS:
            family, scanned_at = descendants(family), time.monotonic()
        pause = 1.0 if has_beaten else 0.25
        if select.select([0], [], [], pause)[0]:
            if not (beats := os.read(0, 4096)):
                break
            if _STARTING in beats:
                scanned_at = 0.0
            has_beaten, silent_seconds = True, 0.0
        elif has_beaten:
            # The clock is not read, since the whole machine may have been paused.
            silent_seconds += pause
            if 0 < frozen_after < silent_seconds:
                print(
                    f"CRITICAL the worker was frozen for {frozen_after:g} s; ending it", flush=True
                )
                time.sleep(_FLUSH_SECONDS)
                family = descendants(family)
                os.kill(owner, signal.SIGKILL)
                break
    for pid, _ in descendants(family):
        if pid not in (owner, os.getpid()):
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    _reap(int(sys.argv[1]), float(sys.argv[2]))

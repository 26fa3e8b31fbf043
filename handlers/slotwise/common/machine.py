"""The cores and the memory that this process may use, which in a container are its cgroup's."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")


def _words(file: Path) -> list[str]:
    try:
        return file.read_text().split()
    except OSError:
        return []


def _cgroups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and of all above it, since each one's limit holds.

    Version 2 has one tree, and version 1 has one for each controller.
    """
    for line in _words(_PROC / "self/cgroup"):
        with contextlib.suppress(ValueError):
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                tree, own = _CGROUPS / (controller if controllers else ""), Path(path.lstrip("/"))
                yield from (tree / folder for folder in (own, *own.parents))


def allowed_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def cores() -> float:
    """Return how many cores it may run on, or its quota of CPU time if that is less."""
    limits: list[float] = [len(allowed_cores())]
    for folder in _cgroups("cpu"):
        old = _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        quota = _words(folder / "cpu.max") or old
        if len(quota) == 2 and quota[0].isdigit():  # no limit is "max" or -1
            limits.append(int(quota[0]) / int(quota[1]))
    return min(limits)


def busy_seconds() -> float:
    """Return the time that all processes have ever spent on the cores that this one may use."""
    names, words, ticks = {f"cpu{core}" for core in allowed_cores()}, _words(_PROC / "stat"), 0
    for at, word in enumerate(words):
        if word in names:
            ticks += sum(map(int, words[at + 1 : at + 4]))  # user, nice and system
    return ticks / os.sysconf("SC_CLK_TCK")


def memory_bytes() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _cgroups("memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            limits += [int(word) for word in _words(folder / name) if word.isdigit()]
    return min(limits)


def resident_bytes() -> int:
    """Return what this process holds now, or 0 where the system does not say."""
    pages = _words(_PROC / "self/statm")
    return int(pages[1]) * os.sysconf("SC_PAGE_SIZE") if pages else 0

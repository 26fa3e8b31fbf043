"""The torch engine's threads and memory, under cgroup files as the kernel writes them."""

import os
import types

import pytest
import torch

from slotwise.common import machine
from slotwise.engines.torch import cores, placement

GIB = 1 << 30


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A machine with eight cores, whose files and clocks the test sets."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    state = types.SimpleNamespace(write=write, threads=8, now=0.0, own=0.0)
    clocks = types.SimpleNamespace(monotonic=lambda: state.now, process_time=lambda: state.own)
    monkeypatch.setattr(machine, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path / "cg")
    monkeypatch.setattr(machine, "allowed_cores", lambda: set(range(8)))
    monkeypatch.setattr(cores, "time", clocks)
    monkeypatch.setattr(torch, "get_num_threads", lambda: state.threads)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: setattr(state, "threads", count))
    return state


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({"proc/self/cgroup": "0::/", "cg/cpu.max": "250000 100000", "cg/memory.max": GIB}, 2),
        (
            {
                "proc/self/cgroup": "0::/pod/app",
                "cg/pod/cpu.max": "50000 100000",
                "cg/pod/memory.max": GIB,
                "cg/pod/app/cpu.max": "max 100000",
                "cg/pod/app/memory.max": "max",
            },
            1,
        ),
        (
            {  # Docker mounts a version 1 cgroup's own folder as the root of each tree
                "proc/self/cgroup": "4:memory:/docker/1a\n2:cpu,cpuacct:/docker/1a",
                "cg/cpu/cpu.cfs_quota_us": 400000,
                "cg/cpu/cpu.cfs_period_us": 100000,
                "cg/memory/memory.limit_in_bytes": GIB,
            },
            4,
        ),
    ],
)
def test_threads_and_the_cache_follow_the_cgroup(host, files, threads):
    host.write(files)
    cores.ThreadCount()
    assert host.threads == threads
    per_token = {torch.device("cpu"): 1024}
    assert placement.cached_tokens_that_fit(per_token) == GIB // 5 // 1024
    host.write({"proc/self/statm": f"0 {GIB * 7 // 8 // os.sysconf('SC_PAGE_SIZE')} 0"})
    assert placement.cached_tokens_that_fit(per_token) == GIB // 16 // 1024


def test_threads_give_way_to_other_work_and_return(host):
    host.write({"proc/self/cgroup": "1:cpu:/", "cg/cpu/cpu.cfs_quota_us": -1})
    count, ticks, seen = cores.ThreadCount(), 0, []
    for others, was_idle in ((0.2, False), (3, False), (7.9, False), (0, False), (8, True)):
        own = min(host.threads, 8 - others)
        host.now, host.own = host.now + 1, host.own + own
        ticks += round((own + others) * os.sysconf("SC_CLK_TCK"))
        host.write({"proc/stat": f"cpu 9999 0 0 0\ncpu0 {ticks} 0 0 5\ncpu8 {99 * ticks} 0 0 0"})
        count.adjust(was_idle)
        seen.append(host.threads)
    assert seen == [8, 5, 1, 8, 8]

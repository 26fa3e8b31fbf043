"""Keeps torch's threads within the cores that are free for them.

Its threads spin while they wait for each other, hundreds of times a token. If one of them shares a
core with other work, or the container's quota has run out, every such wait lasts a time slice.
"""

import math
import time

import torch

from slotwise.common import machine
from slotwise.common.turns import LARGE_WORK

_WINDOW_SECONDS = 0.5


def _others_seconds() -> float:
    return machine.busy_seconds() - time.process_time()


class ThreadCount:
    """Create it, and call it, on the thread that runs the model."""

    def __init__(self) -> None:
        # torch's own choice follows OMP_NUM_THREADS, but no quota.
        self._most = max(min(torch.get_num_threads(), math.floor(machine.cores())), 1)
        self._since, self._others = time.monotonic(), _others_seconds()
        self._free = self._most  # the cores that other processes leave
        self._use_free_cores()

    def _use_free_cores(self) -> None:
        threads = max(self._free - len(LARGE_WORK), 1)
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)

    def adjust(self, was_idle: bool = False) -> None:
        """What others did while the engine was idle says nothing about now, so it is left out."""
        now = time.monotonic()
        if self._most > 1 and now - self._since >= _WINDOW_SECONDS:
            others = _others_seconds()
            taken = (others - self._others) / (now - self._since)
            self._since, self._others = now, others
            if not was_idle:
                self._free = min(round(len(machine.allowed_cores()) - taken), self._most)
        self._use_free_cores()

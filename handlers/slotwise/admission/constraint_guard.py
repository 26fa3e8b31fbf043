"""Keeps from the engine any constraint that would crash it, or slow every stream.

The libraries that compile constraints are native code, and a deep schema overflows their stack. So
each new constraint is first tried in another process, `constraint_trial.py`.

Invariants:

- One trial runs at a time, and each tenant has at most one waiting for its turn.
- A trial that has begun runs to its end even if its request leaves. One that has not is dropped.
- A verdict is remembered, so a constraint that is in use costs one hash.
"""

import asyncio
import contextlib
import hashlib
import os
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

import orjson

from slotwise.common.errors import RequestError
from slotwise.common.locks import KeyedLock
from slotwise.common.tasks import background
from slotwise.protocol.jobs import Constraint

_REMEMBERED = 4096
_TRIAL = Path(__file__).with_name("constraint_trial.py")


class ConstraintGuard:
    def __init__(self, libraries: Collection[str]) -> None:
        self._libraries = libraries if hasattr(os, "fork") else ()
        self._verdicts: dict[bytes, str] = {}  # least recently used first
        self._turns, self._trying = KeyedLock(), asyncio.Lock()
        self._current_trial: asyncio.Task[Any] | None = None
        self._process: subprocess.Popen[bytes] | None = None

    async def check(self, constraint: Constraint | None, tenant: str) -> None:
        if constraint is None or constraint.kind == "json_object" or not self._libraries:
            return
        whitespace = constraint.options.get("whitespace_pattern")
        line = orjson.dumps(
            {"kind": constraint.kind, "value": constraint.value, "whitespace": whitespace}
        )
        key = hashlib.sha256(line).digest()
        if key in self._verdicts:
            verdict = self._verdicts[key] = self._verdicts.pop(key)
        else:
            trial = background(self._take_turn(key, line, tenant))
            try:
                verdict = await asyncio.shield(trial)
            finally:
                if trial is not self._current_trial:
                    trial.cancel()
        if verdict:
            raise RequestError(
                f"{constraint.source} is refused: {verdict}", param=constraint.source
            )

    async def _take_turn(self, key: bytes, line: bytes, tenant: str) -> str:
        async with self._turns.hold(tenant), self._trying:
            self._current_trial = asyncio.current_task()
            if key not in self._verdicts:
                self._verdicts[key] = await asyncio.to_thread(self._try, line)
                if len(self._verdicts) > _REMEMBERED:
                    del self._verdicts[next(iter(self._verdicts))]
            return self._verdicts[key]

    def _try(self, line: bytes) -> str:
        if self._process is None or self._process.poll() is not None:
            self._process = self._start()
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(line + b"\n")
            self._process.stdin.flush()
        if answer := self._process.stdout.readline():
            return answer.decode().strip()
        raise RequestError("the process that checks constraints has stopped", 500)

    def _start(self) -> "subprocess.Popen[bytes]":
        """It waits for the first constraint, since importing xgrammar takes time and memory."""
        variables = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "PYTHONUTF8": "1"}
        return subprocess.Popen(
            [sys.executable, str(_TRIAL), *self._libraries],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, **variables},
        )

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()

"""Keeps from the engine any constraint that would crash it, or slow every stream.

The libraries that compile constraints are native code, and a deep schema overflows their stack. So
each new constraint is first tried in another process, `constraint_trial.py`.

Invariants:

- A tenant has one trial at a time, and another tenant's may run beside it.
- A verdict is remembered, so a constraint that is in use costs one hash. A trial whose process was
  killed or frozen gives no verdict.
"""

import hashlib
import os
import threading
from collections.abc import Collection
from pathlib import Path

import orjson

from slotwise.chat.schemas import map_schemas
from slotwise.common.child import Child, ChildLostError
from slotwise.common.errors import RequestError, show
from slotwise.common.types import Json
from slotwise.protocol.jobs import Constraint
from slotwise.scheduling.pool import FairPool

ANSWER_SECONDS = 60.0  # for the process to import its libraries and to end a trial
_REMEMBERED = 4096
_TRIAL = Path(__file__).with_name("constraint_trial.py")
_NO_VERDICT = "?"


def check_references(constraint: Constraint) -> None:
    """The libraries fetch nothing, and some take a reference that they cannot follow as `any`."""

    def check(schema: Json) -> Json:
        target = schema.get("$ref")
        if isinstance(target, str) and not target.startswith("#"):
            raise RequestError(
                f"{constraint.source} has the $ref {show(target)}, which is outside the schema",
                param=constraint.source,
            )
        return schema

    if constraint.kind == "json":
        map_schemas(constraint.value, check)


class ConstraintGuard:
    def __init__(self, libraries: Collection[str], pool: FairPool) -> None:
        self._libraries = libraries if hasattr(os, "fork") else ()
        self._verdicts: dict[bytes, str] = {}  # an LRU cache, the oldest first
        self._lane = pool.lane(2, 1)
        self._first_tenant: str | None = None
        # Importing xgrammar takes time and memory, so the second starts only for a second tenant.
        variables = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        self.children = [Child(_TRIAL, *libraries, variables=variables) for _ in range(2)]
        self._idle, self._taking = self.children[::-1], threading.Lock()

    async def check(self, constraint: Constraint, tenant: str) -> None:
        if constraint.kind == "json_object" or not self._libraries:
            return
        whitespace = constraint.options.get("whitespace_pattern")
        line = orjson.dumps(
            {"kind": constraint.kind, "value": constraint.value, "whitespace": whitespace}
        )
        key = hashlib.sha256(line).digest()
        verdict = self._verdicts.pop(key, None)
        if verdict is None:
            self._first_tenant = self._first_tenant or tenant
            needs_both = tenant != self._first_tenant
            verdict = await self._lane.run(tenant, self._try, key, line, needs_both)
        self._verdicts[key] = verdict
        while len(self._verdicts) > _REMEMBERED:
            # The keys are copied, since a trial's thread may add one meanwhile.
            del self._verdicts[next(iter(list(self._verdicts)))]
        if verdict:
            raise RequestError(
                f"{constraint.source} is refused: {verdict}", param=constraint.source
            )

    def _try(self, key: bytes, line: bytes, needs_both: bool) -> str:
        if (known := self._verdicts.get(key)) is not None:  # another request has waited for it too
            return known
        with self._taking:
            child = self._idle.pop()
            for spare in self._idle if needs_both else ():
                spare.start()
        try:
            for _ in range(2):
                try:
                    verdict = child.ask(line, ANSWER_SECONDS).decode()
                except ChildLostError:
                    continue
                if verdict != _NO_VERDICT:
                    self._verdicts[key] = verdict  # even if the caller has left
                    return verdict
        finally:
            with self._taking:
                self._idle.append(child)
        raise RequestError("the process that checks constraints was lost; try again", 503)

    def close(self) -> None:
        for child in self.children:
            child.close()

"""Whose constraint is tried next, and how often."""

import asyncio
import json
import threading

from slotwise.admission.constraint_guard import ConstraintGuard
from slotwise.protocol.jobs import Constraint
from tests.support.local import until


async def test_tenants_take_turns_and_abandoned_requests_queue_no_trials():
    guard, tried, may_end = ConstraintGuard(["llguidance"]), [], threading.Event()

    def trial(line):
        tried.append(json.loads(line)["value"])
        may_end.wait(30)
        return ""

    def check(regex, tenant):
        return asyncio.create_task(guard.check(Constraint("regex", regex, "field"), tenant))

    guard._try = trial
    abandoned = [check(f"gone{index}", "a") for index in range(20)]
    await until(lambda: tried)
    for task in abandoned:
        task.cancel()
    waiting = [check("a1", "a"), check("a2", "a"), check("b1", "b"), check("gone0", "b")]
    await asyncio.sleep(0.01)
    may_end.set()
    await asyncio.gather(*waiting)
    assert tried == ["gone0", "b1", "a1", "a2"]

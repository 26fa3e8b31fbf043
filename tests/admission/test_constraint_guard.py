"""Whose constraint is tried next, how often, and what happens when a trial's process is lost."""

import asyncio
import contextlib
import json
import signal
import threading

import psutil
import pytest

from slotwise.admission import constraint_guard
from slotwise.common.errors import RequestError
from slotwise.protocol.jobs import Constraint
from slotwise.scheduling.pool import FairPool
from tests.support.local import until


@pytest.fixture
async def guard():
    with (
        contextlib.closing(FairPool()) as pool,
        contextlib.closing(constraint_guard.ConstraintGuard(["llguidance"], pool)) as made,
    ):
        yield made


def check(guard, regex, tenant="a"):
    return asyncio.create_task(guard.check(Constraint("regex", regex, "field"), tenant))


async def test_another_tenant_passes_a_slow_trial_and_abandoned_requests_queue_none(guard):
    tried, may_end = [], threading.Event()

    def trial(line, seconds):
        tried.append(regex := json.loads(line)["value"])
        if regex == "gone0":
            may_end.wait(30)
        return b""

    for child in guard.children:
        child.ask = trial
    abandoned = [check(guard, f"gone{index}") for index in range(20)]
    await until(lambda: tried)
    for task in abandoned:
        task.cancel()
    waiting = [check(guard, regex) for regex in ("a1", "gone0", "a2", "a1")]
    await check(guard, "b1", "b")
    may_end.set()
    await asyncio.gather(*waiting)
    assert tried == ["gone0", "b1", "a1", "a2"]


async def test_a_frozen_process_is_replaced(guard):
    await check(guard, "a")
    (child,) = (child for child in guard.children if child.is_running)
    frozen, ask = child.process, child.ask
    frozen.send_signal(signal.SIGSTOP)
    child.ask = lambda line, seconds: ask(line, 0.05 if child.process is frozen else seconds)
    await check(guard, "b")
    assert frozen.poll() is not None and child.is_running


async def test_a_trial_that_was_killed_leaves_no_verdict(guard):
    await check(guard, "a")
    (child,) = (child for child in guard.children if child.is_running)
    parent, killed = psutil.Process(child.process.pid), set()
    slow = check(guard, "a?" * 50_000)
    while not slow.done():
        for trial in parent.children():
            with contextlib.suppress(psutil.NoSuchProcess):
                trial.kill()
                killed.add(trial.pid)
        await asyncio.sleep(0.001)
    with pytest.raises(RequestError, match="try again") as raised:
        slow.result()
    assert killed and raised.value.status == 503
    child.ask = lambda line, seconds: b""
    await check(guard, "a?" * 50_000)

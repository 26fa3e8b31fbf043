"""The order in which the fair pool runs work, and what becomes of work whose caller has left."""

import asyncio
import contextlib
import threading

import pytest

from slotwise.common.turns import give_way
from slotwise.scheduling.pool import FairPool
from tests.support.local import until


@pytest.fixture
async def pool():
    with contextlib.closing(FairPool()) as made:
        yield made


@pytest.fixture
def may_end():
    yield (event := threading.Event())
    event.set()


def start(lane, *arguments):
    return asyncio.create_task(lane.run(*arguments))


async def test_a_flood_leaves_a_turn_for_another_tenant_and_for_smaller_work(pool, may_end):
    large = pool.sized(2_600_000)
    flood = [start(large, "a", may_end.wait, 30) for _ in range(40)]
    await until(lambda: len(large) == 40)
    assert await large.run("b", str, 1) == await pool.sized(5000).run("a", str, 1) == "1"
    assert not any(task.done() for task in flood)
    may_end.set()
    await asyncio.gather(*flood)
    assert not len(large)


async def test_the_tenant_that_has_used_the_least_time_goes_next(pool, may_end):
    lane, order = pool.lane(1, 1), []
    tasks = [start(lane, "a", may_end.wait, 30)]
    tasks += [start(lane, name[0], order.append, name) for name in ("a1", "a2", "b1")]
    await until(lambda: len(lane) == 4)
    may_end.set()
    await asyncio.gather(*tasks)
    assert order == ["b1", "a1", "a2"]


def in_pieces(may_end):
    while not may_end.wait(0.001):
        with contextlib.suppress(Exception):  # as a library might
            give_way()
    return "whole"


async def test_long_work_gives_way_between_its_pieces(pool, may_end):
    lane = pool.lane(1, 1)
    long = start(lane, "a", in_pieces, may_end)
    await until(lambda: len(lane))
    assert await lane.run("b", str, 1) == "1" and not long.done()
    may_end.set()
    assert await long == "whole"


async def test_work_whose_caller_has_left_stops_or_never_starts(pool, may_end):
    lane, ran = pool.lane(1, 1), []
    tasks = [start(lane, "a", in_pieces, may_end)]
    tasks += [start(lane, "a", ran.append, index) for index in range(5)]
    await until(lambda: len(lane) == 6)
    for task in tasks:
        task.cancel()
    await until(lambda: not len(lane))
    assert not ran


@pytest.mark.parametrize("kind", [StopIteration, SystemExit, asyncio.CancelledError])
async def test_whatever_work_raises_is_an_ordinary_error_to_its_caller(pool, kind):
    def fail():
        raise kind

    with pytest.raises(RuntimeError, match=kind.__name__):
        await pool.lane(1, 1).run("a", fail)


async def test_a_large_requests_next_step_goes_before_the_first_steps_that_wait(monkeypatch):
    monkeypatch.setattr("slotwise.common.machine.cores", lambda: 2)
    order = []

    async def request(name):
        for step in ("decode", "parse"):
            await narrow.sized(2_600_000).run("a", order.append, (name, step))

    with contextlib.closing(FairPool()) as narrow:
        await asyncio.gather(*map(request, range(8)))
    assert order.index((0, "parse")) < order.index((3, "decode"))

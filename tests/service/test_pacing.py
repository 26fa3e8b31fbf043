"""Which engine steps share a write, on a clock that only the test moves."""

import asyncio

import pytest

from slotwise.service import pacing
from slotwise.service.buffer import ReplyBuffer
from tests.support.client import lmi
from tests.support.local import until


class Clock:
    """As much of an event loop as the pacer uses."""

    def __init__(self):
        self.now, self.calls = 100.0, []

    def time(self):
        return self.now

    def call_soon(self, function):
        return self.call_at(self.now, function)

    def call_at(self, when, function):
        self.calls.append(timer := Timer(when, function))
        return timer

    def advance(self, seconds):
        end = self.now + seconds
        while due := [call for call in self.calls if call.when <= end]:
            self.calls.remove(call := min(due, key=lambda call: call.when))
            self.now = call.when
            call.function()
        self.now = end


class Timer:
    def __init__(self, when, function):
        self.when, self.function = when, function

    def cancel(self):
        self.function = lambda: None


@pytest.fixture
def writes(monkeypatch):
    """Run ten steps and fall silent. Returns one stream's writes as (milliseconds, bytes)."""

    def run(streams, step_ms, cores=2, most_delay=0.05, close=False):
        clock, seen = Clock(), []
        monkeypatch.setattr(asyncio, "get_running_loop", lambda: clock)
        monkeypatch.setattr(pacing.machine, "cores", lambda: cores)

        def notify(buffer):
            data = buffer.take(99)[0]
            if buffer is buffers[0]:
                seen.append((round((clock.now - 100) * 1000), data.decode()))

        pacer, buffers = pacing.Pacer(most_delay), [ReplyBuffer(notify) for _ in range(streams)]
        for step in range(10):
            for buffer in buffers:
                pacer.write(buffer, b"%d" % step)
                if close and step == 9:
                    buffer.close()
            clock.advance(step_ms / 1000)
        clock.advance(1)
        return seen

    return run


@pytest.mark.parametrize(
    "case",
    [
        {"streams": 4, "step_ms": 9},
        {"streams": 256, "step_ms": 9, "cores": 64},
        {"streams": 256, "step_ms": 60},
        {"streams": 256, "step_ms": 9, "most_delay": 0},
    ],
    ids=["few streams", "many cores", "slow steps", "turned off"],
)
def test_nothing_waits_without_a_gain(writes, case):
    assert writes(**case) == [(step * case["step_ms"], str(step)) for step in range(10)]


def test_quick_steps_share_a_write_and_a_silent_engine_strands_nothing(writes):
    assert writes(256, 9) == [(0, "0"), (9, "1"), (63, "234567"), (122, "89")]


def test_the_last_bytes_do_not_wait(writes):
    assert writes(256, 9, close=True)[-2:] == [(63, "234567"), (81, "89")]


@pytest.mark.parametrize(("delay", "shared"), [(0, False), (1, True)])
async def test_the_option_changes_the_writes_but_not_the_records(local, monkeypatch, delay, shared):
    monkeypatch.setattr(pacing, "WRITES_A_SECOND_A_CORE", 1e-6)
    async with local(max_stream_delay=delay) as service:
        buffer, _ = service.start(lmi("hi", 200, True, ignore_eos=True))
        told = []
        buffer.notify = told.append
        await until(lambda: buffer.done)
    assert buffer.take(1 << 30)[0].count(b'"token"') == 200
    assert (len(told) < 200) == shared

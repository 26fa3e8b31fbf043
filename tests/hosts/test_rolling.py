"""The slot table under any order of arrivals, exits and resets, on djl_python's own djl_classes.

The calls here are made up, to reach orders that real DJL produces only by chance.
"""

import asyncio
import json

import pytest
from hypothesis import strategies as st

from tests.hosts.java import read
from tests.support.client import lmi
from tests.support.local import until
from tests.support.properties import for_all

pytestmark = [pytest.mark.djl, pytest.mark.usefixtures("djl_python")]


def call(running, arrivals, reset):
    from djl_python.inputs import Input

    made = Input()
    made.properties["batch_size"] = str(running + len(arrivals))
    if reset:
        made.properties["reset_rollingbatch"] = "true"
    for position in range(running):
        made.content.add(f"batch_{position:03}.data", b"")
    for position, (name, body) in enumerate(arrivals, running):
        made.properties[f"batch_{position:03}.X-Request-Id"] = name
        made.properties[f"batch_{position:03}.requestId"] = name
        made.content.add(f"batch_{position:03}.data", body)
        made.content.add(f"batch_{position:03}.seed", b"-5")
    return made


ARRIVAL = st.tuples(
    st.sampled_from(["stream", "whole", "bad", "empty"]), st.integers(0, 2), st.floats(0, 0.002)
)
# For each call: whether Java resets the batch, and the requests that arrive.
CALLS = st.lists(
    st.tuples(st.sampled_from([False] * 24 + [True]), st.lists(ARRIVAL, max_size=3)),
    min_size=10,
    max_size=30,
)


def body_of(name, kind, step, pause):
    script = {"steps": [step, 1], "pause": pause}
    body = lmi(name, 20, kind == "stream", top_p=5 if kind == "bad" else 1, custom_data=script)
    return b"" if kind == "empty" else json.dumps(body).encode()


@pytest.mark.parametrize("bulk", [True, False])
async def test_each_slot_keeps_its_own_answer(local, monkeypatch, bulk):
    from slotwise.hosts.djl import compat, rolling

    assert compat.BULK
    monkeypatch.setattr(compat, "BULK", bulk)
    finished = []

    def check(slot, item):
        finished.append(slot["name"])
        assert slot["id"].decode() == slot["name"]
        assert item["data"] in (b"", slot["data"]), "Java may lose a last item's data"
        if slot["kind"] in ("bad", "empty"):
            assert item["code"] == b"400"
        else:
            assert json.loads(slot["data"].splitlines()[-1])["generated_text"] == slot["name"]

    async def play(calls):
        host = rolling.RollingHost(service.service, asyncio.get_running_loop(), pytest.fail)
        slots = []
        for turn, (reset, arriving) in enumerate([*calls, *[(False, [])] * 2000]):
            if reset := reset and bool(arriving):  # Java sends it with the next request
                slots = []
            running, arrivals = len(slots), []
            for index, arrival in enumerate(arriving):
                name = f"r{turn}-{index}"
                arrivals.append((name, body_of(name, *arrival)))
                slots.append({"name": name, "kind": arrival[0], "data": b""})
            if not slots:
                continue
            output = await asyncio.to_thread(host.step, call(running, arrivals, reset))
            ((headers, items),) = read(output)
            for position, (slot, item) in enumerate(zip(list(slots), items, strict=True)):
                slot["data"] += item["data"]
                slot["id"] = slot.get("id") or headers.get(f"batch_{position}_X-Request-Id")
                if item.get("last", b"").lower() == b"true":
                    slots.remove(slot)
                    check(slot, item)
        await until(lambda: not service.engine.running)
        assert not slots

    async with local() as service:
        await for_all(CALLS, play, examples=25)
    assert len(finished) > 100


async def test_slots_that_the_table_does_not_know_fail_rather_than_shift(local):
    from slotwise.hosts.djl import rolling

    async with local() as service:
        host = rolling.RollingHost(service.service, asyncio.get_running_loop(), pytest.fail)
        slow = json.dumps(lmi("mine", custom_data={"hang_at": 0})).encode()
        await asyncio.to_thread(host.step, call(0, [("a", slow)], False))
        ((_, items),) = read(await asyncio.to_thread(host.step, call(2, [], False)))
        assert [item["code"] for item in items] == [b"500", b"500"]
        await until(lambda: not service.engine.running)

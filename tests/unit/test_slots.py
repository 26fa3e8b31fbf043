"""The slot table under any order of arrivals, exits and resets, on djl_python's own djl_classes.

The calls here are made up, to reach orders that real DJL produces only by chance.
"""

import asyncio
import io
import json
import random
import struct

import pytest

from tests.support import djl
from tests.support.client import lmi
from tests.support.local import until

pytestmark = pytest.mark.djl


@pytest.fixture(scope="module", autouse=True)
def djl_python(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(djl.unpack_python(tmp_path_factory.mktemp("djl")))
        yield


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


def read(output):
    """Return the properties and each slot's map, from the bytes that Java would get."""

    class Wire(io.BytesIO):
        sendall = io.BytesIO.write

        def number(self, form):
            return struct.unpack(form, self.read(struct.calcsize(form)))[0]

        def item(self):
            return self.read(max(self.number(">i"), 0))

        def pairs(self):
            return [(self.item().decode(), self.item()) for _ in range(self.number(">h"))]

    output.send(sent := Wire())
    sent.seek(0)
    assert (sent.number(">h"), sent.item()) == (200, b"OK")
    return dict(sent.pairs()), [dict(Wire(item).pairs()) for _, item in sent.pairs()]


@pytest.mark.parametrize(("seed", "bulk"), [(0, True), (1, True), (2, False)])
async def test_each_slot_keeps_its_own_answer(local, monkeypatch, seed, bulk):
    from slotwise.hosts.djl import rolling, wire

    assert wire.BULK
    monkeypatch.setattr(wire, "BULK", bulk)
    chance, slots, finished = random.Random(seed), [], 0
    async with local() as service:
        host = rolling.RollingHost(service.service, asyncio.get_running_loop(), pytest.fail)
        for turn in range(2000):
            if reset := turn < 150 and chance.random() < 0.04:
                slots = []
            running, arrivals = len(slots), []
            for index in range(chance.randrange(not slots, 4) if turn < 150 else 0):
                name, kind = f"r{turn}-{index}", chance.choice(["stream", "whole", "bad", "empty"])
                script = {"steps": [chance.randrange(3), 1], "pause": chance.random() / 500}
                body = lmi(
                    name, 20, kind == "stream", top_p=5 if kind == "bad" else 1, custom_data=script
                )
                arrivals.append((name, b"" if kind == "empty" else json.dumps(body).encode()))
                slots.append({"name": name, "kind": kind, "data": b""})
            if not slots:
                break
            headers, items = read(
                await asyncio.to_thread(host.step, call(running, arrivals, reset))
            )
            for position, (slot, item) in enumerate(zip(list(slots), items, strict=True)):
                slot["data"] += item["data"]
                slot["id"] = slot.get("id") or headers.get(f"batch_{position}_X-Request-Id")
                if item.get("last", b"").lower() == b"true":
                    slots.remove(slot)
                    finished += 1
                    assert slot["id"].decode() == slot["name"]
                    if slot["kind"] in ("bad", "empty"):
                        assert item["code"] == b"400"
                    else:
                        assert (
                            json.loads(slot["data"].splitlines()[-1])["generated_text"]
                            == slot["name"]
                        )
        await until(lambda: not service.engine.running)
    assert finished > 100 and not slots


async def test_slots_that_the_table_does_not_know_fail_rather_than_shift(local):
    from slotwise.hosts.djl import rolling

    async with local() as service:
        host = rolling.RollingHost(service.service, asyncio.get_running_loop(), pytest.fail)
        slow = json.dumps(lmi("mine", custom_data={"hang_at": 0})).encode()
        await asyncio.to_thread(host.step, call(0, [("a", slow)], False))
        _, items = read(await asyncio.to_thread(host.step, call(2, [], False)))
        assert [item["code"] for item in items] == [b"500", b"500"]
        await until(lambda: not service.engine.running)

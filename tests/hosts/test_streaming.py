"""DJL's async host, where one request's generator may carry the bytes of all the others."""

import asyncio
import json
from collections import defaultdict

import pytest
from hypothesis import strategies as st

from tests.hosts.java import read
from tests.support.client import lmi
from tests.support.local import until
from tests.support.properties import for_all

pytestmark = [pytest.mark.djl, pytest.mark.usefixtures("djl_python")]

SECONDS = st.sampled_from([0, 0, 0.0005, 0.002])
REQUESTS = st.lists(
    st.fixed_dictionaries(
        {
            "kind": st.sampled_from(["stream", "stream", "whole", "bad"]),
            "starts_after": SECONDS,
            "step": SECONDS,
            "reads_in": SECONDS,  # how long DJL takes over each thing that the generator yields
            "closed_after": st.none() | st.none() | st.integers(1, 3),
        }
    ),
    min_size=1,
    max_size=8,
)


def call(name, request):
    from djl_python.inputs import Input

    top_p = 5 if request["kind"] == "bad" else 1
    script = {"pause": request["step"]}
    body = lmi(name, 20, request["kind"] == "stream", top_p=top_p, custom_data=script)
    made = Input()
    made.properties.update({"request_tracking_id": name, "X-Request-Id": name})
    made.content.add("data", json.dumps(body).encode())
    return made


@pytest.mark.parametrize("bulk", [True, False])
async def test_every_request_gets_its_own_bytes_once_whoever_leaves(local, monkeypatch, bulk):
    from slotwise.hosts.djl import compat, streaming

    monkeypatch.setattr(compat, "BULK", bulk)

    async def play(requests):
        host, received, closed = streaming.StreamingHost(service.service), defaultdict(list), set()

        async def as_djl(name, request):
            await asyncio.sleep(request["starts_after"])
            generator, count = host.serve(call(name, request)), 0
            async for output in generator:
                for properties, (item,) in read(output):
                    received[properties["request_tracking_id"].decode()].append((properties, item))
                await asyncio.sleep(request["reads_in"])
                if (count := count + 1) == request["closed_after"]:
                    closed.add(name)
                    return await generator.aclose()

        named = {f"request {index}": request for index, request in enumerate(requests)}
        await asyncio.gather(*(as_djl(name, request) for name, request in named.items()))
        for name in named.keys() - closed:
            items = [item for _, item in received[name]]
            lasts = [item.get("last", b"").lower() == b"true" for item in items]
            assert lasts == [False] * (len(items) - 1) + [True]
            assert received[name][0][0]["X-Request-Id"] == name.replace(" ", "%20").encode()
            assert len(items) == 1 or not items[-1]["data"], "Java may lose a last item's data"
            records = b"".join(item["data"] for item in items).splitlines()
            if named[name]["kind"] == "bad":
                assert items[0]["code"] == b"400"
            else:
                assert json.loads(records[-1])["generated_text"] == name
                assert len(records) == (len(name) + 1 if named[name]["kind"] == "stream" else 1)
        await until(lambda: not service.engine.running)

    async with local("async") as service:
        await for_all(REQUESTS, play, examples=80)

"""Long runs under real DJL, with bad, costly, aborted and abandoned requests: `make soak`."""

import asyncio
import itertools
import json
import os
import random
import time
from collections import Counter

import aiohttp
import pytest

from tests.servers.conftest import new_server
from tests.support import models
from tests.support.client import lmi, parse_lines
from tests.support.costly import CRASHING
from tests.support.servers import is_running

SCALE = float(os.environ.get("SLOTWISE_SOAK_SCALE") or 1)
CLIENTS, TOKENS = 48, 6
PROMPTS = [f"p{index:02}" for index in range(20)]
BAD = [{"top_p": 5}, {"seed": "x"}, {"tempreture": 1}, {"stop_token_ids": [9999]}]
TOO_MANY_VALUES = b'{"inputs":"a","x":[' + b"[]," * 300_000 + b"[]]}"
KINDS = {"good": 930, "bad": 40, "unknown": 9, "aborted": 10, "abandoned": 10, "costly": 1}


class Soak:
    def __init__(self, server, session, tiny, expected):
        self.server, self.session, self.tiny, self.expected = server, session, tiny, expected
        self.chance, self.counts = random.Random(0), Counter()
        self.versions = ["c"]  # the weights that the adapter named "changing" has had
        self.settled = 0  # the index of the last of them that DJL has acknowledged

    async def post(self, body, path="/invocations"):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        async with self.session.post(path, data=data) as response:
            return response.status, (await response.text()).splitlines()

    async def good(self, name):
        prompt, adapter = (
            self.chance.choice(PROMPTS),
            self.chance.choice(["", "a", "b", "changing"]),
        )
        streams, oldest = self.chance.random() < 0.5, self.settled
        body = lmi(prompt, TOKENS, streams, adapter_id=adapter, request_id=name)
        status, lines = await self.post(body)
        assert status == 200, lines
        records = parse_lines(lines)
        tokens = [r["token"] for r in records] if streams else records[0]["details"]["tokens"]
        weights = self.versions[oldest:] if adapter == "changing" else [adapter]
        assert [token["id"] for token in tokens] in [self.expected[prompt, w] for w in weights]
        assert records[-1]["request_id"] == name

    async def bad(self, _):
        assert (await self.post(lmi("x", **self.chance.choice(BAD))))[0] == 400

    async def unknown(self, name):
        assert (await self.post(lmi("x", adapter_id=name)))[0] == 404

    async def costly(self, _):
        bodies = [TOO_MANY_VALUES, {"prompt": "x" * 490, "n": 128, "prompt_logprobs": 20}]
        if self.server.engine == "vllm":
            bodies += [lmi("x", **fields) for fields in CRASHING]
        assert (await self.post(self.chance.choice(bodies)))[0] == 400

    async def aborted(self, name):
        body = lmi("x", 500, True, ignore_eos=True, request_id=name, custom_data={"pause": 0.1})
        async with self.session.post("/invocations", json=body) as response:
            await response.content.readline()
            _, (answer,) = await self.post({"abort": name})
            last = parse_lines((await response.text()).splitlines())[-1]
        assert (last.get("code") == 499) == (json.loads(answer)["aborted"] == 1)

    async def abandoned(self, _):
        body = lmi("x", 20, True, ignore_eos=True)
        async with self.session.post("/invocations", json=body) as response:
            response.close()

    async def change_adapter(self):
        self.versions.append(self.chance.choice("abc"))
        src = getattr(self.tiny, self.versions[-1])
        assert (await self.post(b"", f"/adapters/changing/update?src={src}"))[0] == 200
        self.settled = len(self.versions) - 1
        self.counts["adapter changes"] += 1

    async def run(self, first, count):
        numbers, changing = iter(range(first, first + count)), asyncio.Lock()

        async def client():
            for number in numbers:
                (kind,) = self.chance.choices(list(KINDS), KINDS.values())
                await getattr(self, kind)(f"r{number}")
                self.counts[kind] += 1
                if number % 500 == 0:
                    async with changing:
                        await self.change_adapter()

        await asyncio.gather(*(client() for _ in range(CLIENTS)))


def megabytes(server):
    processes = [server.worker(), *server.worker().children(recursive=True)]
    return round(sum(p.memory_info().rss for p in processes if is_running(p)) / 1e6)


def expected_tokens(tiny, engine):
    expected = {}
    for prompt, name in itertools.product(PROMPTS, ["", "a", "b", "c"]):
        if engine == "scripted":  # it echoes, after the adapter's lora_alpha
            alpha = {"": "", "a": "11:", "b": "22:", "c": "33:"}[name]
            tokens = [*f"{alpha}{prompt}".encode(), models.EOS][:TOKENS]
        else:
            tokens = models.reference(tiny.base, prompt, TOKENS, getattr(tiny, name, None))
        expected[prompt, name] = tokens
    return expected


@pytest.mark.djl
@pytest.mark.timeout(0)
@pytest.mark.parametrize(
    ("engine", "total"),
    [("scripted", 1_000_000), pytest.param("vllm", 20_000, marks=pytest.mark.vllm)],
)
async def test_no_answer_is_wrong_none_hangs_and_memory_is_flat(
    tiny, tmp_path, engine, total, capsys
):
    expected, tenth, sizes = expected_tokens(tiny, engine), int(total * SCALE) // 10, []
    options = {"max_rolling_batch_size": 32, "max_loras": 3}
    with new_server(tiny, tmp_path, "djl", "async", engine, **options) as server:
        server.http.post("/adapters", params={"name": "changing", "src": str(tiny.c)})
        worker, began = server.worker(), time.monotonic()
        async with aiohttp.ClientSession(
            server.url,
            headers={"Content-Type": "application/json"},
            timeout=aiohttp.ClientTimeout(120),
        ) as session:
            soak = Soak(server, session, tiny, expected)
            for part in range(10):
                await soak.run(part * tenth, tenth)
                sizes.append(megabytes(server))
                done, seconds = (part + 1) * tenth, time.monotonic() - began
                with capsys.disabled():
                    print(f"\n{engine}: {done} requests, {seconds:.0f} s, {sizes[-1]} MB")
        assert server.worker() == worker
    with capsys.disabled():
        print(dict(soak.counts))
    assert sizes[-1] < 1.05 * max(sizes[:5])

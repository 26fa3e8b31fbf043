"""The engine is killed at random moments, under load: `make soak`."""

import asyncio
import itertools
import os
import random

import aiohttp
import pytest

from tests.servers.conftest import deployment, new_server
from tests.servers.test_failures import engine_processes
from tests.support import models
from tests.support.client import lmi, parse_lines
from tests.support.servers import is_running

SCALE = float(os.environ.get("SLOTWISE_SOAK_SCALE") or 1)
KILLS = {"scripted": 120, "vllm": 12}
CLIENTS, TOKENS = 12, 40
PROMPTS = [f"prompt {index}" for index in range(5)]
ALPHAS = {"": "", "a": "11:", "b": "22:"}
# The penalty is too small to change a token, but its sequence must be replayed or started again.
OPTIONS = [{}, {}, {"presence_penalty": 1e-6}]
RESTARTED = "the engine was restarted in"
HANG_SECONDS = 600


def expected_tokens(tiny, engine):
    expected = {}
    for prompt, name in itertools.product(PROMPTS, ALPHAS):
        if engine == "scripted":  # it echoes, after the adapter's lora_alpha
            tokens = list(f"{ALPHAS[name]}{prompt}".encode() * TOKENS)[:TOKENS]
        else:
            adapter = getattr(tiny, name, None)
            tokens = models.reference(tiny.base, prompt, TOKENS, adapter, min_new_tokens=TOKENS)
        expected[prompt, name] = tokens
    return expected


def footprint(server):
    family = [server.worker(), *server.worker().children(recursive=True)]
    processes = list(filter(is_running, family))
    return {
        "MB": round(sum(process.memory_info().rss for process in processes) / 1e6),
        "processes": len(family),  # with zombies
        "threads": sum(process.num_threads() for process in processes),
        "files": sum(process.num_fds() for process in processes),
    }


class Load:
    def __init__(self, server, session, expected):
        self.server, self.session, self.expected = server, session, expected
        self.random, self.answers, self.kills = random.Random(0), 0, 0

    async def ask(self, **script):
        prompt, adapter = self.random.choice(list(self.expected))
        streams, options = self.random.random() < 0.5, dict(self.random.choice(OPTIONS))
        if self.server.engine == "scripted":
            options.update(ignore_eos=True, custom_data={"pause": 0.005, **script})
        else:
            options.update(min_tokens=TOKENS)
        body = lmi(prompt, TOKENS, streams, adapter_id=adapter, **options)
        async with self.session.post("/invocations", json=body) as response:
            if streams and not script and self.random.random() < 0.1:
                return response.close()  # the caller leaves
            records = parse_lines((await response.text()).splitlines())
        assert response.status == 200 and "error" not in records[-1], records[-1]
        details = records[-1]["details"]
        tokens = [record["token"] for record in records] if streams else details["tokens"]
        assert [token["id"] for token in tokens] == self.expected[prompt, adapter]
        assert details["generated_tokens"] == TOKENS
        self.answers += 1

    async def kill(self):
        """Return once another engine is up."""
        await asyncio.sleep(self.random.uniform(0, 0.2))
        self.kills += 1
        if self.server.engine == "scripted":
            await self.ask(die_at=self.random.randrange(TOKENS), once=True)
        else:
            engine_processes(self.server)[0].kill()
        while self.server.log.count(RESTARTED) < self.kills:
            await asyncio.sleep(0.05)

    async def round(self):
        """Kill once or twice. A request that met three deaths might be blamed for them."""

        async def kill():
            for _ in range(self.random.choice([1, 1, 2])):
                await self.kill()

        async def client():
            while not killing.done():
                await self.ask()

        killing = asyncio.create_task(kill())
        await asyncio.gather(killing, *(client() for _ in range(CLIENTS)))


@pytest.mark.timeout(0)
@pytest.mark.parametrize(
    "where",
    [
        deployment("native", "async", "scripted"),
        deployment("djl", "async", "scripted"),
        deployment("djl", "rolling", "scripted"),
        deployment("native", "async", "vllm"),
    ],
)
async def test_no_answer_is_wrong_none_hangs_and_nothing_leaks(tiny, tmp_path, where, capsys):
    engine, sizes = where[-1], []
    expected = expected_tokens(tiny, engine)
    with new_server(tiny, tmp_path, *where, logits_processors=None) as server:
        worker, connector = server.worker(), aiohttp.TCPConnector(force_close=True)
        async with aiohttp.ClientSession(
            server.url, connector=connector, timeout=aiohttp.ClientTimeout()
        ) as session:
            load = Load(server, session, expected)
            for quarter in range(1, 5):
                while load.kills < KILLS[engine] * SCALE * quarter / 4:
                    await asyncio.wait_for(load.round(), HANG_SECONDS)
                sizes.append(footprint(server))
                with capsys.disabled():
                    print(f"\n{where}: {load.kills} kills, {load.answers} answers, {sizes[-1]}")
        assert server.worker() == worker and "resumed after a restart" in server.log
    first, last = sizes[0], sizes[-1]
    assert last["MB"] < 1.05 * first["MB"] and last["processes"] == first["processes"]
    # A connection may be closing, and a pool may have started a thread.
    assert last["files"] <= first["files"] + 2 and last["threads"] <= first["threads"] + 4

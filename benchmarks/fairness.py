"""What a quiet tenant waits, what greedy ones get, and what the scheduler costs a lone one."""

import functools
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.load import Json, drive, words
from benchmarks.results import Figures, alternate, publish, spread, summarise
from benchmarks.vllm_servers import OPTIONS
from tests.support import models
from tests.support.servers import Server, all_ready, vllm_serve, write_model_dir

BATCH, FLOOD, TOKENS = 16, 6, 96
LONG_TOKENS = 448
ENGINES = {"torch": "torch", "vllm": "vLLM"}
WEIGHTS = {"gold": 3, "plain": 1}
SHARE_SECONDS = 12
PATH = "/v1/completions"


def _body(seed: int, tokens: int = TOKENS) -> Json:
    prompt = f"{seed:04} {words(10, seed)}"[:31]
    return {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}


def _ask(server: Server, tenant: str, body: Json) -> int:
    response = server.http.post(PATH, json=body, headers={"X-Tenant": tenant})
    return int(response.json()["usage"]["total_tokens"])


def _flood(server: Server, batches: int = FLOOD, tokens: int = TOKENS) -> float:
    """Send several batches of requests at once, and return the seconds that they took."""
    bodies = [_body(seed, tokens) for seed in range(batches * BATCH)]
    return drive(server.port, bodies, 999, PATH).seconds


def _throughput(server: Server) -> Figures:
    return {"tokens_per_second": FLOOD * BATCH * TOKENS / _flood(server)}


def _quiet_wait(server: Server, batches: int = FLOOD, tokens: int = TOKENS) -> Figures:
    """Time a quiet tenant's one token behind a flood, in units of one of its sequences' time."""
    batch_seconds, waits = _flood(server, batches, tokens) / batches, []
    with ThreadPoolExecutor(1) as pool:
        for _ in range(3):
            flood = pool.submit(_flood, server, batches, tokens)
            time.sleep(batch_seconds / 4)
            began = time.perf_counter()
            _ask(server, "quiet", _body(0, 1))
            waits.append((time.perf_counter() - began) / batch_seconds)
            flood.result()
    return spread(waits)


def _wait_behind_long(server: Server) -> Figures:
    """Long sequences hold every place, and as many again wait in the engine's queue."""
    return _quiet_wait(server, 2, LONG_TOKENS)


def _share(server: Server) -> float:
    """Return the tokens of one greedy tenant over another's, whose requests are half as long."""
    tokens: Counter[str] = Counter()
    start = time.monotonic() + SHARE_SECONDS / 4  # once both have filled their queues

    def client(tenant: str, length: int, seed: int) -> None:
        while time.monotonic() < start + SHARE_SECONDS:
            count = _ask(server, tenant, _body(seed, length))
            if start < time.monotonic() < start + SHARE_SECONDS:
                tokens[tenant] += count

    kinds = [("gold", TOKENS // 2), ("plain", TOKENS // 4)] * 2 * BATCH
    with ThreadPoolExecutor(len(kinds)) as pool:
        for future in [pool.submit(client, *kind, seed) for seed, kind in enumerate(kinds)]:
            future.result()
    return tokens["gold"] / tokens["plain"]


def _slotwise(folder: Path, model: Path, engine: str, **switches: bool) -> Server:
    options = dict(OPTIONS) if engine == "vllm" else {}
    weights = ",".join(f"{name}={weight}" for name, weight in WEIGHTS.items())
    options.update(tenant_header="X-Tenant", tenant_weights=weights, **switches)
    folder = folder / f"{engine}-{all(switches.values())}"
    write_model_dir(
        folder, "async", model_id=model, llm_engine=engine, max_num_seqs=BATCH, **options
    )
    return Server(folder, "native")


def _pairs(
    folder: Path, model: Path, without: str, **options: bool
) -> tuple[dict[str, Server], dict[str, str]]:
    """Start each engine with `options` and with the defaults. Also name each one's baseline."""
    servers, baselines = {}, {}
    for engine, label in ENGINES.items():
        usual, baseline = f"Slotwise on {label}", f"Slotwise on {label}, {without}"
        servers[baseline] = _slotwise(folder, model, engine, **options)
        servers[usual] = _slotwise(folder, model, engine)
        baselines.update({baseline: baseline, usual: baseline})
    return servers, baselines


def run(folder: Path, rounds: int) -> None:
    model = models.build(folder / "tiny")
    servers, baselines = _pairs(folder, model, "no scheduler", fair_scheduling=False)
    flags = ("--max-num-seqs", str(BATCH), "--disable-uvicorn-access-log")
    servers["vllm serve"] = vllm_serve(model, folder, *flags)
    baselines["vllm serve"] = baselines["Slotwise on vLLM"]
    with all_ready(servers.values()):
        contenders = {name: functools.partial(_throughput, s) for name, s in servers.items()}
        alternate(contenders, 1)  # to warm up
        rows = summarise(alternate(contenders, rounds), "tokens_per_second", baselines)
        for name, server in servers.items():
            rows[name]["quiet_wait_in_batches"] = _quiet_wait(server)
            rows[name]["quiet_wait_behind_long"] = _wait_behind_long(server)
            rows[name]["share"] = _share(server)
            print(name, rows[name], flush=True)
    publish(
        "fairness", "One tenant's tokens a second, over the same with no scheduler", rows, rounds
    )


def pausing(folder: Path, rounds: int) -> None:
    """Measure the wait behind long sequences alone, with pausing on and off."""
    model = models.build(folder / "tiny")
    servers, baselines = _pairs(folder, model, "no pausing", pause_sequences=False)
    with all_ready(servers.values()):
        waits = {name: _wait_behind_long(server) for name, server in servers.items()}
        contenders = {name: functools.partial(_throughput, s) for name, s in servers.items()}
        rows = summarise(alternate(contenders, rounds), "tokens_per_second", baselines)
    for name, wait in waits.items():
        rows[name]["quiet_wait_behind_long"] = wait
        print(name, "waits", wait)
    publish("pausing", "One tenant's tokens a second, over the same with no pausing", rows, rounds)

"""How cost and memory grow with slots, length and age, on the stand-in engine under real DJL."""

import base64
import functools
import socket
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.handler_cost import body, cost, stand_in
from benchmarks.load import drive, request_bytes, words
from benchmarks.results import Figures, alternate, cpu_seconds, publish, spread, summarise
from tests.support.client import post, running
from tests.support.servers import MODES, Server


def _megabytes(server: Server) -> float:
    return float(server.worker().memory_info().rss / 1e6)


def _cpu_percent(server: Server, seconds: float = 10) -> Figures:
    processes = {"worker": server.worker(), "jvm": server.process}
    before = {name: cpu_seconds(process) for name, process in processes.items()}
    time.sleep(seconds)
    return {name: (cpu_seconds(p) - before[name]) / seconds * 100 for name, p in processes.items()}


def _misbehave(server: Server, count: int) -> None:
    """Send requests that are bad, aborted or abandoned, in turn."""
    for index in range(count):
        if index % 3 == 0:
            assert post(server, {"inputs": "hi", f"typo{index}": 1}).status == 400
        elif index % 3 == 1:
            name = uuid.uuid4().hex
            with running(server, {**body(index, 4000), "request_id": name}) as read:
                post(server, {"abort": name})
                assert read()[-1]["code"] == 499
        else:
            with socket.create_connection(("127.0.0.1", server.port)) as connection:
                connection.sendall(request_bytes(body(index, 8)))


def _ageing(server: Server) -> list[float]:
    """Return the worker's memory after each 10,000 requests, a tenth of which misbehave."""
    sizes = []
    for _ in range(5):
        with ThreadPoolExecutor(10) as pool:
            trouble = [pool.submit(_misbehave, server, 100) for _ in range(10)]
            drive(server.port, [body(seed, 4) for seed in range(9000)], 128)
            for future in trouble:
                future.result()
        sizes.append(round(_megabytes(server), 1))
    return sizes


def _longest_gaps(server: Server) -> Figures:
    """Return the longest pause, in ms, of 32 streams while another request is admitted."""
    data = base64.b64encode(bytes(4096 * 4096 * 2)).decode()
    intruders = {
        "nothing": body(0, 1),
        "prompt_of_200000_words": {**body(0, 1), "inputs": words(200_000, 0)},
        "embeddings_of_34_mb": {
            "prompt_embeds": {"data": data, "shape": [4096, 4096], "dtype": "float16"},
            "max_tokens": 1,
        },
    }
    requests = {name: (request_bytes(intruder), b"200") for name, intruder in intruders.items()}
    # Refused by its first two bytes, so this pause is what DJL takes to carry the body.
    requests["as_large_but_unread"] = request_bytes(b"\x1f\x8b" + data.encode()), b"415"
    gaps = {}
    for name, (request, status) in requests.items():
        with ThreadPoolExecutor(1) as pool:
            streams = pool.submit(drive, server.port, [body(seed, 60) for seed in range(32)], 32)
            time.sleep(1)
            with socket.create_connection(("127.0.0.1", server.port)) as connection:
                connection.sendall(request)
                assert connection.recv(12).endswith(status)
            gaps[name] = streams.result().longest_gap * 1000
    return gaps


def _gaps(server: Server, rounds: int) -> dict[str, Figures]:
    seen = [_longest_gaps(server) for _ in range(2 * rounds + 1)]
    return {name: spread([one[name] for one in seen]) for name in seen[0]}


def run(folder: Path, rounds: int) -> None:
    with stand_in(folder / "paced", "slotwise", 999) as paced:
        loaded = _megabytes(paced)
        cost(paced, 256)
        facts = {"mb_at_start": loaded, "mb_added_by_256_slots": _megabytes(paced) - loaded}
        cases = {
            f"{slots} slots": functools.partial(cost, paced, slots, waves=1) for slots in (100, 999)
        }
        results = alternate(cases, rounds)
        idle, gaps = _cpu_percent(paced), {"rolling": _gaps(paced, rounds)}
        with ThreadPoolExecutor(1) as pool:
            pool.submit(post, paced, {**body(0), "custom_data": {"hang": 1}, "timeout": 13})
            time.sleep(1)
            waiting = _cpu_percent(paced)
    with stand_in(folder / "async", "slotwise", 999, llm_engine="torch", **MODES["async"]) as paced:
        gaps["async"] = _gaps(paced, rounds)
    baselines = dict.fromkeys(cases, "100 slots")
    with stand_in(folder / "quick", "slotwise", 256, 0.001, enable_abort="true") as quick:
        cost(quick, 64)
        for stream, kind in ((True, "streamed"), (False, "whole")):
            cases = {
                f"{tokens} tokens, {kind}": functools.partial(
                    cost, quick, 32, tokens, 4000 // tokens, stream
                )
                for tokens in (400, 4000)
            }
            results.update(alternate(cases, rounds))
            baselines.update(dict.fromkeys(cases, f"400 tokens, {kind}"))
        ageing = _ageing(quick)
    more = {
        "memory": {**facts, "mb_after_each_10000_requests": ageing},
        "cpu_percent": {"idle": idle, "one_waiting_slot": waiting},
        "longest_gap_ms": gaps,
    }
    print(more)
    rows = summarise(results, "worker_us_per_token", baselines)
    publish(
        "growth",
        "Worker CPU time a token, over the smaller case (lower is better)",
        rows,
        rounds,
        **more,
    )

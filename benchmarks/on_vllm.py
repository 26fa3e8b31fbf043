"""Tokens a second on real vLLM, over bare AsyncLLM doing the same work."""

import contextlib
import functools
import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.load import Json, drive, words
from benchmarks.results import Figures, alternate, cpu_seconds, publish, summarise
from tests.support import models
from tests.support.servers import VLLM_ON_CPU, Server, vllm_serve, write_model_dir

STREAMS, REQUESTS, TOKENS_OUT = 64, 192, 128
PROMPTS = [
    f"{seed:03} {words(20, seed)}"[:60] for seed in range(REQUESTS)
]  # 61 with the start token
OPTIONS = {name: value for name, value in VLLM_ON_CPU.items() if name != "llm_engine"}
# An LMI stream carries each token's logprob and an OpenAI one does not, so each has its baseline.
BARE = {"LMI": "Bare AsyncLLM with logprobs", "OpenAI": "Bare AsyncLLM"}

SPIN_SECONDS = 1.1  # vLLM's processes spin for a second after their last step
# DJL's Java takes about this many loads to be compiled, and until then costs twice as much.
WARM_UPS = {"djl": 8}


def bare_server(folder: Path, model: Path | str, threads: int = 1, **changes: object) -> Server:
    arguments = {
        **OPTIONS,
        "model": str(model),
        "dtype": "float32",
        "enforce_eager": True,
        **changes,
    }
    escaped = json.dumps(arguments).replace("{", "{{").replace("}", "}}")
    command = [sys.executable, "-m", "benchmarks.bare_vllm", "{port}", escaped]
    return Server(folder, "vllm", command=command, env={"OMP_NUM_THREADS": str(threads)})


def _with_cpu(server: Server, work: Callable[[], Figures]) -> Figures:
    time.sleep(SPIN_SECONDS)
    front = server.worker()
    processes = {"front": [front], "engine": front.children(recursive=True)}
    processes.update({"jvm": [server.process]} if server.host == "djl" else {})
    before = {name: sum(map(cpu_seconds, group)) for name, group in processes.items()}
    figures = work()
    for name, group in processes.items():
        used = sum(map(cpu_seconds, group)) - before[name]
        figures[f"{name}_us_per_token"] = used / (REQUESTS * TOKENS_OUT) * 1e6
    return figures


def _bare(server: Server, logprobs: int | None) -> Figures:
    job = {
        "prompts": PROMPTS,
        "lengths": [TOKENS_OUT] * REQUESTS,
        "streams": STREAMS,
        "logprobs": logprobs,
    }
    return dict(server.http.post("/load", json=job).json())


def _served(server: Server, schema: str) -> Figures:
    def body(prompt: str) -> Json:
        fixed = {"temperature": 0, "ignore_eos": True}
        if schema == "LMI":
            return {
                "inputs": prompt,
                "parameters": {"max_new_tokens": TOKENS_OUT, **fixed},
                "stream": True,
            }
        return {"prompt": prompt, "max_tokens": TOKENS_OUT, "stream": True, **fixed}

    path = "/invocations" if server.host == "djl" or schema == "LMI" else "/v1/completions"
    seen = drive(server.port, [body(prompt) for prompt in PROMPTS], STREAMS, path)
    return {
        "tokens_per_second": REQUESTS * TOKENS_OUT / seen.seconds,
        "ttft_ms": statistics.median(seen.first_bytes) * 1000,
    }


def _compare(
    name: str, title: str, bare: Server, servers: dict[str, tuple[Server, str]], rounds: int
) -> None:
    """`servers` gives each contender's server and the schemas that it is measured on."""
    work, baselines = {}, {}
    for schema, label in BARE.items():
        chosen = {
            f"{who}, {schema}": s for who, (s, schemas) in servers.items() if schema in schemas
        }
        if chosen:
            work[label] = bare, functools.partial(_bare, bare, 0 if schema == "LMI" else None)
            work.update(
                {who: (s, functools.partial(_served, s, schema)) for who, s in chosen.items()}
            )
            baselines.update(dict.fromkeys([label, *chosen], label))
    everyone = [bare, *(server for server, _ in servers.values())]
    with contextlib.ExitStack() as stack:
        for server in everyone:
            stack.push(server)
        for server in everyone:
            server.__enter__()
        for server in everyone:
            loads = [load for owner, load in work.values() if owner is server]
            for load in itertools.islice(itertools.cycle(loads), WARM_UPS.get(server.host, 2)):
                load()
        contenders = {who: functools.partial(_with_cpu, *pair) for who, pair in work.items()}
        results = alternate(contenders, rounds)
    publish(name, title, summarise(results, "tokens_per_second", baselines), rounds)


def _handler(folder: Path, model: Path, host: str, mode: str, **options: object) -> Server:
    settings = {
        **OPTIONS,
        "max_rolling_batch_size": STREAMS,
        "tensor_parallel_degree": 1,
        **options,
    }
    return Server(write_model_dir(folder, mode, model_id=model, **settings), host)


def under_djl(folder: Path, rounds: int) -> None:
    model, both = models.build(folder / "tiny"), "LMI OpenAI"
    ours = {"llm_engine": "vllm"}
    unshared = {**ours, "max_stream_delay": "0"}
    theirs = {"entryPoint": "tests.support.upstream", "rolling_batch": "vllm"}
    contenders = {
        "Slotwise rolling": ("rolling", ours, both),
        "Slotwise async": ("async", ours, both),
        "Slotwise rolling, a write a step": ("rolling", unshared, both),
        "Slotwise async, a write a step": ("async", unshared, both),
        "DJL's rolling handler": ("rolling", theirs, "LMI"),
        "DJL's async handler": ("async", {"entryPoint": "benchmarks.upstream_async"}, both),
    }
    servers = {
        who: (_handler(folder / str(number), model, "djl", mode, **options), schemas)
        for number, (who, (mode, options, schemas)) in enumerate(contenders.items())
    }
    bare = bare_server(folder, model, max_num_seqs=STREAMS)
    _compare("djl", "Under DJL: tokens a second over bare AsyncLLM", bare, servers, rounds)


def native(folder: Path, rounds: int) -> None:
    model = models.build(folder / "tiny")
    flags = ("--max-num-seqs", str(STREAMS), "--disable-uvicorn-access-log")
    ours = functools.partial(_handler, model=model, host="native", mode="async", llm_engine="vllm")
    servers = {
        "Slotwise native": (ours(folder / "n"), "OpenAI"),
        "Slotwise native, a write a step": (ours(folder / "u", max_stream_delay=0), "OpenAI"),
        "vllm serve": (vllm_serve(model, folder, *flags), "OpenAI"),
    }
    bare = bare_server(folder, model, max_num_seqs=STREAMS)
    _compare("native", "Without DJL: tokens a second over bare AsyncLLM", bare, servers, rounds)

"""The CPU time that the Python worker spends on a token, under real DJL in rolling mode."""

import functools
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from benchmarks.load import Json, drive, words
from benchmarks.results import Figures, alternate, cpu_seconds, publish, summarise
from tests.support.models import SMOL
from tests.support.servers import Server, all_ready, write_model_dir


def smol() -> str:
    return snapshot_download(SMOL, allow_patterns=["*.json", "*.safetensors", "*.txt"])


def stand_in(
    folder: Path,
    handler: str,
    slots: int,
    step_seconds: float = 0.04,
    **options: Any,
) -> Server:
    """Serve a handler on the stand-in engine."""
    if handler == "slotwise":
        options["max_stream_delay"] = 0  # a write for every step, as the others make
    model_dir = write_model_dir(
        folder,
        entryPoint="benchmarks.stand_in",
        model_id=smol(),
        max_rolling_batch_size=slots,
        tensor_parallel_degree=1,
        **{"rolling_batch": "vllm" if handler == "djl" else "torch", **options},
    )
    variables = {"BENCH_HANDLER": handler, "BENCH_STEP_SECONDS": str(step_seconds)}
    return Server(model_dir, "djl", env=variables)


def body(seed: int, tokens: int = 128, stream: bool = True) -> Json:
    return {"inputs": words(200, seed), "parameters": {"max_new_tokens": tokens}, "stream": stream}


def cost(
    server: Server, streams: int, tokens: int = 128, waves: int = 2, stream: bool = True
) -> Figures:
    bodies = [body(seed, tokens, stream) for seed in range(streams * waves)]
    processes = {"worker_us_per_token": server.worker(), "jvm_us_per_token": server.process}
    before = {name: cpu_seconds(process) for name, process in processes.items()}
    seen, total = drive(server.port, bodies, streams), len(bodies) * tokens
    if stream and sum(reply.count(b'{"token"') for reply in seen.replies) < 0.99 * total:
        raise RuntimeError("tokens are missing from the replies")
    return {name: (cpu_seconds(p) - before[name]) / total * 1e6 for name, p in processes.items()}


def run(folder: Path, rounds: int) -> None:
    names = {"DJL's handler": "djl", "Constant bytes": "constant", "Slotwise": "slotwise"}
    starting = {name: stand_in(folder / kind, kind, 256) for name, kind in names.items()}
    with all_ready(starting.values()):
        for server in starting.values():
            cost(server, 256, waves=1)  # to warm up
        results = alternate(
            {n: functools.partial(cost, s, 256) for n, s in starting.items()}, rounds
        )
    figure = "worker_us_per_token"
    rows = summarise(results, figure, dict.fromkeys(starting, "DJL's handler"))
    publish(
        "handler", "Worker CPU time a token, over DJL's handler (lower is better)", rows, rounds
    )

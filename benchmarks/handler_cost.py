"""The CPU time that the Python worker spends on a token, under real DJL in rolling mode."""

import functools
import io
import os
import subprocess
import tarfile
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from benchmarks.load import Json, drive, words
from benchmarks.results import Figures, alternate, cpu_seconds, publish, ratio, summarise
from tests.support.models import SMOL
from tests.support.servers import Server, all_ready, write_model_dir

RELEASED = "40a91a6"
_AS_RELEASED = "Slotwise, as released"


def smol() -> str:
    return snapshot_download(SMOL, allow_patterns=["*.json", "*.safetensors", "*.txt"])


def stand_in(
    folder: Path,
    handler: str,
    slots: int,
    step_seconds: float = 0.04,
    checkout: Path | None = None,
    **options: Any,
) -> Server:
    """Serve this working tree, or another `checkout`, on the stand-in engine."""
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
    if checkout:
        variables["PYTHONPATH"] = f"{checkout}{os.pathsep}{checkout / 'handlers'}"
    return Server(model_dir, "djl", env=variables)


def check_out(commit: str, folder: Path) -> Path:
    archive = subprocess.run(["git", "archive", commit], check=True, capture_output=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return folder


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
    checkout = check_out(RELEASED, folder / "checkout")
    starting = {name: stand_in(folder / kind, kind, 256) for name, kind in names.items()}
    starting[_AS_RELEASED] = stand_in(folder / "released", "slotwise", 256, checkout=checkout)
    with all_ready(starting.values()):
        for server in starting.values():
            cost(server, 256, waves=1)  # to warm up
        results = alternate(
            {n: functools.partial(cost, s, 256) for n, s in starting.items()}, rounds
        )
    figure = "worker_us_per_token"
    rows = summarise(results, figure, dict.fromkeys(starting, "DJL's handler"))
    over_released = ratio(results, "Slotwise", _AS_RELEASED, figure)["median"]
    print(f"This tree takes {over_released:.2f} times the CPU of {RELEASED}.")
    publish(
        "handler", "Worker CPU time a token, over DJL's handler (lower is better)", rows, rounds
    )

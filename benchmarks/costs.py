"""Whether a request's time and memory are linear in each bounded size, at ten times the usual."""

import asyncio
import functools
import gc
import itertools
import json
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.load import Json
from benchmarks.results import Figures, alternate, publish, summarise
from slotwise.admission.constraint_guard import ConstraintGuard
from slotwise.common.logs import log
from tests.support import models
from tests.support.local import Local, serving
from tests.support.servers import write_model_dir

# The verdicts on a constraint and on a small chat's shape are remembered, so each must be new.
_NEW = itertools.count()


def _schema(size: int) -> Json:
    properties = {f"p{next(_NEW)}": {"type": "integer"} for _ in range(size)}
    return {"type": "object", "properties": properties, "required": list(properties)}


def _chat(size: int) -> Json:
    return {
        "messages": [{"role": "user", "content": "a"}] * size,
        "chat_template_kwargs": {"serial": next(_NEW)},
        "truncate_prompt_tokens": 8,
        "max_tokens": 1,
    }


# For each: its usual size, and the requests of a size.
CASES: dict[str, tuple[int, Callable[[int], list[Json]]]] = {
    "JSON values": (100_000, lambda n: [{"inputs": "a", "metadata": [{"a": [1] * 8}] * (n // 10)}]),
    "logprobs in a reply": (
        20_000,
        lambda n: [{"prompt": "a" * 250, "max_tokens": 250, "logprobs": 19, "n": n // 5000}],
    ),
    "pending sequences": (1000, lambda n: [{"prompt": "abc", "n": 10}] * (n // 10)),
    "messages": (500, lambda n: [_chat(n)]),
    "properties of a schema": (50, lambda n: [{"inputs": "a", "guided_json": _schema(n)}]),
}


async def _ask(local: Local, bodies: list[bytes]) -> float:
    began = time.perf_counter()
    for answer in await asyncio.gather(*map(local.ask, bodies)):
        assert answer.status == 200, answer
    return time.perf_counter() - began


def _measure(loop: Any, local: Local, make: Callable[[int], list[Json]], size: int) -> Figures:
    """Memory is measured in a run of its own, since tracing slows Python down."""
    timed, traced = ([json.dumps(body).encode() for body in make(size)] for _ in range(2))
    seconds = loop.run_until_complete(_ask(local, timed))
    local.engine.sequences.clear()
    tracemalloc.start()
    loop.run_until_complete(_ask(local, traced))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return {"milliseconds": 1000 * seconds, "megabytes": peak / 1e6}


def run(folder: Path, rounds: int) -> None:
    options = {"llm_engine": "torch", "unknown_parameters": "warn"}
    model_dir = write_model_dir(
        folder / "m", "async", model_id=models.build(folder / "b"), **options
    )
    loop, context = asyncio.new_event_loop(), serving(model_dir)
    local = loop.run_until_complete(context.__aenter__())
    local.service._constraints = ConstraintGuard(["llguidance"])
    log.disabled = True
    gc.collect()
    gc.freeze()  # as a real server does, or each full collection would walk all of torch
    contenders, baselines = {}, {}
    for name, (usual, make) in CASES.items():
        for size in (usual, 10 * usual):
            contenders[f"{size:,} {name}"] = functools.partial(_measure, loop, local, make, size)
            baselines[f"{size:,} {name}"] = f"{usual:,} {name}"
    try:
        alternate(contenders, 1)  # to warm up
        rows = summarise(alternate(contenders, rounds), "milliseconds", baselines)
    finally:
        loop.run_until_complete(context.__aexit__(None, None, None))
    publish("costs", "A request's time, over that at a tenth of the size", rows, rounds)

"""Whether the service's time and memory are linear in the number of pending sequences."""

import asyncio
import functools
import gc
import json
import time
import tracemalloc
from pathlib import Path

from benchmarks.results import Figures, alternate, publish, summarise
from slotwise.common.logs import log
from tests.support import models
from tests.support.local import Local, serving
from tests.support.servers import write_model_dir

SIZES = (1000, 10_000)
_SEQUENCES_A_REQUEST = 10
_BODY = json.dumps({"prompt": "abc", "n": _SEQUENCES_A_REQUEST}).encode()


async def _ask(local: Local, sequences: int) -> float:
    bodies = [_BODY] * (sequences // _SEQUENCES_A_REQUEST)
    began = time.perf_counter()
    for answer in await asyncio.gather(*map(local.ask, bodies)):
        assert answer.status == 200, answer
    return time.perf_counter() - began


def _measure(loop: asyncio.AbstractEventLoop, local: Local, sequences: int) -> Figures:
    """Memory is measured in a run of its own, since tracing slows Python down."""
    seconds = loop.run_until_complete(_ask(local, sequences))
    local.engine.sequences.clear()
    tracemalloc.start()
    loop.run_until_complete(_ask(local, sequences))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return {"milliseconds": 1000 * seconds, "megabytes": peak / 1e6}


def run(folder: Path, rounds: int) -> None:
    model = models.build(folder / "base")
    model_dir = write_model_dir(folder / "model", "async", model_id=model, llm_engine="torch")
    loop, context = asyncio.new_event_loop(), serving(model_dir)
    local = loop.run_until_complete(context.__aenter__())
    log.disabled = True
    gc.collect()
    gc.freeze()  # as a real server does, or each full collection would walk all of torch
    contenders = {
        f"{size:,} pending sequences": functools.partial(_measure, loop, local, size)
        for size in SIZES
    }
    baselines = dict.fromkeys(contenders, next(iter(contenders)))
    try:
        alternate(contenders, 1)  # to warm up
        rows = summarise(alternate(contenders, rounds), "milliseconds", baselines)
    finally:
        loop.run_until_complete(context.__aexit__(None, None, None))
    publish("costs", "A request's time, over that at a tenth of the size", rows, rounds)

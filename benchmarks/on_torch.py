"""The torch engine beside transformers' own ways to batch, and vLLM on the same CPU."""

import functools
import os
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks import vllm_servers
from benchmarks.handler_cost import smol
from benchmarks.load import drive, words
from benchmarks.results import Figures, alternate, publish, summarise
from tests.support.servers import Server, write_model_dir

STREAMS = 16
_chance = random.Random(0)
Work = list[tuple[str, int]]
MIXED: Work = [(words(_chance.randint(8, 64), seed), _chance.randint(8, 96)) for seed in range(32)]
ALONE: Work = [(words(32, 0), 64)]


def _rate(work: Work, function: Callable[[Work], object]) -> Figures:
    began = time.perf_counter()
    function(work)
    return {"tokens_per_second": sum(length for _, length in work) / (time.perf_counter() - began)}


def _static(model: Any, tokenizer: Any, work: Work) -> None:
    for start in range(0, len(work), STREAMS):
        prompts, lengths = zip(*work[start : start + STREAMS], strict=True)
        inputs = tokenizer(list(prompts), return_tensors="pt", padding=True, padding_side="left")
        model.generate(
            **inputs, do_sample=False, min_new_tokens=max(lengths), max_new_tokens=max(lengths)
        )


def _continuous(model: Any, tokenizer: Any, work: Work) -> None:
    generation = transformers.GenerationConfig(do_sample=False, eos_token_id=-1, max_new_tokens=96)
    sizes = transformers.ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=256)
    with model.continuous_batching_context_manager(
        generation, continuous_batching_config=sizes
    ) as manager:
        waiting = list(work)
        for finished in range(len(work)):
            while waiting and len(work) - len(waiting) - finished < STREAMS:
                prompt, length = waiting.pop(0)
                manager.add_request(tokenizer.encode(prompt), max_new_tokens=length)
            result = manager.get_result(timeout=300)
            if result is None or result.error:
                raise RuntimeError(f"continuous batching failed: {result and result.error}")


def _slotwise(server: Server, work: Work) -> None:
    fixed = {"ignore_eos": True, "do_sample": False, "stream": True}
    drive(server.port, [{"inputs": p, "max_tokens": n, **fixed} for p, n in work], STREAMS)


def _vllm(server: Server, work: Work) -> None:
    prompts, lengths = zip(*work, strict=True)
    job = {"prompts": prompts, "lengths": lengths, "streams": STREAMS, "logprobs": None}
    server.http.post("/load", json=job, timeout=600).raise_for_status()


def run(folder: Path, rounds: int) -> None:
    path, cores = smol(), os.cpu_count() or 1
    torch.set_num_threads(cores)
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    first, second = (
        transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32) for _ in "12"
    )
    model_dir = write_model_dir(folder, model_id=path, rolling_batch="torch", max_model_len=512)
    limits = {"max_num_seqs": STREAMS, "kv_cache_memory_bytes": 512 << 20}
    limits.update(max_model_len=512, max_num_batched_tokens=512)
    with (
        Server(model_dir, "native", env={"OMP_NUM_THREADS": str(cores)}) as ours,
        vllm_servers.bare(folder, path, cores, **limits) as vllm,
    ):
        generate, slotwise = (
            functools.partial(_static, first, tokenizer),
            functools.partial(_slotwise, ours),
        )
        cases = {
            "generate, static batches": (MIXED, generate),
            "transformers' continuous batching": (
                MIXED,
                functools.partial(_continuous, second, tokenizer),
            ),
            "vLLM on CPU": (MIXED, functools.partial(_vllm, vllm)),
            "Slotwise, 16 streams": (MIXED, slotwise),
            "generate, one stream": (ALONE, generate),
            "Slotwise, one stream": (ALONE, slotwise),
        }
        for _, function in cases.values():
            function([(prompt, 4) for prompt, _ in MIXED[:4]])
        results = alternate(
            {name: functools.partial(_rate, *case) for name, case in cases.items()}, rounds
        )
    baselines = {
        n: "generate, one stream" if "one stream" in n else "generate, static batches"
        for n in cases
    }
    rows = summarise(results, "tokens_per_second", baselines)
    publish(
        "torch", "SmolLM2-135M on a CPU: tokens a second over transformers' generate", rows, rounds
    )

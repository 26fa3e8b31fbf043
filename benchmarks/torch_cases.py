"""The torch engine on a chat's second turn, beside a long row, sampling, and on a busy machine."""

import functools
import os
import subprocess
import sys
import time
import uuid
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.handler_cost import smol
from benchmarks.load import Json, drive, words
from benchmarks.results import Figures, alternate, publish, summarise
from tests.support.servers import Server, write_model_dir

SAMPLED_STREAMS, SAMPLED_TOKENS = 32, 24
_SAMPLING = {"do_sample": True, "temperature": 0.8, "top_p": 0.9, "top_k": 50}
_SAMPLED_PROMPTS = [words(8, seed) for seed in range(SAMPLED_STREAMS)]
_BUSY_LOOP = "import time\nend = time.time() + 120\nwhile time.time() < end: pass"


def _stream(prompt: str, tokens: int, **more: Any) -> Json:
    return {"inputs": prompt, "max_tokens": tokens, "ignore_eos": True, "stream": True, **more}


def _seconds(server: Server, bodies: list[Json]) -> Figures:
    return {"seconds": drive(server.port, bodies, len(bodies)).seconds}


class _Chat:
    """Two turns, timed to their first token. A new salt makes each first turn cold."""

    def __init__(self, server: Server) -> None:
        self._server, self._salt = server, ""
        self._first = [{"role": "user", "content": f"Summarise this: {words(965, 0)}"}]
        answer = self._ask(self._first, 24)["choices"][0]["message"]["content"]
        question = {"role": "user", "content": "Thank you. Now say that again, but in one line."}
        self._second = [*self._first, {"role": "assistant", "content": answer}, question]
        warm = self._ask(self._second, 24)
        self._salt = "cold"
        if warm["choices"] != self._ask(self._second, 24)["choices"]:
            raise RuntimeError("the second turn differs from the same chat without the cache")

    def _ask(self, messages: list[Json], tokens: int) -> Json:
        body = {"messages": messages, "max_tokens": tokens, "temperature": 0}
        body.update({"cache_salt": self._salt} if self._salt else {})
        return dict(self._server.http.post("/v1/chat/completions", json=body).json())

    def _timed(self, messages: list[Json]) -> Figures:
        began = time.perf_counter()
        usage = self._ask(messages, 1)["usage"]
        return {
            "seconds": time.perf_counter() - began,
            "prompt_tokens": usage["prompt_tokens"],
            "cached_tokens": usage.get("prompt_tokens_details", {}).get("cached_tokens", 0),
        }

    def turns(self) -> tuple[Figures, Figures]:
        self._salt = uuid.uuid4().hex
        first = self._timed(self._first)
        self._ask(self._first, 24)
        return first, self._timed(self._second)


def _beside_other_work(server: Server, bodies: list[Json]) -> Figures:
    """One core in two is kept busy by other processes."""
    count = max((os.cpu_count() or 2) // 2, 1)
    others = [subprocess.Popen([sys.executable, "-c", _BUSY_LOOP]) for _ in range(count)]
    try:
        return _seconds(server, bodies)
    finally:
        for process in others:
            process.kill()
            process.wait()
        _seconds(server, [_stream("Settle", 12)])  # for the engine to take the cores back


def _generate(model: Any, inputs: Any) -> Figures:
    began, length = time.perf_counter(), SAMPLED_TOKENS
    model.generate(**inputs, **_SAMPLING, min_new_tokens=length, max_new_tokens=length).cpu()
    return {"seconds": time.perf_counter() - began}


def run(folder: Path, rounds: int) -> None:
    path, cores = smol(), os.cpu_count() or 1
    torch.set_num_threads(cores)
    device, dtype = ("cuda", "auto") if torch.cuda.is_available() else ("cpu", "float32")
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=dtype)
    tokenizer = transformers.AutoTokenizer.from_pretrained(path, padding_side="left")
    inputs = tokenizer(_SAMPLED_PROMPTS, return_tensors="pt", padding=True).to(device)
    short = [_stream(words(16, seed), 48) for seed in range(16)]
    with_long = [_stream(words(1500, 0), 48), *short[1:]]
    sampled = [_stream(prompt, SAMPLED_TOKENS, **_SAMPLING) for prompt in _SAMPLED_PROMPTS]
    alone = [_stream(words(16, 0), 64)]
    model_dir = write_model_dir(folder, model_id=path, rolling_batch="torch")
    with Server(model_dir, "native", env={"OMP_NUM_THREADS": str(cores)}) as server:
        chat = _Chat(server)
        # In each pair the first is the baseline.
        contenders = {
            "16 short rows": functools.partial(_seconds, server, short),
            "15 short rows and a long one": functools.partial(_seconds, server, with_long),
            "generate, 32 sampled streams": functools.partial(_generate, model.to(device), inputs),
            "Slotwise, 32 sampled streams": functools.partial(_seconds, server, sampled),
            "One stream": functools.partial(_seconds, server, alone),
            "One stream beside other work": functools.partial(_beside_other_work, server, alone),
        }
        alternate(contenders, 1)  # which also caches the long row's prompt
        results = alternate(contenders, rounds)
        first, second = zip(*(chat.turns() for _ in range(rounds)), strict=True)
    results.update({"A chat's first turn": list(first), "Its second turn": list(second)})
    names = list(results)
    baselines = {name: names[index - index % 2] for index, name in enumerate(names)}
    title = "The torch engine: time over the row above it (lower is better)"
    publish("torch_cases", title, summarise(results, "seconds", baselines), rounds, device=device)

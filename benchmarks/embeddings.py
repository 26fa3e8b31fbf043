"""Texts a second at mixed lengths, beside `vllm serve` and sentence-transformers."""

import functools
import os
import random
import time
from pathlib import Path
from typing import Any

from benchmarks.load import drive, words
from benchmarks.results import Figures, alternate, publish, summarise
from tests.support import models
from tests.support.servers import POOLING_ON_CPU, Server, all_ready, vllm_serve, write_model_dir

TEXTS_A_REQUEST, CLIENTS, BATCH_TOKENS = 32, 8, 2048
_LENGTHS = random.Random(0).choices([4, 8, 16, 32, 64, 128, 200], [3, 4, 4, 3, 3, 2, 1], k=256)
TEXTS = [words(length + seed % 7, seed) for seed, length in enumerate(_LENGTHS)]
ENCODE, VLLM_SERVE = "sentence-transformers' encode", "vllm serve"


def _served(server: Server) -> Figures:
    bodies = [
        {"input": TEXTS[start : start + TEXTS_A_REQUEST], "encoding_format": "base64"}
        for start in range(0, len(TEXTS), TEXTS_A_REQUEST)
    ]
    seen = drive(server.port, bodies, CLIENTS, "/v1/embeddings")
    return {"texts_per_second": len(TEXTS) / seen.seconds}


def _encoded(model: Any) -> Figures:
    """It gets every text in one call, so that it can sort them all by length."""
    began = time.perf_counter()
    model.encode(TEXTS)
    return {"texts_per_second": len(TEXTS) / (time.perf_counter() - began)}


def run(folder: Path, rounds: int) -> None:
    from sentence_transformers import SentenceTransformer

    def slotwise(engine: str, env: dict[str, str], **options: Any) -> Server:
        options.update(llm_engine=engine, task="text-embedding", model_id=models.MINILM)
        return Server(write_model_dir(folder / engine, "async", **options), "native", env=env)

    flags = ["--max-model-len=256", f"--max-num-batched-tokens={BATCH_TOKENS}"]
    flags += ["--max-num-seqs=256", "--disable-uvicorn-access-log"]
    on_vllm = {**POOLING_ON_CPU, "max_num_batched_tokens": BATCH_TOKENS}
    servers = {
        "Slotwise on torch": slotwise("torch", {"OMP_NUM_THREADS": str(os.cpu_count())}),
        VLLM_SERVE: vllm_serve(models.MINILM, folder, *flags),
        "Slotwise on vLLM": slotwise("vllm", {}, **on_vllm),
    }
    model = SentenceTransformer(models.MINILM, device="cpu")
    contenders = {ENCODE: functools.partial(_encoded, model)}
    contenders.update({name: functools.partial(_served, each) for name, each in servers.items()})
    baselines = {name: VLLM_SERVE if "vllm" in name.lower() else ENCODE for name in contenders}
    with all_ready(servers.values()):
        alternate(contenders, 1)  # to warm up
        rows = summarise(alternate(contenders, rounds), "texts_per_second", baselines)
    publish("embeddings", "Texts a second, over the engine's usual server or library", rows, rounds)

"""Real engines in this process, on a model whose vocabulary is larger than any sampler's table."""

import contextlib
import json
import os
import types

import pytest

from tests.support import models, trtllm
from tests.support.local import serving_for_real
from tests.support.servers import VLLM_ON_CPU, write_model_dir

VOCABULARY = 2048
ON_GPU_RUNNER = os.environ.get("VLLM_USE_V2_MODEL_RUNNER") == "1"
# How far a logprob may be from the reference, which is in float32.
ROUNDING = 5e-3 if VLLM_ON_CPU["dtype"] == "fp32" else 0.1
OPTIONS = {
    "torch": {"llm_engine": "torch", "dtype": "fp32"},
    "vllm": {**VLLM_ON_CPU, "max_rolling_batch_size": 16},
    "trtllm": trtllm.OPTIONS,
}
ENGINES = [
    pytest.param("torch", marks=pytest.mark.slow),
    pytest.param("vllm", marks=[pytest.mark.vllm, pytest.mark.gpu_runner]),
]
REAL_TRTLLM = [pytest.param("trtllm", marks=pytest.mark.trtllm)] if trtllm.REAL else []


def build_wide(folder):
    """Build the model, two usual adapters, and one on the embedding and lm_head."""
    base = models.build(folder / "base", vocab_size=VOCABULARY)
    on_head = ["q_proj", "embed_tokens", "lm_head"]
    adapters = {
        "a": models.build_adapter(base, folder / "a", 11),
        "b": models.build_adapter(base, folder / "b", 22, lora_alpha=24),
        "head": models.build_adapter(base, folder / "head", 33, target_modules=on_head),
    }
    # transformers means "no limit" by this, and it must not reach an engine as it stands.
    file = base / "generation_config.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), "do_sample": True, "top_k": -1}))
    return types.SimpleNamespace(base=base, adapters=adapters)


@contextlib.asynccontextmanager
async def deploy(folder, engine, base, adapters, **options):
    if adapters:
        options = {"enable_lora": "true", "max_loras": 4, **options}
    options = {**OPTIONS[engine], **options}
    write_model_dir(folder, "async", model_id=base, adapters=adapters, **options)
    async with serving_for_real(folder) as local:
        local.base, local.sources, local.model_dir = base, adapters, folder
        yield local

"""The long search for a PEFT adapter that is served with other scores than peft's.

`make fuzz-adapters` runs it.
"""

import os
import random
import time
from collections import Counter

import pytest

from tests.fuzz.peft_search import search_adapters
from tests.support import models
from tests.support.deployments import deploy

MINUTES = float(os.environ.get("SLOTWISE_FUZZ_MINUTES") or 10)  # for each engine
# Between them: biases, a head that is tied to the embedding, a scaled embedding, and Conv1D layers.
MODELS = {
    "llama": {},
    "qwen2": {"tie_word_embeddings": True},
    "gemma": {},
    "gpt2": {},
}
FAMILIES = {"torch": list(MODELS), "vllm": ["llama", "qwen2", "gemma"]}  # its GPT-2 has no LoRA
CASES = [
    pytest.param(engine, family, marks=[pytest.mark.vllm] if engine == "vllm" else [])
    for engine, families in FAMILIES.items()
    for family in families
]


@pytest.mark.timeout(0)
@pytest.mark.parametrize(("engine", "family"), CASES)
async def test_an_adapter_equals_peft_or_is_refused_by_name(tmp_path, engine, family, capsys):
    base = models.build(tmp_path / "base", family, **MODELS[family])
    outcomes = Counter()
    async with deploy(tmp_path / "model", engine, base, {}, enable_lora="true") as local:
        end = time.monotonic() + 60 * MINUTES / len(FAMILIES[engine])
        while time.monotonic() < end:
            outcomes += await search_adapters(local, random.randrange(2**32), examples=50)
    with capsys.disabled():
        print(f"\n{engine}, {family}: {dict(outcomes)}")
    assert outcomes["served"] and outcomes["refused"]

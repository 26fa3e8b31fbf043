"""The long search for a request that hurts an engine: `make fuzz`."""

import os
import random
import time
from collections import Counter

import pytest

from tests.fuzz.search import search
from tests.support.deployments import ENGINES, REAL_TRTLLM, deploy

MINUTES = float(os.environ.get("SLOTWISE_FUZZ_MINUTES") or 20)
SPECULATION = '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}'
# For each: the adapters, the options for vLLM, and those for torch.
DEPLOYMENTS = {
    "lora": (("a", "b", "head"), {"scheduling_policy": "priority"}, {}),
    "embeddings": (
        ("a", "b"),
        {"enable_prompt_embeds": "true", "enable_prefix_caching": "false"},
        {"max_num_batched_tokens": 32, "max_num_seqs": 3},
    ),
    "speculation": (("a", "b"), {"speculative_config": SPECULATION}, {"max_cpu_loras": 4}),
    "plain": ((), {"max_num_batched_tokens": 128}, {"max_batch_total_tokens": 1024}),
}


@pytest.mark.timeout(0)
@pytest.mark.parametrize("deployment", DEPLOYMENTS)
@pytest.mark.parametrize("engine", ENGINES + REAL_TRTLLM)
async def test_no_request_hurts_the_engine(wide, tmp_path, engine, deployment, capsys):
    names, for_vllm, for_torch = DEPLOYMENTS[deployment]
    adapters = {name: wide.adapters[name] for name in names}
    options = {"vllm": for_vllm, "torch": for_torch}.get(engine, {})
    if engine == "trtllm":
        adapters.pop("head", None)  # it cannot adapt those layers
    statuses = Counter()
    async with deploy(tmp_path, engine, wide.base, adapters, **options) as local:
        end = time.monotonic() + 60 * MINUTES / len(DEPLOYMENTS)
        while time.monotonic() < end:
            statuses += await search(local, random.randrange(2**32), examples=25)
    with capsys.disabled():
        print(f"\n{engine}, {deployment}: {statuses[200]} served, {statuses[400]} refused")
    assert statuses[200]

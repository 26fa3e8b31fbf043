"""One adapter beside another: vLLM's slots and cache blocks, and torch's devices."""

import asyncio
from types import SimpleNamespace

import pytest
import torch

from slotwise.engines.torch.lora import Lora
from slotwise.protocol.engine import Adapter
from tests.engines.conftest import sequence
from tests.support import models
from tests.support.deployments import deploy
from tests.support.local import until


@pytest.mark.vllm
@pytest.mark.long
async def test_an_adapter_that_takes_a_busy_slot_changes_no_running_request(tiny, tmp_path):
    """The registry never fills a CPU's slots, so the engine is called as it would be on a GPU."""
    paths, count = (tiny.a, tiny.b, tiny.c), 200
    *busy, newcomer = [Adapter(str(n), str(n), n, path) for n, path in enumerate(paths, 1)]
    options = {"enable_lora": "true", "max_loras": 1, "max_cpu_loras": 4}  # two slots on a CPU
    async with deploy(tmp_path, "vllm", tiny.base, {}, **options) as local:
        engine, answers = local.engine, [[], []]

        async def generate(adapter, answer):
            one = sequence("Hello", count, {"min_tokens": count}, adapter=adapter)
            await engine.generate(one, lambda step: answer.extend(step.token_ids))

        for adapter in busy:
            await engine.load_adapter(adapter)
        running = asyncio.gather(*map(generate, busy, answers))
        await until(lambda: all(answers))
        await engine.load_adapter(newcomer)
        assert all(len(answer) < count for answer in answers)
        await running
    assert answers == [
        models.reference(tiny.base, "Hello", count, one.path, min_new_tokens=count) for one in busy
    ]


@pytest.mark.vllm
def test_only_blocks_that_hold_no_token_are_zeroed():
    from slotwise.engines.vllm.nan_runner import new_blocks

    arriving = SimpleNamespace(block_ids=([1, 2, 3], [4, 5]), num_computed_tokens=32)
    known = SimpleNamespace(
        req_ids=["growing", "steady", "resumed"],
        new_block_ids=[([6], []), None, ([7, 8, 9], [10, 11])],
        num_computed_tokens=[48, 50, 17],
        resumed_req_ids={"resumed"},
    )
    step = SimpleNamespace(scheduled_new_reqs=[arriving], scheduled_cached_reqs=known)
    assert sorted(new_blocks(step, block_sizes=[16, 32])) == [3, 5, 6, 9, 11]


@pytest.mark.parametrize("rows", [[1, 1], [1, None]])
def test_the_heads_adapter_takes_an_input_from_another_device(wide, rows):
    """accelerate moves an input inside `forward`. The meta device stands for the head's GPU."""
    model = models.load.__wrapped__(wide.base)
    lora = Lora(model)
    weights = lora.read(Adapter("head", "head", 1, wide.adapters["head"]))
    head, delta = model.lm_head.to("meta"), weights[model.lm_head]
    delta.a, delta.b = delta.a.to("meta"), delta.b.to("meta")
    head.forward = lambda hidden: torch.nn.functional.linear(hidden.to("meta"), head.weight)
    lora.add(1, weights)
    lora.select(rows)
    assert head(torch.ones(2, 1, models.HIDDEN)).device.type == "meta"

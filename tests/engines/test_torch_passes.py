"""What the torch engine computes together: short prompts in a decode step, and packed layers."""

import asyncio
import random

import pytest
import torch

from slotwise.engines.torch import packing
from slotwise.protocol.engine import Adapter
from tests.engines.conftest import endless, sequence, steps_of, tokens_of
from tests.engines.test_torch import FAMILIES, running
from tests.support import models


def note_passes(engine):
    """Return a list that gets the new tokens of each row, for every decode step."""
    model, passes = engine.batch._model, []
    decode = model.decode
    model.decode = lambda cache, tables, tokens: (
        passes.append([len(new) for new in tokens]) or decode(cache, tables, tokens)
    )
    return passes


async def together(engine, sequences, run=tokens_of):
    """Hold the engine's thread, so that these all arrive between the same two steps."""
    release = asyncio.Event()
    waiting = asyncio.run_coroutine_threadsafe(release.wait(), asyncio.get_running_loop())
    engine._commands.put(waiting.result)
    answers = asyncio.gather(*(run(engine, one) for one in sequences), return_exceptions=True)
    await asyncio.sleep(0)
    release.set()
    return await answers


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen2"])
async def test_short_prompts_share_a_decode_step_and_equal_peft(tmp_path, family):
    base, chance = models.build(tmp_path / "m", family, **FAMILIES[family]), random.Random(0)
    targets = [["k_proj", "up_proj"], ["q_proj", "lm_head"]]
    paths = [
        models.build_adapter(base, tmp_path / str(seed), seed, target_modules=names)
        for seed, names in enumerate(targets)
    ]
    adapters = [None, *(Adapter(str(n), str(n), n, path) for n, path in enumerate(paths, 1))]
    prompts = [chance.choices(range(256), k=length) for length in (30, 1, 17, 2, 40, 9)]
    cases = list(zip(prompts, adapters * 2, strict=True))
    async with running(tmp_path, base) as engine:
        await asyncio.gather(*map(engine.load_adapter, adapters[1:]))
        stream, passes = await endless(engine), note_passes(engine)
        ones = [sequence(p, 10, {"min_tokens": 10}, adapter=adapter) for p, adapter in cases]
        answers = await together(engine, ones)
        stream.cancel()
    assert answers == [
        models.reference(base, prompt, 10, adapter and adapter.path, min_new_tokens=10)
        for prompt, adapter in cases
    ]
    assert any(counts[-5:] == [30, 17, 2, 40, 9] for counts in passes)


async def test_a_prompt_that_spoils_a_shared_step_fails_alone(tiny, tmp_path):
    prompts = ["Hello", [5, 99_999, 6], "Goodbye"]  # admission would refuse that token
    async with running(tmp_path, tiny.base) as engine:
        passes = note_passes(engine)
        ones = [sequence(prompt, 10, {"min_tokens": 10}) for prompt in prompts]
        before, bad, after = await together(engine, ones)
    assert len(passes[0]) == 3 and "the engine failed" in str(bad)
    assert [before, after] == [
        models.reference(tiny.base, prompt, 10, min_new_tokens=10) for prompt in prompts[::2]
    ]


async def test_short_prompts_that_arrive_together_compute_their_prefix_once(tiny, tmp_path):
    ones = [sequence([7] * 40 + [last], 2) for last in range(3)]
    async with running(tmp_path, tiny.base) as engine:
        answers = await together(engine, ones, steps_of)
    assert [steps[0].cached_tokens for steps in answers] == [0, 32, 32]


def test_packed_layers_give_their_own_outputs_in_any_order_and_unpack(tmp_path):
    model = models.load(models.build(tmp_path / "m", "qwen2")).requires_grad_(False)
    block = model.model.layers[0].self_attn
    layers = [block.q_proj, block.k_proj, block.v_proj, block.o_proj]
    weights = [layer.weight.clone() for layer in layers]
    for layer in layers[:3]:
        layer.bias.normal_()
    first, second = torch.randn(2, 3, 1, models.HIDDEN)
    calls = [(0, first), (1, second), (2, first), (2, first), (0, first), (1, first), (3, first)]
    expected = [layers[index](inputs) for index, inputs in calls]
    if not packing.pack(model, [model]):
        pytest.skip("this processor has no oneDNN")
    torch.testing.assert_close([layers[index](inputs) for index, inputs in calls], expected)
    packing.unpack(model)
    torch.testing.assert_close([layer.weight for layer in layers], weights, rtol=0, atol=0)

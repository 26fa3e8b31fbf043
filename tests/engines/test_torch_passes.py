"""What the torch engine computes together: short prompts in a decode step, and packed layers."""

import asyncio
import random
from unittest import mock

import pytest
import torch

from slotwise.common.errors import RequestError
from slotwise.engines.torch import packing
from slotwise.engines.torch.batch import Batch
from slotwise.engines.torch.model import Model
from slotwise.engines.torch.row import Row
from slotwise.engines.torch.sampling import Sampler
from slotwise.protocol.engine import Adapter
from slotwise.settings import load
from slotwise.settings.model import TorchOptions
from tests.engines.conftest import endless, sequence, steps_of, tokens_of
from tests.engines.test_torch import FAMILIES, running
from tests.support import models
from tests.support.servers import write_model_dir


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


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "qwen2"])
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
    # The newest transformers gives Gemma 2 no SDPA, and such a model prefills each prompt alone.
    has_sdpa = models.load(base)._supports_sdpa
    assert any(counts[-5:] == [30, 17, 2, 40, 9] for counts in passes) == has_sdpa


# Admission would refuse both.
@pytest.mark.parametrize(("prompt", "seed"), [([5, 99_999, 6], 1), ("Hi", 2**70)])
async def test_a_prompt_that_spoils_a_shared_step_fails_alone(tiny, tmp_path, prompt, seed):
    texts = ["Hello", "Goodbye"]
    first, last = (sequence(text, 10, {"min_tokens": 10}) for text in texts)
    async with running(tmp_path, tiny.base) as engine:
        passes, bad = note_passes(engine), sequence(prompt, temperature=1, seed=seed)
        before, failure, after = await together(engine, [first, bad, last])
    assert max(passes[0]) > 1 and "the engine failed" in str(failure)
    assert [before, after] == [models.reference(tiny.base, t, 10, min_new_tokens=10) for t in texts]


def test_new_prompts_do_not_hide_a_decode_step_that_always_fails(tiny, tmp_path):
    folder = write_model_dir(tmp_path, "async", model_id=tiny.base, llm_engine="torch")
    model = Model(load.for_native_host(folder, {}), TorchOptions())
    batch = Batch(model, model.new_cache(None, 8), 8, 512)
    model.decode = mock.Mock(side_effect=torch.OutOfMemoryError("out of memory"))
    ones = [sequence("Hi", count, {"min_tokens": count}) for count in (50, 1, 1)]
    rows = [Row(one, Sampler(one, (), None), one.key, None) for one in ones]
    with torch.inference_mode():
        batch.add(rows[0])
        batch.prefill()
        for row in rows[1:]:
            batch.add(row)
            batch.prefill()
            batch.decode()
    assert [key for key, item in batch.take_outbox() if type(item) is RequestError] == [ones[0].key]


async def test_a_long_row_does_not_widen_the_mask_past_its_bound(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("slotwise.engines.torch.batch._MOST_MASK_CELLS", 4000)
    ones = [
        sequence([at] * length, 3, {"min_tokens": 3}) for at, length in enumerate((30, 30, 200))
    ]
    async with running(tmp_path, tiny.base, max_num_batched_tokens=512) as engine:
        passes = note_passes(engine)
        await together(engine, ones)
    assert passes[:2] == [[30, 30], [1, 1, 1]]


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

"""Registers generated adapters on a real engine, and requires peft's scores or a refusal."""

import asyncio
import tempfile
from collections import Counter
from pathlib import Path

import hypothesis
import pytest
import torch

from slotwise.adapters.files import read_tensors
from slotwise.common.errors import RequestError
from tests.fuzz.peft_adapters import ALWAYS_SERVED, PROMPT, lora_arguments, recipes, save
from tests.fuzz.seeding import seeded
from tests.support import models
from tests.support.client import lmi
from tests.support.deployments import ROUNDING

HANG_SECONDS = 180


def _check_refusal(recipe, folder, message, engine):
    if recipe.peft_type != "LORA":
        assert f'peft_type is "{recipe.peft_type}"' in message
        return
    keys = {*recipe.arguments, *recipe.edits}
    tensors = [key.removeprefix("base_model.model.") for key in read_tensors(folder)]
    layers = {key.partition(".lora_")[0] for key in tensors}
    assert any(name in message for name in (keys - {"r"}) | layers), "the refusal names nothing"
    # vLLM adapts the embedding and the head only on some models, and with some options.
    in_blocks = all(any(part.isdigit() for part in layer.split(".")) for layer in layers)
    if not recipe.edits and keys <= ALWAYS_SERVED and (engine == "torch" or in_blocks):
        assert "could overflow" in message, "a plain adapter was refused"


def _check_scores(answer, model):
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([PROMPT + answer.ids[:-1]])).logits
    expected = logits[0, len(PROMPT) - 1 :].log_softmax(-1)
    for record, row in zip(answer.records, expected, strict=True):
        top = record["top_tokens"]
        scores = [token["logprob"] for token in top]
        assert scores == pytest.approx([float(row[token["id"]]) for token in top], abs=ROUNDING)
        assert scores == pytest.approx(row.topk(len(top)).values.tolist(), abs=ROUNDING)


async def _serve(local, folder):
    """Return the adapter's answer from a batch that it shares with the base model."""
    await local.adapters.register("drawn", str(folder))
    try:
        bodies = [lmi(PROMPT, 2, True, top_n_tokens=5, adapter_id=name) for name in ("drawn", "")]
        return await asyncio.gather(*map(local.ask, bodies))
    finally:
        await local.adapters.unregister("drawn")


def try_recipe(local, loop, recipe, folder):
    """Return "served", "refused", or "invalid" if peft itself rejects it. Call it on a thread."""
    model = save(recipe, local.base, folder)
    if model is None:
        return "invalid"
    try:
        serving = asyncio.run_coroutine_threadsafe(_serve(local, folder), loop)
        of_adapter, of_base = serving.result(HANG_SECONDS)
    except RequestError as error:
        _check_refusal(recipe, folder, error.message, local.engine.info.name)
        return "refused"
    _check_scores(of_adapter, model)
    _check_scores(of_base, models.load(local.base))
    return "served"


async def search_adapters(local, seed, examples):
    """Run one seeded search, and return how many adapters had each outcome."""
    loop, outcomes = asyncio.get_running_loop(), Counter()

    @seeded(seed, examples)
    @hypothesis.given(recipes(lora_arguments(models.load(local.base))))
    def run(recipe):
        with tempfile.TemporaryDirectory() as folder:
            outcomes[try_recipe(local, loop, recipe, Path(folder))] += 1

    await asyncio.to_thread(run)
    return outcomes

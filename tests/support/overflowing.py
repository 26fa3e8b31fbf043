"""Adapters that overflow while they run, as one does whose size vetting cannot judge."""

import contextlib
from unittest import mock

import torch

from tests.support import models

TOKEN = "!"
_HUGE = 1e25


def at_one_token(base, folder):
    """Only the embedding of TOKEN overflows, so any prompt without it has a right answer."""

    def change(tensors):
        key = "base_model.model.model.embed_tokens.lora_embedding_"
        a, b = tensors[f"{key}A"], tensors[f"{key}B"]
        a[0], b[:, 0] = 0, _HUGE
        a[0, ord(TOKEN)] = _HUGE
        return tensors

    plain = models.build_adapter(base, folder / "plain", 7, target_modules=["embed_tokens"])
    return models.altered(plain, folder / "changed", change)


def at_the_head(base, folder):
    """Two logits are infinite, with opposite signs, and none is NaN."""

    def change(tensors):
        key = "base_model.model.lm_head.lora_{}.weight"
        tensors[key.format("A")][0] *= _HUGE
        b = tensors[key.format("B")].zero_()
        b[65:67, 0] = torch.tensor([_HUGE, -_HUGE])
        return tensors

    plain = models.build_adapter(base, folder / "plain", 7, target_modules=["lm_head"])
    return models.altered(plain, folder / "changed", change)


@contextlib.asynccontextmanager
async def registered(local, folder, build):
    """Serve such an adapter under the name "overflowing", and yield its folder."""
    source = build(local.base, folder)
    with mock.patch("slotwise.adapters.overflow.check_size"):
        await local.adapters.register("overflowing", str(source))
    try:
        yield source
    finally:
        await local.adapters.unregister("overflowing")


def assert_failed(answer):
    assert answer.status == 500 and "not finite" in answer.error

"""Attention for a decoding step that reads each key-value head once.

Under a mask, transformers copies the cache for every query head that shares it, which for a batch
moves as much memory as the weights do. With one token a row, those heads can be queries instead.
"""

from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

NAME = "slotwise_sdpa"
_usual = AttentionInterface()["sdpa"]


def _attend(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **more: Any) -> Any:
    rows, heads, tokens, size = query.shape
    plain = attention_mask is not None and attention_mask.shape[1] == 1
    if tokens != 1 or heads == key.shape[1] or not plain or more.get("position_bias") is not None:
        return _usual(module, query, key, value, attention_mask, **more)
    output = torch.nn.functional.scaled_dot_product_attention(
        query.reshape(rows, key.shape[1], -1, size),
        key,
        value,
        attn_mask=attention_mask[..., : key.shape[2]],
        scale=more.get("scaling"),
    )
    return output.reshape(rows, 1, heads, -1), None


def use(model: Any) -> None:
    """Switch a model that uses transformers' shared SDPA function."""
    if model.config._attn_implementation == "sdpa" and model._supports_attention_backend:
        AttentionInterface.register(NAME, _attend)
        AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
        model.set_attn_implementation(NAME)

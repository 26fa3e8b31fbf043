"""Attention for a decoding step: by groups of rows, reading each key-value head once.

Under a mask, transformers copies the cache for every query head that shares it, which for a batch
moves as much memory as the weights do. With one token a row, those heads can be queries instead.
"""

from typing import Any

import torch
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from slotwise.engines.torch.cache import Ragged

NAME = "slotwise_sdpa"
_usual = AttentionInterface()["sdpa"]
_usual_mask = AttentionMaskInterface()["sdpa"]


def _attend_group(module: Any, query: Any, key: Any, value: Any, mask: Any, **more: Any) -> Any:
    rows, heads, tokens, size = query.shape
    plain = mask is not None and mask.shape[1] == 1
    if tokens != 1 or heads == key.shape[1] or not plain or more.get("position_bias") is not None:
        return _usual(module, query, key, value, mask, **more)[0]
    output = functional.scaled_dot_product_attention(
        query.reshape(rows, key.shape[1], -1, size),
        key,
        value,
        attn_mask=mask[..., : key.shape[2]],
        scale=more.get("scaling"),
    )
    return output.reshape(rows, 1, heads, -1)


def _group_mask(mask: torch.Tensor, rows: slice, keys: torch.Tensor) -> torch.Tensor:
    """Return a group's part of the mask, in the additive form that attention needs."""
    length = keys.shape[2]
    mask = mask[rows, :, :, -length:]
    if mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -torch.inf).to(keys.dtype)
    if len(mask) == len(keys):
        return mask
    # The rows are one prompt's tokens, each with a mask that ends at its own key.
    later_tokens = torch.arange(len(mask) - 1, -1, -1, device=mask.device)[:, None]
    columns = torch.arange(length, device=mask.device) + later_tokens
    padded = functional.pad(mask[:, 0, 0], (0, len(mask)), value=-torch.inf)
    return padded.gather(1, columns)[None, None]


def _attend(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **more: Any) -> Any:
    if not isinstance(key, Ragged):
        return _attend_group(module, query, key, value, attention_mask, **more), None
    outputs = []
    for group, keys, values in key.groups():
        if attention_mask not in group.masks:  # layers of one kind get the same tensor
            group.masks[attention_mask] = _group_mask(attention_mask, group.rows, keys)
        queries, mask = query[group.rows], group.masks[attention_mask]
        if len(queries) == len(keys):
            outputs.append(_attend_group(module, queries, keys, values, mask, **more))
        else:
            output = _usual(module, queries.transpose(0, 2), keys, values, mask, **more)[0]
            outputs.append(output.transpose(0, 1))
    return torch.cat(outputs), None


def _mask(*arguments: Any, **named: Any) -> Any:
    """Always build a decode step's mask. To learn if it could skip that, it would wait."""
    tokens = named.get("q_length") or len(named.get("cache_position", ()))  # by release
    if tokens == 1:
        named["allow_is_causal_skip"] = False
    return _usual_mask(*arguments, **named)


def use(model: Any) -> None:
    """Switch a model that uses transformers' shared SDPA function."""
    # cuDNN's attention plans anew for each shape, and the keys grow with every token.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if model.config._attn_implementation == "sdpa" and model._supports_attention_backend:
        AttentionInterface.register(NAME, _attend)
        AttentionMaskInterface.register(NAME, _mask)
        model.set_attn_implementation(NAME)

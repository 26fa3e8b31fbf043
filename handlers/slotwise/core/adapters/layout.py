"""The layers of the base model, as far as its config.json tells them.

Shapes come from the config and never from weights, which may be quantised.
"""

import re
from dataclasses import dataclass
from typing import Any

_LLAMA_LIKE = {"llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "granite"}
_LLAMA_ATTENTION = {"mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "granitemoe", "gpt_oss"}
_EMBEDDINGS = re.compile(r"(model\.embed_tokens|transformer\.w[tp]e|lm_head)")


@dataclass(frozen=True)
class Layout:
    block: re.Pattern[str]  # matches a module inside a decoder block: its number, then its name
    blocks: int
    shapes: dict[str, tuple[int, int]]  # name -> (inputs, outputs)
    complete: bool  # false for a mixture of experts, whose other modules vary

    def locate(self, module: str) -> tuple[int, str] | None:
        match = self.block.fullmatch(module)
        return (int(match[1]), match[2]) if match else None

    def may_have(self, module: str) -> bool:
        if place := self.locate(module):
            return place[0] < self.blocks and (place[1] in self.shapes or not self.complete)
        return bool(_EMBEDDINGS.fullmatch(module))


def layout_of(config: dict[str, Any]) -> Layout | None:
    """Return None for a family that only the engine can judge."""
    try:
        return _layout(config)
    except (KeyError, TypeError, ZeroDivisionError):
        return None


def _layout(config: dict[str, Any]) -> Layout | None:
    family = config.get("model_type")
    if family == "gpt2":
        width = config["n_embd"]
        inner = config.get("n_inner") or 4 * width
        shapes = {
            "attn.c_attn": (width, 3 * width),
            "attn.c_proj": (width, width),
            "mlp.c_fc": (width, inner),
            "mlp.c_proj": (inner, width),
        }
        return Layout(re.compile(r"transformer\.h\.(\d+)\.(.+)"), config["n_layer"], shapes, True)
    if family not in _LLAMA_LIKE | _LLAMA_ATTENTION | {"phi3"}:
        return None
    width, heads = config["hidden_size"], config["num_attention_heads"]
    if "head_dim" not in config and family in ("qwen3", "gemma", "gemma2", "gemma3_text"):
        return None  # their default is not the hidden size over the heads
    head = config.get("head_dim") or width // heads
    query, key = heads * head, (config.get("num_key_value_heads") or heads) * head
    shapes = {
        "self_attn.q_proj": (width, query),
        "self_attn.k_proj": (width, key),
        "self_attn.v_proj": (width, key),
        "self_attn.qkv_proj": (width, query + 2 * key),
        "self_attn.o_proj": (query, width),
    }
    dense = family not in _LLAMA_ATTENTION
    if dense:
        inner = config["intermediate_size"]
        shapes["mlp.gate_proj"] = shapes["mlp.up_proj"] = (width, inner)
        shapes["mlp.gate_up_proj"] = (width, 2 * inner)
        shapes["mlp.down_proj"] = (inner, width)
    if family != "phi3":
        shapes.pop("self_attn.qkv_proj")
        shapes.pop("mlp.gate_up_proj", None)
    return Layout(
        re.compile(r"model\.layers\.(\d+)\.(.+)"), config["num_hidden_layers"], shapes, dense
    )

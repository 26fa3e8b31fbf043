"""Decides whether an adapter can be applied whole. Registration and `slotwise check` both ask here.

An engine ignores what it does not recognise and answers with the base model's tokens. So each
tensor must be LoRA weights for a layer that the engine will use, or an unchanged copy of a weight
of the base model.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from slotwise.adapters.checkpoint import is_embedding, is_head, local_folder
from slotwise.adapters.files import (
    CONFIG,
    LORA_KEY,
    OPAQUE,
    BadAdapterError,
    read_chat_template,
    read_config,
    read_tensors,
)
from slotwise.common.tensors import Tensor
from slotwise.common.types import Json
from slotwise.protocol.engine import BaseLayers, LayerSize
from slotwise.settings.model import Settings

# PEFT's variants whose output is not the base layer's plus B(A(x)). No engine computes them.
_VARIANTS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "alora_invocation_tokens",
    "layer_replication",
    "arrow_config",
    "lora_bias",
    "trainable_token_indices",
)
_INITS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq")
_BFLOAT16_ROUNDING = 2**-8 * 1.01
_COMPARED_AT_ONCE = 1024  # rows, since an embedding may be gigabytes


@dataclass(frozen=True)
class _Support:
    """What an engine can do with an adapter, whatever the model."""

    refused_keys: tuple[str, ...]
    base_copies: str  # matches the names under which it tolerates a copy of a base weight
    embeddings: bool
    experts: bool


_SUPPORT = {
    "torch": _Support(("target_parameters",), ".*", embeddings=True, experts=False),
    "vllm": _Support(
        ("modules_to_save",),
        r".*\.(embed_tokens|lm_head)\.base_layer\.weight",
        embeddings=True,
        experts=True,
    ),
    "trtllm": _Support(
        ("target_parameters", "modules_to_save", "rank_pattern", "alpha_pattern"),
        "",
        embeddings=False,
        experts=True,
    ),
}


def _check_rank(rank: int, settings: Settings) -> None:
    if rank > settings.max_lora_rank:
        raise BadAdapterError(
            f"its rank {rank} is above option.max_lora_rank={settings.max_lora_rank}"
        )


def _is_usable_alpha(alpha: object) -> bool:
    if isinstance(alpha, bool) or not isinstance(alpha, int | float):
        return False
    return abs(alpha) < 2**63 and math.isfinite(alpha)


def _check_config(config: Json, settings: Settings) -> None:
    kind = config.get("peft_type") or "LORA"
    if kind != "LORA":
        raise BadAdapterError(f"its peft_type is {kind}, not LORA")
    rank, alphas = config.get("r"), config.get("alpha_pattern") or {}
    if type(rank) is not int or rank < 1:
        raise BadAdapterError(f"its {CONFIG} has no positive rank r")
    if not _is_usable_alpha(config.get("lora_alpha")):
        raise BadAdapterError(f"its {CONFIG} has no finite lora_alpha")
    if not isinstance(alphas, dict) or not all(map(_is_usable_alpha, alphas.values())):
        raise BadAdapterError("its alpha_pattern must map names to finite numbers")
    _check_rank(rank, settings)
    for name in (*_VARIANTS, *_SUPPORT[settings.engine].refused_keys):
        if config.get(name):
            raise BadAdapterError(f"its {name} is not supported on the {settings.engine} engine")
    init = str(config.get("init_lora_weights"))
    if init.lower().startswith(_INITS_THAT_CHANGE_THE_BASE):
        raise BadAdapterError(
            f"its init_lora_weights={init} changes the base; convert it to a plain LoRA"
        )


def _check_kind_of_layer(layer: str, settings: Settings) -> None:
    engine, support = settings.engine, _SUPPORT[settings.engine]
    if ".experts" in layer and not support.experts:
        raise BadAdapterError(f"its {layer} is an expert, which the {engine} engine cannot adapt")
    if (is_embedding(layer) or is_head(layer)) and not support.embeddings:
        raise BadAdapterError(f"the {engine} engine would leave out its {layer}")
    if is_embedding(layer) and engine == "vllm" and settings.engine_flag("enable_prompt_embeds"):
        raise BadAdapterError(
            f"vLLM cannot adapt its {layer} together with option.enable_prompt_embeds"
        )


def _check_pair(
    layer: str, pair: Mapping[str, Tensor], size: LayerSize | None, config: Json, settings: Settings
) -> None:
    if len(pair) != 2:
        raise BadAdapterError(f"its {layer} has only one of lora_A and lora_B")
    a, b = pair["A"].shape, pair["B"].shape
    if ".experts" in layer and size is None:
        return  # the experts' weights may be stacked, so their shapes show no rank
    if len(a) != 2 or len(b) != 2:
        raise BadAdapterError(f"its {layer} has the shapes {list(a)} and {list(b)}, not matrices")
    (rank, inputs), (outputs, rank_of_b) = a, b
    if rank != rank_of_b:
        raise BadAdapterError(f"its {layer} has ranks {rank} and {rank_of_b}")
    _check_rank(rank, settings)
    if rank != config["r"] and not config.get("rank_pattern"):
        raise BadAdapterError(f"its {layer} has rank {rank}, but r is {config['r']}")
    if size and (inputs, outputs) != size:
        raise BadAdapterError(
            f"its {layer} maps {inputs} to {outputs} features, "
            f"but the model's maps {size.inputs} to {size.outputs}"
        )


def _explain_unknown_layer(layer: str, base: BaseLayers) -> BadAdapterError:
    numbered = [re.sub(r"\.\d+\.", f".{index}.", layer, count=1) for index in range(256)]
    if (count := len(base.sizes(set(numbered)))) and layer not in numbered[:count]:
        return BadAdapterError(f"it has {layer}, but the model has {count} layers")
    return BadAdapterError(f"its {layer} is not a layer of the model, so it would be left out")


def _is_copy(tensor: Tensor, original: Tensor | None) -> bool:
    if original is None or original.shape != tensor.shape or original.dtype == OPAQUE:
        return False
    for start in range(0, len(np.atleast_1d(tensor.array)), _COMPARED_AT_ONCE):
        rows = slice(start, start + _COMPARED_AT_ONCE)
        ours, theirs = (
            Tensor(np.atleast_1d(side.array)[rows], side.dtype).numpy().astype("f4")
            for side in (tensor, original)
        )
        if not np.allclose(ours, theirs, rtol=_BFLOAT16_ROUNDING, atol=1e-7):
            return False
    return True


def _check_base_copy(key: str, tensor: Tensor, base: BaseLayers | None, engine: str) -> None:
    """PEFT saves a targeted embedding or head along with its LoRA, changed or not."""
    if not re.fullmatch(_SUPPORT[engine].base_copies, key):
        raise BadAdapterError(f"its {key} is not a LoRA weight, and {engine} would leave it out")
    if base is None:
        return
    original = base.weight(key.removeprefix("base_model.model.").replace(".base_layer", ""))
    if original is None:
        raise BadAdapterError(
            f"its {key} is not a LoRA weight, and the base has none to compare it with; "
            "save the adapter with save_embedding_layers=False if it is unchanged"
        )
    if not _is_copy(tensor, original):
        raise BadAdapterError(f"its {key} replaces a base weight, which a mixed batch cannot do")


def vet(
    folder: Path, settings: Settings, base: BaseLayers | None, *, read_values: bool = True
) -> frozenset[str]:
    """Return the layers that the adapter changes, or raise BadAdapterError.

    Without `base`, nothing is compared with the model. `read_values=False` skips the search for
    NaN, which reads the whole file.
    """
    config = read_config(folder)
    _check_config(config, settings)
    tensors = read_tensors(folder)
    pairs: dict[str, dict[str, Tensor]] = {}
    others = []
    for key, tensor in tensors.items():
        if read_values and not tensor.is_finite():
            raise BadAdapterError(f"its {key} holds NaN or infinity")
        if match := LORA_KEY.fullmatch(key):
            if tensor.dtype == OPAQUE:
                raise BadAdapterError(f"its {key} is not in float16, bfloat16 or float32")
            pairs.setdefault(match[1], {})[match[3]] = tensor
        else:
            others.append(key)
    for layer in pairs:
        _check_kind_of_layer(layer, settings)
    sizes = base.sizes(pairs) if base else dict.fromkeys(pairs)
    if not sizes:
        example = f", such as {next(iter(tensors))}" if tensors else ""
        raise BadAdapterError(
            f"0 of its {len(tensors)} tensors{example} match a layer of the model"
        )
    for layer, pair in pairs.items():
        if base and layer not in sizes:
            raise _explain_unknown_layer(layer, base)
        _check_pair(layer, pair, sizes[layer], config, settings)
    for key in others:
        _check_base_copy(key, tensors[key], base, settings.engine)
    return frozenset(pairs)


def unused_template_warning(folder: Path, settings: Settings) -> str | None:
    """Say so if the adapter was saved with another chat template than its chats will get."""
    own = read_chat_template(folder)
    if own is None or settings.use_adapter_chat_template:
        return None
    base_folder = local_folder(settings.model, settings.revision)
    served = settings.read_chat_template() or (base_folder and read_chat_template(base_folder))
    if served and served.strip() == own.strip():
        return None
    return (
        "it has its own chat template, but its chats use the base model's; "
        "set option.use_adapter_chat_template=true to use the adapter's"
    )


def unused_code_warning(settings: Settings) -> str:
    return f"its model.py is not run: option.adapter_code={settings.adapter_code}"

"""Decides whether an adapter can be applied whole. Registration and `slotwise check` both ask here.

An engine ignores what it does not recognise and answers with the base model's tokens. So each
tensor must be LoRA weights for a layer that the engine will use, or an unchanged copy of a weight
of the base model.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from slotwise.adapters import overflow
from slotwise.adapters.checkpoint import is_embedding, is_head, model_config
from slotwise.adapters.config_keys import checked_keys
from slotwise.adapters.files import (
    LORA_KEY,
    OPAQUE,
    BadAdapterError,
    NeedsMergeError,
    UnavailableError,
    read_config,
    read_tensors,
)
from slotwise.adapters.mergeable import check_mergeable, is_saved_whole
from slotwise.adapters.targeting import check_targeted, is_stacked, scalings
from slotwise.common.errors import show
from slotwise.common.tensors import Tensor
from slotwise.common.types import Json
from slotwise.protocol.engine import BaseLayers, LayerSize
from slotwise.settings.model import Settings

_BFLOAT16_ROUNDING = 2**-8 * 1.01
_COMPARED_AT_ONCE = 1024  # rows, since an embedding may be gigabytes
_LONGEST_KEY = 500
# What mirrors and quantised copies add to a model's name.
_COPY_AFFIXES = re.compile(r"^meta-|(-(unsloth|bnb|[48]bit|awq|gptq|fp8|int[48]|hf))+$")
_HASH = re.compile(r"[0-9a-f]{32,}")

_Pairs = dict[str, dict[str, Tensor]]  # each layer's A and B


@dataclass(frozen=True)
class _Support:
    """What an engine can do with an adapter, whatever the model."""

    base_copies: str  # matches the names under which it tolerates a copy of a base weight
    embeddings: bool
    experts: bool


_SUPPORT = {
    "torch": _Support(".*", embeddings=True, experts=False),
    "vllm": _Support(
        r".*\.(embed_tokens|lm_head)\.base_layer\.weight", embeddings=True, experts=True
    ),
    "trtllm": _Support("", embeddings=False, experts=True),
}


def _check_rank(rank: int, settings: Settings) -> None:
    if rank > settings.max_lora_rank:
        raise BadAdapterError(
            f"its rank {rank} is above option.max_lora_rank={settings.max_lora_rank}"
        )


def _check_kind_of_layer(layer: str, settings: Settings) -> None:
    engine, support = settings.engine, _SUPPORT[settings.engine]
    if ".experts" in layer and not support.experts:
        raise NeedsMergeError(f"its {layer} is an expert, which the {engine} engine cannot adapt")
    if (is_embedding(layer) or is_head(layer)) and not support.embeddings:
        raise NeedsMergeError(f"the {engine} engine would leave out its {layer}")
    if is_embedding(layer) and engine == "vllm" and settings.engine_flag("enable_prompt_embeds"):
        raise NeedsMergeError(
            f"vLLM cannot adapt its {layer} together with option.enable_prompt_embeds"
        )


def _check_pair(
    layer: str, pair: Mapping[str, Tensor], size: LayerSize | None, settings: Settings
) -> None:
    if len(pair) != 2:
        raise BadAdapterError(f"its {layer} has only one of lora_A and lora_B")
    a, b = pair["A"].shape, pair["B"].shape
    if is_stacked(layer):
        return  # the experts' weights may be stacked, so their shapes show no rank
    if len(a) != 2 or len(b) != 2:
        raise BadAdapterError(f"its {layer} has the shapes {list(a)} and {list(b)}, not matrices")
    (rank, inputs), (outputs, rank_of_b) = a, b
    if rank != rank_of_b:
        raise BadAdapterError(f"its {layer} has ranks {rank} and {rank_of_b}")
    _check_rank(rank, settings)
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


def _check_rank_is_the_configs(layer: str, a: Tensor, expected: int, config: Json) -> None:
    if not is_stacked(layer) and a.shape[0] != expected:
        source = "r is" if expected == config["r"] else "its rank_pattern gives"
        raise BadAdapterError(f"its {layer} has rank {a.shape[0]}, but {source} {expected}")


def _tied_heads(config: Json, pairs: _Pairs, of_model: Json) -> set[str]:
    """Return the head, if PEFT gives it the embedding's LoRA whether it is targeted or not."""
    if not config.get("ensure_weight_tying") or of_model.get("tie_word_embeddings") is False:
        return set()
    heads = set(filter(is_head, pairs))
    embeddings = [layer for layer in pairs if is_embedding(layer) and not layer.endswith("wpe")]
    if not heads and not embeddings:
        return set()
    if len(heads) == len(embeddings) == 1:
        head, embedding = pairs[min(heads)], pairs[embeddings[0]]
        halves = ((head["A"], embedding["B"]), (head["B"], embedding["A"]))
        if all(np.array_equal(one.numpy(), other.numpy().T) for one, other in halves):
            return heads
    raise BadAdapterError(
        "its ensure_weight_tying is set, but its embedding and head do not share their weights"
    )


def _compute_dtype(settings: Settings, of_model: Json) -> str:
    """Return float16 if the adapter may be computed in it. The other dtypes have one range."""
    dtype: str = settings.dtype
    if dtype == "auto":
        dtype = of_model.get("dtype") or of_model.get("torch_dtype") or "float32"
    return "float16" if settings.engine_args.get("lora_dtype") == "float16" else dtype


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


def _check_saved_weight(key: str, tensor: Tensor, base: BaseLayers | None, engine: str) -> None:
    """PEFT loads this tensor into the model, so a merge would keep a change to it."""
    try:
        _check_base_copy(key, tensor, base, engine)
    except UnavailableError:
        raise
    except BadAdapterError as error:
        raise NeedsMergeError(str(error)) from None


def _sort_tensors(tensors: Mapping[str, Tensor], read_values: bool) -> tuple[_Pairs, list[str]]:
    """Return the LoRA weights by layer, and the keys of the other tensors."""
    pairs: _Pairs = {}
    others = []
    for key, tensor in tensors.items():
        if len(key) > _LONGEST_KEY:
            raise BadAdapterError(f"its tensor {show(key)} has too long a name")
        if read_values and not tensor.is_finite():
            raise BadAdapterError(f"its {key} holds NaN or infinity")
        if match := LORA_KEY.fullmatch(key):
            if "float" not in tensor.dtype:
                raise BadAdapterError(f"its {key} is not in float16, bfloat16 or float32")
            if match[3] in pairs.setdefault(match[1], {}):
                raise BadAdapterError(f"its {match[1]} has two tensors for lora_{match[3]}")
            pairs[match[1]][match[3]] = tensor
        else:
            others.append(key)
    return pairs, others


def _check_against_config(
    config: Json, pairs: _Pairs, settings: Settings, read_values: bool
) -> None:
    of_model = model_config(settings.model, settings.revision)
    check_targeted(config, pairs.keys() - _tied_heads(config, pairs, of_model))
    dtype = _compute_dtype(settings, of_model)
    for layer, scaling in scalings(config, pairs).items():
        a, b = pairs[layer]["A"], pairs[layer]["B"]
        _check_rank_is_the_configs(layer, a, scaling.rank, config)
        if read_values:
            overflow.check_size(layer, a, b, scaling.scale, dtype)


def vet(
    folder: Path, settings: Settings, base: BaseLayers | None, *, read_values: bool = True
) -> frozenset[str]:
    """Return the layers that the adapter changes, or raise BadAdapterError.

    Without `base`, nothing is compared with the model. `read_values=False` skips the search for
    NaN and for weights that could overflow, which reads the whole file.
    """
    try:
        return _vet(folder, settings, base, read_values)
    except NeedsMergeError as error:
        try:
            check_mergeable(folder, settings, read_values=read_values)
        except BadAdapterError as obstacle:
            raise BadAdapterError(
                f"{error.reason}; it cannot be merged either: {obstacle}"
            ) from None
        raise


def _vet(
    folder: Path, settings: Settings, base: BaseLayers | None, read_values: bool
) -> frozenset[str]:
    config = checked_keys(read_config(folder), settings.engine)
    _check_rank(config["r"], settings)
    tensors = read_tensors(folder)
    pairs, others = _sort_tensors(tensors, read_values)
    # These come first, since a new head or vocabulary also changes the layers' names and sizes.
    saved_whole = [key for key in others if is_saved_whole(key, config)]
    for key in sorted(saved_whole, key=len):  # a layer's own name, before peft's wrappers'
        _check_saved_weight(key, tensors[key], base, settings.engine)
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
        _check_pair(layer, pair, sizes[layer], settings)
    for key in sorted(set(others) - set(saved_whole)):
        _check_base_copy(key, tensors[key], base, settings.engine)
    _check_against_config(config, pairs, settings, read_values)
    return frozenset(pairs)


def _model_name(location: object) -> str:
    """Reduce a hub id or a path to the model's own name. It is empty if there is none."""
    parts = (
        PurePosixPath(location.lower()[-_LONGEST_KEY:]).parts if isinstance(location, str) else ()
    )
    in_hub_cache = [part.rpartition("--")[2] for part in parts if part.startswith("models--")]
    name = next(reversed(in_hub_cache or parts), "")
    return "" if _HASH.fullmatch(name) else _COPY_AFFIXES.sub("", name)


def other_base_warning(folder: Path, settings: Settings) -> str | None:
    """Say so if the adapter names another base model. Only names can tell, so it is no refusal."""
    trained_on = read_config(folder).get("base_model_name_or_path")
    saved_from = model_config(settings.model, settings.revision).get("_name_or_path")
    # The model directory's own name, such as /opt/ml/model, says nothing of the weights in it.
    location = None if Path(settings.model) == settings.model_dir else settings.model_id
    served = [one for one in (location, saved_from) if _model_name(one)]
    names = {"", *map(_model_name, [*served, *settings.served_names])}
    if not served or _model_name(trained_on) in names:
        return None
    return (
        f"it was trained on {show(_model_name(trained_on))}, but the base model here is "
        f"{show(_model_name(served[0]))}; unless those are the same weights, its answers are wrong"
    )


def unused_code_warning(settings: Settings) -> str:
    return f"its model.py is not run: option.adapter_code={settings.adapter_code}"

"""PEFT's rules for which layers a config targets, and for the rank and scale that each gets.

PEFT builds its layers from the config, and ignores a tensor that has none. An engine goes by the
tensors. So the two agree only if the config targets every layer that has tensors.
"""

import math
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from slotwise.adapters.checkpoint import is_embedding, is_head
from slotwise.adapters.files import BadAdapterError
from slotwise.adapters.patterns import first_matches
from slotwise.common.types import Json

# How PEFT embeds each kind of pattern in a regular expression.
_ENDS_THE_NAME = r"(.*\.)?({})$"
_PART_OF_THE_NAME = r"(^|.*\.){}($|\..*)"
_BEFORE_THE_INDEX = r"(?:^|.*?\.){}\.(?P<index>\d+)\."
_FIRST_INDEX = re.compile(r".*?\.[^.]*\.(?P<index>\d+)\.")
# PEFT saves a layer's stacked experts as two pairs, and calls each after its parameter.
_STACKED = {".experts.base_layer": ".experts.gate_up_proj", ".experts": ".experts.down_proj"}
# vLLM keeps 500 compiled patterns, and its worker compiles them between two steps.
_MOST_PLAIN_PATTERNS = 200
_MOST_PLAIN_CHARACTERS = 100_000


class Scaling(NamedTuple):
    rank: int
    alpha: float
    scale: float


def is_stacked(layer: str) -> bool:
    return layer.endswith(tuple(_STACKED))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _suffixes(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]


def _selected(config: Json, key: str, names: Collection[str]) -> set[str]:
    """A string is a regular expression for the whole name. A list holds the ends of names."""
    value = config.get(key) or []
    if isinstance(value, str):
        return set(first_matches(key, [value], names))
    ends = set(value)
    return {name for name in names if not ends.isdisjoint(_suffixes(name))}


def _peft_names(config: Json, layers: Collection[str]) -> dict[str, str]:
    """Return the name that PEFT matches for each layer: a parameter's, if it targets that."""
    weights = _selected(config, "target_parameters", [f"{layer}.weight" for layer in layers])
    names = {}
    for layer in layers:
        names[layer] = f"{layer}.weight" if f"{layer}.weight" in weights else layer
        for end, parameter in _STACKED.items():
            if layer.endswith(end):
                names[layer] = layer.removesuffix(end) + parameter
    return names


def _outside_the_indices(config: Json, layers: Collection[str]) -> set[str]:
    indices, targets = config.get("layers_to_transform"), config.get("target_modules")
    if indices is None or not isinstance(targets, list):
        return set()
    if patterns := config.get("layers_pattern"):
        matches = first_matches("layers_pattern", _as_list(patterns), layers, _BEFORE_THE_INDEX)
        found = {layer: match.groups["index"] for layer, match in matches.items()}
    else:
        found = {layer: at["index"] for layer in layers if (at := _FIRST_INDEX.match(layer))}
    wanted = set(_as_list(indices))
    inside = {layer for layer, index in found.items() if index and int(index) in wanted}
    return set(layers) - inside - set(targets)  # a layer that is named in full is always targeted


def check_targeted(config: Json, layers: Collection[str]) -> None:
    """Raise BadAdapterError if PEFT would ignore the weights of one of these layers."""
    names = _peft_names(config, layers)
    modules = {layer for layer in layers if names[layer] == layer}
    targets = config.get("target_modules")
    if isinstance(targets, str) and targets.lower() == "all-linear":
        targeted = {layer for layer in modules if not is_head(layer) and not is_embedding(layer)}
    else:
        targeted = _selected(config, "target_modules", modules)
    saved = config.get("modules_to_save", [])
    left_out_by = {
        "target_modules": modules - targeted,
        "exclude_modules": _selected(config, "exclude_modules", modules),
        "modules_to_save": set(first_matches("modules_to_save", saved, modules, _PART_OF_THE_NAME)),
        "layers_to_transform": _outside_the_indices(config, modules),
    }
    for key, left_out in left_out_by.items():
        if left_out:
            raise BadAdapterError(
                f"it has weights for {min(left_out)}, which its {key} leaves out, "
                "so PEFT would not apply them"
            )


def scalings(config: Json, layers: Collection[str]) -> dict[str, Scaling]:
    """Apply rank_pattern, alpha_pattern and use_rslora. It may start a process, so use a thread."""
    names = _peft_names(config, layers)

    def values(key: str, default: Any) -> dict[str, Any]:
        patterns = config.get(key) or {}
        matches = first_matches(key, list(patterns), names.values(), _ENDS_THE_NAME)
        found = {name: patterns[match.pattern] for name, match in matches.items()}
        return {layer: found.get(name, default) for layer, name in names.items()}

    ranks = values("rank_pattern", config["r"])
    alphas = values("alpha_pattern", config["lora_alpha"])
    result = {}
    for layer, rank in ranks.items():
        divisor = math.sqrt(rank) if config.get("use_rslora") else rank
        result[layer] = Scaling(rank, alphas[layer], alphas[layer] / divisor)
    return result


def _plain_pattern(key: str, values: dict[str, Any], default: Any) -> Json:
    """Return one pattern for each value other than the default, which lists its layers."""
    by_last_part: dict[str, set[Any]] = {}
    for name, value in values.items():
        by_last_part.setdefault(name.rpartition(".")[2], set()).add(value)
    by_value: dict[Any, set[str]] = {}
    for name, value in values.items():
        last_part = name.rpartition(".")[2]
        is_shared = len(by_last_part[last_part]) == 1
        choice = re.escape(last_part) if is_shared else f"^{re.escape(name)}"
        by_value.setdefault(value, set()).add(choice)
    by_value.pop(default, None)
    # PEFT matches a targeted parameter's name, and vLLM that of its layer.
    pattern = {rf"({'|'.join(sorted(of))})(\.weight)?": value for value, of in by_value.items()}
    if len(pattern) > _MOST_PLAIN_PATTERNS or sum(map(len, pattern)) > _MOST_PLAIN_CHARACTERS:
        raise BadAdapterError(f"its {key} gives too many layers a value of their own")
    return pattern


def plain_patterns(config: Json, layers: Collection[str]) -> Json:
    """Return a rank_pattern and an alpha_pattern that mean the same, and are cheap to match."""
    names, found = _peft_names(config, layers), scalings(config, layers)
    ranks = {names[layer].removesuffix(".weight"): one.rank for layer, one in found.items()}
    alphas = {names[layer].removesuffix(".weight"): one.alpha for layer, one in found.items()}
    return {
        "rank_pattern": _plain_pattern("rank_pattern", ranks, config["r"]),
        "alpha_pattern": _plain_pattern("alpha_pattern", alphas, config["lora_alpha"]),
    }

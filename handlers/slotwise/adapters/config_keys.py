"""The keys that adapter_config.json may set. Any other refuses the adapter, unless it is unset.

PEFT gains variants with most releases, and an engine that does not know one computes plain LoRA
in its place. So a key is listed here only once PEFT's code for it has been read.
"""

import math
from collections.abc import Callable
from typing import Any

from slotwise.adapters.files import CONFIG, BadAdapterError, NeedsMergeError
from slotwise.common.errors import show
from slotwise.common.types import Json

# Whatever their values, PEFT computes the same from the saved weights.
_WITHOUT_EFFECT = frozenset(
    (
        # Where the adapter came from.
        *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "task_type"),
        *("unsloth_training_method", "unsloth_load_in_4bit"),
        # How it was trained or held in memory. Only the first releases wrote merge_weights.
        *("inference_mode", "lora_dropout", "runtime_config", "merge_weights"),
        # PEFT overrides this one from each layer's class.
        "fan_in_fan_out",
        # The options of an init or a variant, which is judged by the key that turns it on.
        *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
        *("megatron_core", "qalora_group_size"),
    )
)
# For PEFT an empty object turns these variants on, with their default options.
_ON_WHEN_EMPTY = ("use_bdlora", "arrow_config", "kasa_config", "velora_config", "monteclora_config")
# These choose the first values of A and B. The others also change the base model's weights.
_SAFE_INITS = ("gaussian", "eva", "orthogonal", "mica", "nora")
# PEFT makes these changes to the base again at each load. The others need the training data.
_REPEATED_INITS = ("pissa", "olora", "loftq")
_NOT_ON_ENGINE = {
    "torch": ("target_parameters",),
    "vllm": ("modules_to_save",),
    "trtllm": ("target_parameters", "modules_to_save", "rank_pattern", "alpha_pattern"),
}

_Test = Callable[[Any], bool]


def _is_rank(value: Any) -> bool:
    return type(value) is int and value > 0


def _is_alpha(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 2**63 and math.isfinite(value)


def _is_flag(value: Any) -> bool:
    return isinstance(value, bool)


def _list_of(kind: type) -> _Test:
    return lambda value: isinstance(value, list) and all(type(item) is kind for item in value)


def _one_or_list_of(kind: type) -> _Test:
    return lambda value: type(value) is kind or _list_of(kind)(value)


def _map_to(test: _Test) -> _Test:
    return lambda value: isinstance(value, dict) and all(map(test, value.values()))


# The keys that are applied, or are compared with the saved tensors, and what each must be.
_APPLIED: dict[str, tuple[_Test, str]] = {
    "r": (_is_rank, "a positive integer"),
    "lora_alpha": (_is_alpha, "a finite number"),
    "use_rslora": (_is_flag, "true or false"),
    "rank_pattern": (_map_to(_is_rank), "a map of names to positive integers"),
    "alpha_pattern": (_map_to(_is_alpha), "a map of names to finite numbers"),
    "target_modules": (_one_or_list_of(str), "a pattern or a list of names"),
    "exclude_modules": (_one_or_list_of(str), "a pattern or a list of names"),
    "layers_pattern": (_one_or_list_of(str), "a pattern or a list of patterns"),
    "layers_to_transform": (_one_or_list_of(int), "an integer or a list of integers"),
    "target_parameters": (_list_of(str), "a list of names"),
    "ensure_weight_tying": (_is_flag, "true or false"),
    # These two add tensors, each of which must be an unchanged copy of the base model's.
    "modules_to_save": (_list_of(str), "a list of names"),
    "bias": (lambda value: value in ("none", "all", "lora_only"), "none, all or lora_only"),
}


def _is_set(key: str, value: Any) -> bool:
    if value is None or value is False:
        return False
    return key in _ON_WHEN_EMPTY or value not in ("", [], {})


def check_init(init: Any) -> None:
    if _is_flag(init) or (isinstance(init, str) and init.lower() in _SAFE_INITS):
        return
    reason = (
        f"its init_lora_weights={show(init)} changes the base, or is not known to leave it "
        "unchanged"
    )
    if isinstance(init, str) and init.lower().startswith(_REPEATED_INITS):
        raise NeedsMergeError(reason)
    raise BadAdapterError(f"{reason}; convert it to a plain LoRA")


def effective_keys(config: Json) -> set[str]:
    """Name the keys that are set, and may change what the adapter computes."""
    return {key for key, value in config.items() if _is_set(key, value)} - _WITHOUT_EFFECT


def checked_keys(config: Json, engine: str) -> Json:
    """Return the keys that are set, or raise BadAdapterError for the first that is not served."""
    given = {key: value for key, value in config.items() if _is_set(key, value)}
    if (kind := given.get("peft_type", "LORA")) != "LORA":
        raise NeedsMergeError(f"its peft_type is {show(kind)}, not LORA")
    for key, value in given.items():
        if key == "init_lora_weights":
            check_init(value)
        elif key in _NOT_ON_ENGINE[engine]:
            raise NeedsMergeError(f"its {key} is not supported on the {engine} engine")
        elif key in _APPLIED:
            is_valid, expected = _APPLIED[key]
            if not is_valid(value):
                raise BadAdapterError(f"its {key} must be {expected}")
        elif key != "peft_type" and key not in _WITHOUT_EFFECT:
            raise NeedsMergeError(
                f"its {CONFIG} sets {show(key)}, which is not supported: only plain LoRA is"
            )
    for key in ("r", "lora_alpha"):
        if key not in given:
            raise BadAdapterError(f"its {CONFIG} has no {key}")
    if "target_modules" not in given and "target_parameters" not in given:
        raise BadAdapterError(f"its {CONFIG} has no target_modules")
    return given

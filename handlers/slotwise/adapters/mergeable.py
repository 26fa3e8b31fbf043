"""What an adapter's files alone say about merging it into its base. peft has the last word."""

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path

from slotwise.adapters.checkpoint import Checkpoint, is_embedding, is_head
from slotwise.adapters.config_keys import check_init, effective_keys
from slotwise.adapters.files import (
    LORA_KEY,
    BadAdapterError,
    NeedsMergeError,
    read_config,
    read_tensors,
)
from slotwise.adapters.targeting import is_stacked
from slotwise.common.errors import show
from slotwise.common.tensors import Tensor
from slotwise.common.types import Json
from slotwise.settings.model import Settings

# These add virtual tokens, or compute their change from each input. No set of weights equals them.
_UNMERGEABLE_TYPES = """
    PROMPT_TUNING MULTITASK_PROMPT_TUNING P_TUNING PREFIX_TUNING CPT CARTRIDGE ADAPTION_PROMPT
    POLY XLORA SHADOW LILY
""".split()
# Replicated layers share their weights, into which each would merge a change of its own.
_UNMERGEABLE_KEYS = {"alora_invocation_tokens", "arrow_config", "layer_replication"}
_RESHAPING_KEYS = {"use_bdlora", "use_qalora"}
_UNSERVED_TASKS = ("SEQ_2_SEQ_LM", "TOKEN_CLS", "QUESTION_ANS")
_CLASSIFIER = re.compile(r"(?:base_model\.model\.)?(score|classifier|classifier\.out_proj)\.weight")

_Shapes = dict[str, dict[str, tuple[int, ...]]]  # of each layer's A and B


def count_labels(tensors: Mapping[str, Tensor]) -> int | None:
    """Return the number of outputs of the classifier's head, if the adapter has one."""
    for key, tensor in tensors.items():
        if _CLASSIFIER.fullmatch(key) and len(tensor.shape) == 2:
            return tensor.shape[0]
    return None


def is_saved_whole(key: str, config: Json) -> bool:
    """Say whether PEFT saves and loads this weight of the model along with a plain LoRA."""
    layer, _, parameter = key.replace(".base_layer", "").rpartition(".")
    if parameter == "bias" and config.get("bias", "none") != "none":
        return True
    if parameter in ("weight", "bias") and (is_embedding(layer) or is_head(layer)):
        return True
    return any(f"{name}." in key for name in config.get("modules_to_save", ()))


def _check_kind(config: Json) -> None:
    if (kind := config.get("peft_type")) in _UNMERGEABLE_TYPES:
        raise BadAdapterError(
            f"peft cannot merge the peft_type {show(kind)} into a model's weights"
        )
    if keys := effective_keys(config) & _UNMERGEABLE_KEYS:
        raise BadAdapterError(f"peft cannot merge an adapter that sets {min(keys)}")
    if (task := config.get("task_type")) in _UNSERVED_TASKS:
        raise BadAdapterError(f"no engine serves its task_type {show(task)}")
    with contextlib.suppress(NeedsMergeError):  # peft makes that change to the base again
        check_init(config.get("init_lora_weights") or False)


def _check_against_base(pairs: _Shapes, base: Checkpoint) -> None:
    sizes = base.sizes(pairs)
    for layer, pair in pairs.items():
        if is_embedding(layer) or is_head(layer) or is_stacked(layer):
            continue  # a vocabulary may have grown, and stacked experts show no size
        if layer not in sizes and base.sizes([re.sub(r"\.\d+\.", ".0.", layer, count=1)]):
            raise BadAdapterError(f"it has {layer}, but the model has fewer layers")
        size = sizes.get(layer)
        if size and (pair["A"][1:], pair["B"][:1]) != ((size.inputs,), (size.outputs,)):
            raise BadAdapterError(f"its {layer} does not have the size of the model's")


def _check_lora(config: Json, tensors: Mapping[str, Tensor], base: Checkpoint | None) -> None:
    pairs: _Shapes = {}
    for key, tensor in tensors.items():
        if match := LORA_KEY.fullmatch(key):
            pairs.setdefault(match[1], {})[match[3]] = tensor.shape
    with_magnitude = {
        key.removeprefix("base_model.model.").partition(".lora_magnitude_vector")[0]
        for key in tensors
    }
    for layer, pair in pairs.items():
        if len(pair) != 2:
            raise BadAdapterError(f"its {layer} has only one of lora_A and lora_B")
        if config.get("use_dora") and layer not in with_magnitude:
            raise BadAdapterError(f"its {layer} has no lora_magnitude_vector, which DoRA needs")
    if base and not effective_keys(config) & _RESHAPING_KEYS:
        _check_against_base(pairs, base)


def check_mergeable(folder: Path, settings: Settings, *, read_values: bool = True) -> None:
    """Raise BadAdapterError if a merge is sure to fail, or to give a broken model."""
    config = read_config(folder)
    _check_kind(config)
    tensors = read_tensors(folder)
    if not tensors:
        raise BadAdapterError("it has no tensors")
    for key, tensor in tensors.items():
        if read_values and not tensor.is_finite():
            raise BadAdapterError(f"its {key} holds NaN or infinity")
    if config.get("peft_type", "LORA") == "LORA":
        _check_lora(config, tensors, Checkpoint.open(settings.model, settings.revision))

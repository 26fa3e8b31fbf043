"""What a model's sentence-transformers files say about its use. Both engines follow them."""

import json
from dataclasses import dataclass, field
from typing import Any

from slotwise.common.errors import LoadError
from slotwise.common.types import Json
from slotwise.engines.base import model_file
from slotwise.protocol.engine import PoolingInfo
from slotwise.settings.model import Settings

# Older files have a flag for each mode. Several modes are joined in this order.
_MODE_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


def read_json(settings: Settings, name: str) -> Any:
    file = model_file(settings, name)
    try:
        return json.loads(file.read_bytes()) if file else {}
    except ValueError as error:
        raise LoadError(f"the model's {name} is not JSON: {error}") from None


@dataclass
class SentenceFiles:
    modes: list[str] = field(default_factory=list)  # empty if the model has no such files
    dense_folders: list[str] = field(default_factory=list)  # layers that follow the pooling
    normalizes: bool = True
    lower_case: bool = False
    max_length: int | None = None


def read_sentence_files(settings: Settings) -> SentenceFiles:
    encoder = read_json(settings, "sentence_bert_config.json")
    files = SentenceFiles(
        lower_case=bool(encoder.get("do_lower_case")), max_length=encoder.get("max_seq_length")
    )
    modules = read_json(settings, "modules.json") if settings.task == "embed" else []
    files.normalizes = not modules
    for module in modules:
        kind = module["type"].rpartition(".")[2]
        if kind == "Pooling":
            config = read_json(settings, f"{module['path']}/config.json")
            named = config.get("pooling_mode") or [
                m for f, m in _MODE_FLAGS.items() if config.get(f)
            ]
            files.modes = [named] if isinstance(named, str) else list(named)
        elif kind == "Dense":
            files.dense_folders.append(module["path"])
        elif kind == "Normalize":
            files.normalizes = True
        elif kind != "Transformer":
            raise LoadError(f"the model's modules.json has a {kind} module, which is not supported")
    return files


def _named_activation(settings: Settings, config: Any) -> str:
    """Return the class that a cross-encoder names, from wherever its release saved it."""
    named = (
        read_json(settings, "config_sentence_transformers.json").get("activation_fn")
        or (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
    )
    return str(named or "").rpartition(".")[2]


def pooling_info(settings: Settings, files: SentenceFiles, config: Any) -> PoolingInfo:
    """`config` is transformers' configuration of the model."""
    if settings.task == "embed":
        normalizes = files.normalizes if settings.normalize is None else settings.normalize
        return PoolingInfo("normalize", normalizes, lower_case=files.lower_case)
    names: Json = {str(index): name for index, name in config.id2label.items()}
    labels = [names.get(str(index), f"LABEL_{index}") for index in range(config.num_labels)]
    if settings.task == "rerank" and len(labels) != 1:
        raise LoadError(
            f"option.task=rerank needs a cross-encoder with one label, but this model has "
            f"{len(labels)}; use option.task=classify or text-embedding"
        )
    named = _named_activation(settings, config)
    if named not in ("", "Identity", "Sigmoid"):
        raise LoadError(f"the model's scores need the activation {named}, which is not supported")
    problem = getattr(config, "problem_type", None)
    separate = named == "Sigmoid" or len(labels) == 1 or problem == "multi_label_classification"
    is_raw = named == "Identity" or (problem == "regression" and settings.task == "classify")
    return PoolingInfo("sigmoid" if separate else "softmax", not is_raw, labels, files.lower_case)

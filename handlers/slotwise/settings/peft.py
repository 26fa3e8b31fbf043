"""An option.model_id that is a PEFT adapter. It is served on its base, to every request.

One that is not plain LoRA is merged into that base later, by `fetch_model`.
"""

import json
import os
from collections.abc import Callable
from pathlib import Path

from slotwise.common.errors import LoadError, describe
from slotwise.settings.model import Settings

ADAPTER_CONFIG = "adapter_config.json"

# Beside one of these, a config.json is a whole model's. Otherwise it may give an adapter's labels.
MODEL_WEIGHTS = (
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
    "consolidated.safetensors",
)


def is_adapter(has: Callable[[str], bool]) -> bool:
    """Say whether a folder holds an adapter and no model. `has` looks for a file in it."""
    return has(ADAPTER_CONFIG) and not (has("config.json") and any(map(has, MODEL_WEIGHTS)))


def serve_on_its_base(settings: Settings, folder: Path) -> Settings:
    """Point the settings at the base model, if `folder` holds an adapter and no model."""
    if not is_adapter(lambda name: os.path.isfile(folder / name)):
        return settings
    what = "option.model_id is a PEFT adapter"
    try:
        config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
        base = config["base_model_name_or_path"]
        rank = 1  # other methods give these two keys other meanings, and are merged
        if config.get("peft_type", "LORA") == "LORA":
            rank = max(map(int, [config.get("r", 1), *(config.get("rank_pattern") or {}).values()]))
    except (OSError, ValueError, OverflowError, LookupError, TypeError, AttributeError) as error:
        raise LoadError(f"{what} whose {ADAPTER_CONFIG} is broken: {describe(error)}") from None
    advice = "set option.model_id to its base model, and put the adapter under adapters/"
    if not base or not isinstance(base, str):
        raise LoadError(f"{what} that does not name its base; {advice}")
    if settings.enable_lora:
        raise LoadError(f"{what}, so other adapters cannot be served with it; {advice}")
    return settings.changed(
        peft_folder=folder,
        model_id=base,
        revision=config.get("revision"),
        enable_lora=True,
        max_loras=1,
        max_lora_rank=max(rank, settings.max_lora_rank),
    )

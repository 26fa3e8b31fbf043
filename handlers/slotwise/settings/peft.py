"""An option.model_id that is a PEFT adapter. It is served on its base, to every request."""

import json
import os
from pathlib import Path

from slotwise.common.errors import LoadError, describe
from slotwise.settings.model import Settings

ADAPTER_CONFIG = "adapter_config.json"


def serve_on_its_base(settings: Settings, folder: Path) -> Settings:
    """Point the settings at the base model, if `folder` holds an adapter and no model."""
    if not os.path.isfile(folder / ADAPTER_CONFIG) or os.path.exists(folder / "config.json"):
        return settings
    what = "option.model_id is a PEFT adapter"
    try:
        config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
        base = config["base_model_name_or_path"]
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

"""The lines that `slotwise package` adds, so that Java cannot choose other than was predicted.

Java chooses its defaults from the model's config, and skips them all if it does not find that.
"""

import re
from collections.abc import Mapping
from pathlib import Path

import javaproperties

from slotwise.settings import mode
from slotwise.settings.findings import Entry
from slotwise.settings.model import Settings
from slotwise.settings.traps import ENTRY_POINT

HEADING = "# Added by slotwise package"
_ENTRY_POINT_LINE = re.compile(rb"^[ \t]*option\.entryPoint[ \t=:][^\r\n]*", re.MULTILINE)


def pins(entries: Mapping[str, Entry], settings: Settings) -> dict[str, str]:
    lines = {} if "engine" in entries else {"engine": "Python"}
    model = entries.get("option.model_id")
    # Beside model data that variable would load a second model, so the endpoint cannot keep it.
    if (
        model
        and model.source == "environment HF_MODEL_ID"
        and not Path(model.value).is_relative_to(settings.model_dir)
    ):
        lines["option.model_id"] = model.value
    if mode.raw(entries, "option.rolling_batch", "auto") == "auto" and settings.mode == "async":
        lines.update({"option.rolling_batch": "disable", "option.async_mode": "true"})
    has_degree = any(entry.name.startswith("tensor_parallel_") for entry in entries.values())
    # Java reads a written max as every GPU for each stage of a pipeline.
    if settings.engine != "torch" and not has_degree and settings.pipeline_parallel_degree == 1:
        lines["option.tensor_parallel_degree"] = "max"
    return lines


def pinned(properties: bytes, lines: Mapping[str, str]) -> bytes:
    """Point DJL at Slotwise, and add the lines. The file wins over any variable."""
    entry_point = f"option.entryPoint={ENTRY_POINT}".encode()
    changed, count = _ENTRY_POINT_LINE.subn(entry_point, properties)
    changed = changed if count else entry_point + b"\n" + properties
    if not lines:
        return changed
    # Last, where they win, and after a blank line, which ends any trailing backslash.
    added = "".join(javaproperties.join_key_value(*line) + "\n" for line in lines.items())
    return changed + f"\n\n{HEADING}\n{added}".encode()

"""Predicts the settings in AWS's vLLM container, whose SM_VLLM_* variables become vLLM's flags."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from slotwise.preflight import paths
from slotwise.settings import images, refusals, sources, vllm_flags
from slotwise.settings.engine_keys import engine_keys
from slotwise.settings.findings import Entry, Findings
from slotwise.settings.resolve import Resolution

_LISTS = ("served_model_name", "api_key", "lora_modules")


class _Adapter(NamedTuple):
    name: str
    path: str


def _value(name: str, text: str) -> Any:
    value: Any = True if text.lower() == "true" else text
    if text.startswith("["):
        with contextlib.suppress(ValueError):
            value = json.loads(text)
    if name in _LISTS:
        words = value if isinstance(value, list) else [text]
        return [word if isinstance(word, str) else json.dumps(word) for word in words]
    if name == "api_server_count":
        return int(text)
    return text if name in ("model", "chat_template") else value


def _adapter(word: str) -> _Adapter:
    if word.startswith("{"):
        fields = json.loads(word)
        return _Adapter(str(fields["name"]), str(fields["path"]))
    name, path = word.split("=")
    return _Adapter(name, path)


def _flags(variables: Mapping[str, str], findings: Findings) -> dict[str, Any]:
    flags: dict[str, Any] = {}
    of_engine = engine_keys("vllm")
    for variable, text in variables.items():
        if not variable.startswith(images.FLAG_PREFIX) or text.lower() in ("", "false"):
            continue
        name = variable.removeprefix(images.FLAG_PREFIX).lower()
        try:
            value = _value(name, text)
            if name == "lora_modules":
                value = [_adapter(word) for word in value]
        except (ValueError, KeyError):
            findings.error(f"environment {variable}", "vLLM cannot read its value")
            continue
        if value is True and name.startswith("no_"):
            name, value = name.removeprefix("no_"), False
        flags[name] = value
    return {**flags, "engine_flags": flags.keys() & of_engine.keys()}


def _check_listed_adapters(flags: Mapping[str, Any], model_dir: Path, findings: Findings) -> None:
    """A path outside the model data may be in the image, so nothing is known of it."""
    for adapter in flags.get("lora_modules", ()):
        path = Path(adapter.path)
        if not path.is_relative_to(images.MOUNT):
            continue
        if not (model_dir / path.relative_to(images.MOUNT)).exists():
            source = f"environment {images.FLAG_PREFIX}LORA_MODULES"
            findings.error(source, f"{adapter.path} is not in the model data")


def _by_its_variable(entry: Entry) -> Entry:
    if not entry.source.startswith("--"):
        return entry
    variable = images.FLAG_PREFIX + entry.source[2:].replace("-", "_").upper()
    return Entry(entry.key, entry.raw, f"environment {variable}")


def predict(
    model_dir: Path, file: Path | None, variables: Mapping[str, str], findings: Findings
) -> Resolution:
    """`model_dir` does not exist if there is no model data."""
    has_data = model_dir.is_dir()
    if file and file.name != sources.FILE_NAME:
        findings.error(file.name, f"the vLLM image reads only a file named {sources.FILE_NAME}")
    flags, hub_id = _flags(variables, findings), variables.get("HF_MODEL_ID", images.MOUNT)
    if not has_data and hub_id:
        flags.setdefault("model", hub_id)
    if flags.get("model", "").rstrip("/") == images.MOUNT:
        del flags["model"]
    if "config" in flags:
        source = f"environment {images.FLAG_PREFIX}CONFIG"
        findings.warn(source, "the flags in that file are not checked until the server starts")
    if has_data:
        _check_listed_adapters(flags, model_dir, findings)
    entries = vllm_flags.gather(flags, variables, model_dir, findings)
    entries = {key: _by_its_variable(entry) for key, entry in entries.items()}
    paths.check_paths(entries, model_dir if has_data else None, findings)
    if has_data:
        entries = {key: paths.as_seen_from_here(one, model_dir) for key, one in entries.items()}
    resolution = vllm_flags.resolved(entries, flags, variables, model_dir, findings)
    if has_data and hub_id not in ("", images.MOUNT, resolution.settings.model_id):
        report = findings.error if refusals.missing_model(resolution.settings) else findings.warn
        report(
            "environment HF_MODEL_ID",
            "the vLLM image ignores it beside model data; name the model in SM_VLLM_MODEL",
        )
    if variables.get(images.PLUGINS) and not images.names_plugin(variables):
        findings.warn(
            f"environment {images.PLUGINS}",
            f"vLLM will serve without Slotwise; add {images.PLUGIN}",
        )
    return resolution

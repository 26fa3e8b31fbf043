"""Predicts what the LMI image would make of a model directory, without loading the model."""

from collections.abc import Mapping
from pathlib import Path

from slotwise.adapters.checkpoint import Checkpoint
from slotwise.adapters.files import BadAdapterError, weights_file
from slotwise.adapters.vetting import unused_code_warning, unused_template_warning, vet
from slotwise.common.errors import LoadError
from slotwise.preflight.deployment import check_deployment
from slotwise.settings import mode, sources, traps
from slotwise.settings.findings import Entry, Findings
from slotwise.settings.load import locate
from slotwise.settings.model import EngineName, find_adapters
from slotwise.settings.resolve import Resolution, resolve


def _check_adapters(resolution: Resolution) -> None:
    settings, findings = resolution.settings, resolution.findings
    folders = find_adapters(settings.model_dir)
    base = Checkpoint.open(settings.model, settings.revision) if folders else None
    for folder in folders:
        source = f"adapters/{folder.name}"
        if not settings.enable_lora:
            findings.warn(source, "it will not be served: option.enable_lora=false")
            continue
        try:
            # Reading every number of many large adapters would take too long for a check.
            small = weights_file(folder).stat().st_size < 32 << 20
            vet(folder, settings, base, read_values=small)
            if warning := unused_template_warning(folder, settings):
                findings.warn(source, warning)
            if settings.adapter_code == "none" and (folder / "model.py").exists():
                findings.warn(source, unused_code_warning(settings))
        except (BadAdapterError, OSError, LoadError) as error:
            findings.error(source, f"the adapter is unusable: {error}")


def inspect(
    path: Path | None, env_file: Path | None, variables: Mapping[str, str], packaged: bool = False
) -> Resolution:
    """Predict what the LMI image would make of a model directory, a file or variables alone.

    `packaged` judges it as `slotwise package` will leave it, with the entry point set.
    """
    findings = Findings()
    if env_file:
        variables = {**variables, **sources.read_env_file(env_file, findings)}
    model_dir, file = locate(path) if path else (Path("/opt/ml/model/(none)"), None)
    entries = sources.gather(file, variables, findings)
    unreadable = bool(findings.errors) and not entries
    image = variables.get("SERVING_FEATURES", "") + mode.raw(entries, "option.entryPoint")
    if packaged:
        findings[:] = [
            finding for finding in findings if "OPTION_ENTRYPOINT)" not in finding.message
        ]
        entries["option.entryPoint"] = Entry("option.entryPoint", traps.ENTRY_POINT, "package")
    fallback: EngineName = "trtllm" if "trtllm" in image or "tensorrt" in image else "vllm"
    resolution = resolve(entries, mode.predict(entries), model_dir, findings, fallback=fallback)
    if not unreadable:
        traps.check_reading(entries, findings)
        check_deployment(resolution, variables)
        _check_adapters(resolution)
    return resolution

"""Predicts what an image would make of a model directory, without loading the model."""

from collections.abc import Mapping
from pathlib import Path

from slotwise.adapters.checkpoint import Checkpoint
from slotwise.adapters.files import BadAdapterError, weights_file
from slotwise.adapters.sources import Folder, Rules
from slotwise.adapters.vetting import (
    other_base_warning,
    unused_code_warning,
    vet,
)
from slotwise.common.errors import LoadError
from slotwise.merging.decision import predict_merge
from slotwise.preflight import paths, vllm_container
from slotwise.preflight.aliases import check_aliases
from slotwise.preflight.deployment import check_deployment
from slotwise.preflight.model_py import check_model_py
from slotwise.preflight.parsers import check_parsers
from slotwise.preflight.weights import check_weights, missing_weights
from slotwise.settings import images, mode, refusals, sources, traps
from slotwise.settings.findings import Entry, Findings
from slotwise.settings.load import locate
from slotwise.settings.model import EngineName, find_adapters
from slotwise.settings.resolve import Resolution, resolve

_NO_DATA = Path("/opt/ml/model/(none)")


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
            Folder(folder).chosen_files(Rules())
            # Reading every number of many large adapters would take too long for a check.
            small = weights_file(folder).stat().st_size < 32 << 20
            vet(folder, settings, base, read_values=small)
            if warning := other_base_warning(folder, settings):
                findings.warn(source, warning)
            if settings.adapter_code == "none" and (folder / "model.py").exists():
                findings.warn(source, unused_code_warning(settings))
            else:
                check_model_py(folder, settings, of_adapter=True)
        except (BadAdapterError, OSError, LoadError) as error:
            findings.error(source, f"the adapter is unusable: {error}")


def _check_directory(resolution: Resolution, model_may_follow: bool) -> None:
    settings, findings = resolution.settings, resolution.findings
    paths.check_named_files(resolution)
    if problem := refusals.missing_model(settings) or missing_weights(settings):
        (findings.warn if model_may_follow else findings.error)(None, problem)
    point = resolution.entries.get("option.entryPoint")
    if point and point.value.endswith(".py") and not (settings.model_dir / point.value).is_file():
        findings.error(point, f"{point} names a file that the model directory lacks")
    if (settings.model_dir / "requirements.txt").is_file():
        findings.warn(
            "requirements.txt",
            "the container installs it over its own packages, torch and vLLM included; "
            "remove it unless model.py needs it",
        )
    try:
        check_model_py(settings.model_dir, settings)
    except LoadError as error:
        findings.error("model.py", str(error))
    predict_merge(settings, findings)


def _under_djl(
    path: Path | None, variables: Mapping[str, str], findings: Findings, packaged: bool
) -> tuple[Resolution, bool]:
    """Also say whether the settings could be read at all."""
    model_dir, file = locate(path) if path else (_NO_DATA, None)
    entries = sources.gather(file, variables, findings)
    paths.check_paths(entries, model_dir if path and path.is_dir() else None, findings)
    if path and path.is_dir():
        entries = {key: paths.as_seen_from_here(one, model_dir) for key, one in entries.items()}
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
        check_deployment(resolution, variables, packaged)
    return resolution, not unreadable


def inspect(
    path: Path | None,
    env_file: Path | None,
    variables: Mapping[str, str],
    packaged: bool = False,
    model_may_follow: bool = False,
    image: str | None = None,
    reads_s3: bool = False,
) -> Resolution:
    """Predict what the image would make of a model directory, a file or variables alone.

    `packaged` judges it as `slotwise package` will leave it, with the entry point set.
    `model_may_follow` means that the weights, or a variable that names them, can be added later.
    `reads_s3` allows calls to a store in S3, to check its aliases.
    """
    findings = Findings()
    if env_file:
        variables = {**variables, **sources.read_env_file(env_file, findings)}
    if images.runs_vllm(image, variables):
        model_dir, file = locate(path) if path else (_NO_DATA, None)
        resolution, is_read = vllm_container.predict(model_dir, file, variables, findings), True
    else:
        resolution, is_read = _under_djl(path, variables, findings, packaged)
    if is_read:
        check_parsers(resolution)
        check_weights(resolution, variables.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN") == "1")
        _check_adapters(resolution)
        check_aliases(resolution, reads_s3)
        if path and path.is_dir():
            _check_directory(resolution, model_may_follow)
    return resolution

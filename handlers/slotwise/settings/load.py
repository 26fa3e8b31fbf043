"""The three ways in which settings are read: by DJL's worker, the native host, and `check`."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from slotwise.core import logs
from slotwise.core.adapters.checkpoint import Checkpoint
from slotwise.core.adapters.files import BadAdapterError, find_adapters, weights_file
from slotwise.core.adapters.vetting import unused_template_warning, vet
from slotwise.core.errors import LoadError
from slotwise.settings import mode, parallel, sources, traps
from slotwise.settings.findings import Entry, Findings
from slotwise.settings.model import EngineName, Settings
from slotwise.settings.resolve import Resolution, first_installed, resolve


def _accept(resolution: Resolution) -> Settings:
    logs.configure(as_json=resolution.settings.log_format == "json")
    for finding in resolution.findings:
        if finding.level == "warning":
            logs.log.warning("%s", finding)
    if errors := resolution.findings.errors:
        raise LoadError("\n".join(map(str, errors)))
    return resolution.settings


def _wrote_tensor_degree(resolution: Resolution) -> bool:
    """Tell a degree that the user chose from one that DJL filled in. Its properties look alike."""
    if "option.tensor_parallel_size" in resolution.entries:
        return True
    written = []
    file = resolution.settings.model_dir / sources.FILE_NAME
    if file.is_file():
        # The LMI image lacks the package that parses this file, and one key needs no more.
        pattern = r"(?m)^[ \t]*option\.tensor_parallel_degree[ \t=:]+(\S+)"
        written = re.findall(pattern, file.read_text(encoding="latin-1"))[-1:]
    for entry in sources.from_environment(os.environ, Findings()):
        if entry.name == "tensor_parallel_degree":
            written.append(entry.value)
    return bool(written) and written[0] != "max"


def _fit_to_djls_gpus(resolution: Resolution) -> None:
    """Share out the GPUs that DJL gave this worker, or say why they are too few."""
    settings, findings = resolution.settings, resolution.findings
    layout = parallel.layout_of(settings)
    if layout.headless:
        findings.error(resolution.given["node_rank"], traps.HEADLESS)
    on_cpu = mode.raw(resolution.entries, "option.device_id", "-1") == "-1"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if settings.engine == "torch" or layout.on_ray or on_cpu or not visible:
        return
    if not _wrote_tensor_degree(resolution):
        # DJL counted every GPU into it, and knows nothing of replicas or of vLLM's spellings.
        settings.tensor_parallel_degree = None
    elif "option.tensor_parallel_size" not in resolution.entries and (
        hidden := parallel.hidden_by_djl(layout, len(visible.split(",")))
    ):
        findings.error(None, hidden)


def from_djl(properties: Mapping[str, Any], asynchronous: bool) -> Settings:
    """Read the properties of DJL's first call. Java has merged the file and the environment."""
    entries = {
        f"option.{name}": Entry(f"option.{name}", value, "")
        for name, value in properties.items()
        if isinstance(value, str)  # model.py's formatters come as functions
    }
    findings = Findings()
    resolution = resolve(
        entries,
        mode.observe(entries, asynchronous),
        Path(properties["model_dir"]),
        findings,
        fallback=first_installed(),
        from_djl=True,
    )
    settings = resolution.settings
    if "max_rolling_batch_size" not in resolution.given:
        settings.max_rolling_batch_size = 32  # what Java's loop uses when nothing filled it in
    _fit_to_djls_gpus(resolution)
    ranks = os.environ.get("OMPI_COMM_WORLD_SIZE", "1")
    if ranks != "1":
        edit = traps.MPI_EDIT if settings.engine == "trtllm" else "remove option.mpi_mode"
        findings.error(
            None, f"DJL started {ranks} handlers under MPI, but the engine starts its own; {edit}"
        )
    if settings.mode == "rolling" and settings.enable_lora:
        findings.warn(None, traps.ADAPTER_RACE)
    if settings.api_key:
        findings.warn(None, "option.api_key has no effect under DJL: requests are not checked")
    return _accept(resolution)


def _locate(path: Path) -> tuple[Path, Path | None]:
    """Return the model directory, and its properties file if it has one."""
    path = path.resolve()
    if not path.exists():
        raise LoadError(f"{path} does not exist")
    if not path.is_dir():
        return path.parent, path
    file = path / sources.FILE_NAME
    return path, file if file.is_file() else None


def for_native_host(path: Path, variables: Mapping[str, str]) -> Settings:
    model_dir, file = _locate(path)
    findings = Findings()
    entries = sources.gather(file, variables, findings)
    decision = mode.predict(entries)
    resolution = resolve(entries, decision, model_dir, findings, fallback=first_installed())
    traps.check_reading(entries, findings)
    if (resolution.settings.model_id or "").startswith("s3://"):
        findings.error(
            resolution.given["model_id"], "only DJL downloads from S3; copy the model to a folder"
        )
    has_weights = any((model_dir / name).is_file() for name in ("config.json", "params.json"))
    if not (resolution.settings.model_id or has_weights or findings.errors):
        findings.error(None, f"{model_dir} has no config.json; set option.model_id")
    return _accept(resolution)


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
    model_dir, file = _locate(path) if path else (Path("/opt/ml/model/(none)"), None)
    entries = sources.gather(file, variables, findings)
    unreadable = bool(findings.errors) and not entries
    image = variables.get("SERVING_FEATURES", "") + mode.raw(entries, "option.entryPoint")
    if packaged:
        findings[:] = [one for one in findings if "OPTION_ENTRYPOINT)" not in one.message]
        entries["option.entryPoint"] = Entry("option.entryPoint", traps.ENTRY_POINT, "package")
    fallback: EngineName = "trtllm" if "trtllm" in image or "tensorrt" in image else "vllm"
    resolution = resolve(entries, mode.predict(entries), model_dir, findings, fallback=fallback)
    if not unreadable:
        traps.check_reading(entries, findings)
        traps.check_deployment(resolution, variables)
        _check_adapters(resolution)
    return resolution

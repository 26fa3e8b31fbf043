"""Reads the settings for each host."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from slotwise.common import logs
from slotwise.common.errors import LoadError
from slotwise.settings import mode, parallel, refusals, sources, traps, vllm_flags
from slotwise.settings.findings import Entry, Findings
from slotwise.settings.model import Settings
from slotwise.settings.resolve import Resolution, first_installed, resolve


def _accept(resolution: Resolution) -> Settings:
    refusals.check_named_files(resolution.settings, resolution.given, resolution.findings)
    refusals.check_parsers_are_installed(resolution.settings, resolution.given, resolution.findings)
    logs.configure(as_json=resolution.settings.log_format == "json")
    for finding in resolution.findings:
        if finding.level == "warning":
            logs.log.warning("%s", finding)
    if errors := resolution.findings.errors:
        raise LoadError("\n".join(map(str, errors)))
    return resolution.settings


def _wrote_tensor_degree(resolution: Resolution) -> bool:
    """DJL sends the same property whether the user wrote the degree or DJL filled it in."""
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
        resolution.settings = settings.changed(tensor_parallel_degree=None)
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
        # That is what Java's loop uses when nothing filled it in.
        resolution.settings = settings.changed(max_rolling_batch_size=32)
    _fit_to_djls_gpus(resolution)
    ranks = os.environ.get("OMPI_COMM_WORLD_SIZE", "1")
    if ranks != "1":
        edit = traps.MPI_EDIT if settings.engine == "trtllm" else "remove option.mpi_mode"
        findings.error(
            None, f"DJL started {ranks} handlers under MPI, but the engine starts its own; {edit}"
        )
    if settings.mode == "rolling" and settings.enable_lora and not settings.peft_folder:
        findings.warn(None, traps.ADAPTER_RACE)
    traps.check_native_only(resolution.given, findings)
    return _accept(resolution)


def locate(path: Path) -> tuple[Path, Path | None]:
    """Return the model directory, and its properties file if it has one."""
    path = path.resolve()
    if not path.exists():
        raise LoadError(f"{path} does not exist")
    if not path.is_dir():
        return path.parent, path
    file = path / sources.FILE_NAME
    return path, file if file.is_file() else None


def for_native_host(path: Path, variables: Mapping[str, str]) -> Settings:
    model_dir, file = locate(path)
    findings = Findings()
    entries = sources.gather(file, variables, findings)
    decision = mode.predict(entries)
    resolution = resolve(entries, decision, model_dir, findings, fallback=first_installed())
    traps.check_reading(entries, findings)
    if not findings.errors and (problem := refusals.missing_model(resolution.settings)):
        findings.error(str(model_dir), problem)
    return _accept(resolution)


def for_vllm_server(flags: Mapping[str, Any], variables: Mapping[str, str]) -> Settings:
    model_dir, findings = vllm_flags.model_directory(flags, variables), Findings()
    entries = vllm_flags.gather(flags, variables, model_dir, findings)
    return _accept(vllm_flags.resolved(entries, flags, variables, model_dir, findings))

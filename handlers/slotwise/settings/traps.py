"""Settings that are valid for Slotwise, but that DJL's Java does not read as they were meant."""

import re
from collections.abc import Mapping

from slotwise.common.errors import nearest
from slotwise.settings import keys, mode
from slotwise.settings.findings import Entry, Findings

ENTRY_POINT = "slotwise.handler"
MPI_EDIT = (
    "set option.rolling_batch=slotwise (any name but trtllm), option.llm_engine=trtllm and "
    "option.backend=pytorch, and remove option.mpi_mode and engine=MPI"
)
ADAPTER_RACE = (
    "in rolling mode, DJL loses the running requests when an adapter is registered, updated or "
    "removed during a step; adapters/ is safe, but live changes need async mode or the native host"
)
HEADLESS = (
    "a node with option.node_rank above 0 takes no requests, so DJL cannot run it; "
    "start it with slotwise serve"
)
_BATCH_NAMES = ("auto", "disable", "vllm", "trtllm", "torch", "slotwise")
# What happens under DJL in place of each option of the native host.
_NATIVE_ONLY = {
    "api_key": "the endpoint has no key",
    "admin_key": "/adapters has no key",
    "adapter_roots": "an adapter may come from any folder",
    "allowed_origins": "CORS is DJL's own setting",
    "drain_timeout": "DJL ends the worker when it likes",
}


def check_native_only(given: Mapping[str, Entry], findings: Findings) -> None:
    for name, effect in _NATIVE_ONLY.items():
        if entry := given.get(name):
            findings.warn(entry, f"{entry.key} is for the native host; under DJL, {effect}")


def check_reading(entries: Mapping[str, Entry], findings: Findings) -> None:
    """Find values that Java misreads. The native host follows Java, so these hold there too."""
    for entry in entries.values():
        name, value = entry.name, entry.value
        prefixed = entry.key != name
        if name in keys.JAVA_BARE and prefixed:
            findings.warn(entry, f"DJL reads {name} only without option. in front")
        elif name in keys.JAVA_OPTIONS and not prefixed:
            findings.warn(entry, f"DJL reads {name} only with option. in front")
        elif name not in keys.JAVA_READS or re.search(r"\s#|^[\"']", value):
            continue
        elif entry.raw != value:
            findings.error(entry, f"{entry} ends in a blank, and Java does not trim it; remove it")
        elif name in keys.JAVA_BOOLEANS and value.lower() not in ("true", "false"):
            findings.error(entry, f"{entry}: Java reads anything but true as false")
        elif name in keys.JAVA_INTEGERS and not re.fullmatch(r"-?\d+", value):
            reported = any(finding.source == entry.source for finding in findings.errors)
            if not reported and (name, value) != ("tensor_parallel_degree", "max"):
                findings.error(entry, f"{entry}: Java needs an integer here")
    _check_mode(entries, findings)


def _check_mode(entries: Mapping[str, Entry], findings: Findings) -> None:
    batch = entries.get("option.rolling_batch")
    name = batch.value if batch else "auto"
    if batch and mode.batch_size(entries) > 1 and name not in ("auto", "disable"):
        findings.warn(batch, f"{batch} has no effect: with batch_size above 1, DJL disables it")
    elif name.lower() in ("", "false", "off", "no", "none", "0") or (
        name not in _BATCH_NAMES and nearest(name, ("auto", "disable"), cutoff=0.8)
    ):
        findings.error(batch, f"{batch} turns rolling on; only exactly disable turns it off")
    elif name in ("lmi-dist", "scheduler", "deepspeed"):
        findings.warn(batch, f"{batch} is old and is served by vLLM; write vllm")
    elif name not in _BATCH_NAMES and (meant := nearest(name, _BATCH_NAMES, cutoff=0.7)):
        findings.warn(batch, f"{batch} is not a name that DJL knows; did you mean {meant}?")
    asynchronous = entries.get("option.async_mode")
    decision = mode.predict(entries)
    if asynchronous and asynchronous.value.lower() == "false" and decision.asynchronous:
        findings.warn(
            asynchronous,
            f"DJL overrides {asynchronous} unless option.rolling_batch names a batch or is disable",
        )
    for key in ("batch_size", "max_dynamic_batch_size"):
        if mode.batch_size(entries, key) > 1 and decision.mode != "dynamic":
            findings.error(
                entries[key],
                f"{entries[key]} makes DJL batch requests in {decision.mode} mode; remove it, "
                "or use batch_size without option.async_mode",
            )

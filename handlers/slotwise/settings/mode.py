"""The mode that DJL chooses before any handler loads, for a text-generation model."""

from collections.abc import Mapping
from dataclasses import dataclass

from slotwise.settings.findings import Entry
from slotwise.settings.model import Mode


@dataclass(frozen=True, slots=True)
class Decision:
    rolling: bool
    asynchronous: bool
    reason: str
    batch_name: str = ""
    mpi: bool = False

    @property
    def mode(self) -> Mode:
        return "rolling" if self.rolling else "async" if self.asynchronous else "dynamic"


def raw(entries: Mapping[str, Entry], key: str, default: str = "") -> str:
    return entries[key].raw if key in entries else default


def is_true(entries: Mapping[str, Entry], key: str) -> bool:
    """Read a boolean as Java does: any letter case, but no trimming."""
    return raw(entries, key).lower() == "true"


def batch_size(entries: Mapping[str, Entry], key: str = "batch_size") -> int:
    text = raw(entries, key).strip()
    return int(text) if text.isdecimal() else 1


def predict(entries: Mapping[str, Entry]) -> Decision:
    """Say what the LMI image would do with these settings."""
    name = raw(entries, "option.rolling_batch", "auto")
    asynchronous = is_true(entries, "option.async_mode")
    if batch_size(entries) > 1:
        return Decision(False, asynchronous, "batch_size is above 1")
    if name == "auto":
        return Decision(
            False, True, "option.rolling_batch names no batch, so the image picks async"
        )
    if name == "disable":
        reason = "option.async_mode=true" if asynchronous else "option.rolling_batch=disable"
        return Decision(False, asynchronous, reason)
    mpi = is_true(entries, "option.mpi_mode") or raw(entries, "engine") == "MPI"
    if name == "lmi-dist":
        return Decision(True, asynchronous, "DJL turns lmi-dist into vllm", "vllm")
    reason = f"option.rolling_batch={name.strip()}"
    return Decision(True, asynchronous, reason, name, mpi or name == "trtllm")


def observe(entries: Mapping[str, Entry], asynchronous: bool) -> Decision:
    """Say what DJL did, from the properties that it gave the worker."""
    name = raw(entries, "option.rolling_batch", "disable")
    return Decision(name != "disable", asynchronous, "chosen by DJL", name)

"""Serves a merged model in place of the adapter that option.model_id names."""

import atexit
import hashlib
import os
from dataclasses import replace
from pathlib import Path

from slotwise.adapters.copies import Copies
from slotwise.common.errors import LoadError
from slotwise.common.logs import log
from slotwise.merging.decision import reason_to_merge
from slotwise.merging.job import ADAPTER_FILES, Job, MergeError
from slotwise.merging.process import locked, merge_into
from slotwise.settings.model import Settings


def _dtype(settings: Settings) -> str:
    """Merge in the type that the engine computes in, so that no more is rounded away."""
    if settings.dtype == "auto" and settings.engine == "torch":
        import torch

        if settings.engine_args.get("device") == "cpu" or not torch.cuda.is_available():
            return "float32"
    return settings.dtype


def _identity(job: Job) -> str:
    """The adapter counts by its content, since each download from S3 has another path."""
    adapter, base = Path(job.adapter), Path(job.base)
    digest = hashlib.sha256(repr(replace(job, adapter="")).encode())
    files = {file for pattern in ADAPTER_FILES for file in adapter.glob(pattern) if file.is_file()}
    for file in sorted(files):
        digest.update(os.fsencode(file.relative_to(adapter)))
        with file.open("rb") as opened:
            while piece := opened.read(1 << 20):
                digest.update(piece)
    for file in sorted(filter(Path.is_file, base.glob("*"))):
        digest.update(repr((file.name, file.stat().st_size, file.stat().st_mtime_ns)).encode())
    return digest.hexdigest()


def _merged(job: Job, owner: int, reason: str) -> Path:
    """DJL's workers have one owner, so they and their successors share one result."""
    scratch = Copies(owner, _identity(job))
    scratch.open()
    if owner == os.getpid():
        atexit.register(scratch.close)
    output = scratch.path("merged")
    with locked(output.parent):
        if not output.exists():
            log.info("option.model_id is merged into its base, because %s", reason)
            comparison = merge_into(output, job, lambda step: log.info("merge: %s", step))
            log.info("the merged model is in %s; %s", output, comparison)
    return output


def merge_if_needed(settings: Settings, owner: int) -> Settings:
    """The result is deleted when the process `owner` ends, or else by the next start."""
    folder = settings.peft_folder
    if not folder or not (reason := reason_to_merge(folder, settings, at_load=True)):
        return settings
    job = Job(
        str(folder), settings.model, settings.revision, _dtype(settings), settings.trust_remote_code
    )
    try:
        merged = _merged(job, owner, reason)
    except (MergeError, OSError) as error:
        raise LoadError(
            f"option.model_id is an adapter that must be merged ({reason}), "
            f"but that failed: {error}"
        ) from None
    return settings.changed(
        model_id=str(merged), revision=None, peft_folder=None, enable_lora=False
    )

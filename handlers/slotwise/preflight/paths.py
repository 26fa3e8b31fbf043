"""Settings that name a path, and whether the endpoint will have that path."""

import os
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from slotwise.settings import refusals
from slotwise.settings.findings import Entry, Finding, Findings
from slotwise.settings.images import MOUNT
from slotwise.settings.resolve import Resolution

_SAGEMAKERS = "/opt/ml"  # it also mounts a model's additional data sources under here
_MODEL_KEYS = ("model_id", "model")
_FOLDER_KEYS = (*_MODEL_KEYS, "adapter_store", "tokenizer")
_TEMPLATE_KEYS = ("chat_template", "response_template")
_PATH_KEYS = (*_FOLDER_KEYS, *_TEMPLATE_KEYS, "lmcache_config_file")
_NOT_IN_THE_DATA = "is not in the model data, so the endpoint has it only if the image does"


def as_seen_from_here(entry: Entry, model_dir: Path) -> Entry:
    """On an endpoint the model directory is /opt/ml/model."""
    path = PurePosixPath(entry.value)
    if entry.name not in _PATH_KEYS or not path.is_relative_to(MOUNT):
        return entry
    return Entry(entry.key, str(model_dir / path.relative_to(MOUNT)), entry.source)


def _travels(entry: Entry, model_dir: Path | None) -> bool:
    """Say whether the value will mean on an endpoint what it means here."""
    value = entry.value
    if not value or "://" in value or (entry.name in _TEMPLATE_KEYS and "{" in value):
        return True
    path = PurePosixPath(os.path.normpath(value))
    if path.is_relative_to(MOUNT):
        path = path.relative_to(MOUNT)
    elif path.is_absolute():
        return path.is_relative_to(_SAGEMAKERS)
    # These lead out of the model directory, or into a hidden folder, which is not packaged.
    if any(part.startswith((".", "~")) for part in path.parts):
        return False
    if model_dir is None or entry.name not in _FOLDER_KEYS or os.path.isdir(model_dir / path):
        return True
    # Anything else may be a hub id, unless it is a folder beside the one that the command runs in.
    return entry.name != "adapter_store" and not os.path.isdir(value)


def check_paths(entries: Mapping[str, Entry], model_dir: Path | None, findings: Findings) -> None:
    """`entries` are as they were written. `model_dir` is None if its files are not known."""
    for entry in entries.values():
        if entry.name in _PATH_KEYS and not _travels(entry, model_dir):
            findings.warn(
                entry,
                f"{entry} {_NOT_IN_THE_DATA}; put it in the model directory, and name it "
                f"as {MOUNT}/NAME",
            )


def refuse_outside(resolution: Resolution) -> None:
    """Make errors of the warnings about folders, for an image that is known not to have them."""
    given = resolution.given
    sources = {given[name].source for name in _FOLDER_KEYS if name in given}
    for at, finding in enumerate(resolution.findings):
        if finding.source in sources and _NOT_IN_THE_DATA in finding.message:
            resolution.findings[at] = Finding("error", finding.source, finding.message)


def check_named_files(resolution: Resolution) -> None:
    """A file outside the model directory may be in the image, so its absence is no error."""
    settings, found = resolution.settings, Findings()
    refusals.check_named_files(settings, resolution.given, found)
    elsewhere = {
        entry.source
        for entry in resolution.given.values()
        if entry.value.startswith("/") and not Path(entry.value).is_relative_to(settings.model_dir)
    }
    for finding in found:
        report = (
            resolution.findings.warn if finding.source in elsewhere else resolution.findings.error
        )
        report(finding.source, finding.message)


def named_inside(resolution: Resolution) -> frozenset[Path]:
    """Return each path in the model directory that any setting's value may mean."""
    model_dir, named = resolution.settings.model_dir, set()
    for entry in resolution.entries.values():
        path = Path(os.path.normpath(model_dir / entry.value))
        for root in (model_dir, Path(MOUNT)):
            if path.is_relative_to(root):
                named.add(path.relative_to(root))
    return frozenset(named)

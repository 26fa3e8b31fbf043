"""Which folder of an archive or a training run holds the adapter. None is ever guessed."""

from collections.abc import Iterable
from pathlib import PurePosixPath

from slotwise.adapters.files import CONFIG, WEIGHTS, BadAdapterError
from slotwise.common.errors import show

_MOST_NAMED = 5
_NAMED_TEMPLATES = "additional_chat_templates"


def adapter_folders(files: Iterable[str]) -> set[PurePosixPath]:
    """Return the folders that hold an adapter, or a part of one."""
    paths = (PurePosixPath(file) for file in files if file.endswith((CONFIG, *WEIGHTS)))
    return {path.parent for path in paths if path.name in (CONFIG, *WEIGHTS)}


def _shared_folder(folders: set[PurePosixPath]) -> PurePosixPath:
    shared = []
    for parts in zip(*(folder.parts for folder in folders), strict=False):
        if len(set(parts)) > 1:
            break
        shared.append(parts[0])
    return PurePosixPath(*shared)


def _several(folders: set[PurePosixPath]) -> BadAdapterError:
    shared = _shared_folder(folders)
    names = sorted("/".join(folder.parts[len(shared.parts) :]) for folder in folders)
    listed = ", ".join(show(f"{name}/") for name in names[:_MOST_NAMED])
    if len(names) > _MOST_NAMED:
        listed += f" and {len(names) - _MOST_NAMED} more"
    return BadAdapterError(f"it holds several adapters, in {listed}; give only the one to serve")


def folder_in_archive(files: Iterable[str]) -> PurePosixPath:
    """Return the adapter's folder. Any other adapter must be inside it, as checkpoints are."""
    folders = adapter_folders(files := list(files))
    if not folders:
        return PurePosixPath()
    if (shared := _shared_folder(folders)) not in folders:
        raise _several(folders)
    _refuse_named_templates(files, shared)
    return shared


def _refuse_named_templates(files: Iterable[str], folder: PurePosixPath) -> None:
    if any(PurePosixPath(file).parent == folder / _NAMED_TEMPLATES for file in files):
        raise BadAdapterError(
            f"it has several chat templates, in {_NAMED_TEMPLATES}/; save the one to use as "
            "chat_template.jinja, and delete that folder"
        )


def refuse_nested(own_files: Iterable[str], all_files: Iterable[str]) -> None:
    """Raise BadAdapterError for a folder that is no adapter itself, but has some inside it."""
    files = list(all_files)
    _refuse_named_templates(files, PurePosixPath())
    if not adapter_folders(own_files) and adapter_folders(files):
        folder = show(f"{folder_in_archive(files)}/")
        raise BadAdapterError(f"it has no {CONFIG}, but {folder} holds an adapter; give that one")

"""Checks the aliases in adapters/ and in the store, as far as that can be read from here."""

import os
from collections.abc import Callable, Collection
from pathlib import Path

from slotwise.adapters import splits
from slotwise.adapters.files import BadAdapterError
from slotwise.adapters.sources import ARCHIVE, is_remote, open_source
from slotwise.common import s3
from slotwise.common.errors import show
from slotwise.settings.model import Settings, find_adapters, find_aliases
from slotwise.settings.resolve import Resolution

_MAX_LISTED = 10_000  # objects at the top of a store in S3


def _in_store(store: str) -> dict[str, bytes]:
    if is_remote(store):
        bucket, prefix = s3.split(f"{store}/")
        listed = s3.list_objects(bucket, prefix, nested=False, most=_MAX_LISTED)
        names = [item.key.removeprefix(prefix) for item in listed]
    else:
        names = sorted(os.listdir(store))
    files = {}
    for name in names:
        if name.endswith(splits.SUFFIX) and not name.startswith("."):
            if is_remote(store):
                data = s3.read_small(f"{store}/{name}", splits.MAX_BYTES + 1)
            else:
                data = splits.read_file(Path(store, name))
            if data is not None:
                files[name.removesuffix(splits.SUFFIX)] = data
    return files


def _check_targets(
    name: str, data: bytes, aliases: Collection[str], exists: Callable[[str], bool]
) -> None:
    for target in splits.parse_split(data).shares:
        if target != name and target in aliases:
            raise BadAdapterError(f"its target {show(target)} is itself an alias")
        if not exists(target):
            raise BadAdapterError(
                f"its target {show(target)} is in neither adapters/ nor the store"
            )


def _store_of(settings: Settings) -> str | None:
    store = settings.adapter_store
    if not store:
        return None
    return store.rstrip("/") if is_remote(store) else str(settings.model_dir / store)


def check_aliases(resolution: Resolution, reads_s3: bool) -> None:
    settings, findings = resolution.settings, resolution.findings
    store, stored = _store_of(settings), {}
    is_store_read = store is None
    if store and (reads_s3 if is_remote(store) else os.path.isdir(store)):
        try:
            stored, is_store_read = _in_store(store), True
        except (OSError, s3.S3Error) as error:
            findings.warn("option.adapter_store", f"its aliases were not checked: {error}")
    known = {*settings.base_names, *settings.listed_adapters}
    known.update(folder.name for folder in find_adapters(settings.model_dir))

    def exists(target: str) -> bool:
        if target in known or not is_store_read:
            return True
        sources = [f"{store}/{target}", f"{store}/{target}{ARCHIVE}"] if store else []
        return "/" not in target and any(open_source(src).version() for src in sources)

    local = {path.stem: path for path in find_aliases(settings.model_dir)}
    aliases = {*local, *(stored.keys() - known)}
    for name in sorted(aliases):
        source = f"{'adapters' if name in local else store}/{name}{splits.SUFFIX}"
        if not settings.enable_lora:
            findings.warn(source, "it will not be served: set option.enable_lora=true")
            continue
        try:
            data = splits.read_file(local[name]) if name in local else stored[name]
            _check_targets(name, data or b"", aliases, exists)
        except (splits.NoSharesError, s3.S3Error) as error:
            findings.warn(source, f"it is not served as an alias: {error}")
        except (BadAdapterError, OSError) as error:
            findings.error(source, f"the alias is unusable: {error}")

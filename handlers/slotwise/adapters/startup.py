"""Fills the registry at the start: from an earlier worker, or the model directory and changes."""

import asyncio
import contextlib
from pathlib import Path

from slotwise.adapters.copies import Copies
from slotwise.adapters.lasting import LastingChanges
from slotwise.adapters.names import LORA_OFF
from slotwise.adapters.registration import Registration
from slotwise.adapters.registry import Registry
from slotwise.common.errors import LoadError, RequestError
from slotwise.common.logs import label, log
from slotwise.common.types import Json
from slotwise.settings.model import Settings, find_adapters


async def fill(
    registry: Registry, settings: Settings, copies: Copies, lasting: LastingChanges | None
) -> None:
    records = copies.open() if settings.enable_lora else None
    if settings.peft_folder:
        await _add_the_only_one(registry, settings.served_names[0], settings.peft_folder)
    elif records is not None:
        for record in records:
            await _restore(registry, copies, record)
    else:
        changed = await _apply(registry, settings, lasting) if lasting else set()
        for folder in find_adapters(settings.model_dir):
            if folder.name not in changed:
                with contextlib.suppress(RequestError):
                    await registry.register(folder.name, str(folder), answered=True)
        for name, src in settings.listed_adapters.items():
            try:
                await registry.register(name, src)
            except RequestError as error:
                raise LoadError(f"--lora-modules is refused: {error.message}") from None
    registry.end_start(lasting)


async def _add_the_only_one(registry: Registry, name: str, folder: Path) -> None:
    """The adapter that option.model_id names takes the model's name, and cannot be changed."""
    entry = Registration(name, str(folder))
    await registry.adopt(entry, None)
    if entry.failure:
        raise LoadError(f"option.model_id is an adapter that is unusable: {entry.reason}")


async def _restore(registry: Registry, copies: Copies, record: Json) -> None:
    copy_name, reason = record.pop("copy"), record.pop("failure")
    entry = Registration(**record)
    if copy_name:
        await registry.adopt(entry, copies.path(copy_name))
    else:
        entry.fail(reason or "it is not copied yet", is_transient=not reason)
        registry.entries[entry.name] = entry
    log.info("adapter %s restored", label(entry.name))


async def _apply(registry: Registry, settings: Settings, lasting: LastingChanges) -> set[str]:
    """Return the names that the model directory must leave alone, even if their weights fail."""
    changes = await asyncio.to_thread(lasting.read)
    if not settings.enable_lora:
        if names := [label(name) for name, change in changes.items() if change.adapter]:
            log.warning("the live adapters %s are not served: %s", ", ".join(names), LORA_OFF)
        return set()
    for name, change in changes.items():
        if saved := change.adapter:
            entry = Registration(name, saved.src, saved.pin, saved.preload, saved.fingerprint)
            entry.version, entry.saved = saved.version, lasting.path_of(saved)
            entry.is_restored = True
            with contextlib.suppress(RequestError):
                await registry.install(entry, answered=True)
    if changes:
        log.info("live changes to %d adapters are in force, from %s", len(changes), lasting.folder)
    return set(changes)

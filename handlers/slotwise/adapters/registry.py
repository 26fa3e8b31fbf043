"""The adapters that are registered, and the changes to that list.

Invariants:

- Changes to one name are made one at a time, and a request for that name waits for those that
  arrived before it.
- A name in `entries` is never VETTING or retired. A new registration replaces the old one only
  once it is known to be sound.
"""

import asyncio
import contextlib
import copy
import dataclasses
import functools
import itertools
import os
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path
from typing import Any

from slotwise.adapters import store
from slotwise.adapters.checkpoint import Checkpoint
from slotwise.adapters.files import BadAdapterError, read_chat_template
from slotwise.adapters.registration import AdapterState, Registration
from slotwise.adapters.residency import Residency
from slotwise.adapters.vetting import unused_template_warning, vet
from slotwise.common.checks import short_string
from slotwise.common.errors import EngineDeadError, LoadError, RequestError, show
from slotwise.common.logs import label, log
from slotwise.common.types import Json
from slotwise.protocol.dialect import UserCode
from slotwise.protocol.engine import Adapter, BaseLayers, Engine
from slotwise.protocol.jobs import AdapterChoice
from slotwise.settings.model import Settings, find_adapters

LORA_OFF = "LoRA is off; set option.enable_lora=true"


def _not_found(name: str, why: str = "") -> RequestError:
    return RequestError(f"adapter {show(name)} is not registered{why}", 404, "adapter")


class Registry:
    """Maps adapters' names to their current registrations.

    `answered=True` means that DJL has already told the operator 200. A failure is then kept under
    the name, so that the adapter's callers learn the reason.
    """

    def __init__(
        self,
        settings: Settings,
        engine: Engine,
        files: store.Store,
        load_code: Callable[[Path], UserCode | None],
    ) -> None:
        self._settings, self._info, self._files = settings, engine.info, files
        self._load_code = load_code
        self._base_names = {"", "dummy", *settings.served_names}
        capacity = engine.info.adapter_capacity or settings.max_cpu_loras or settings.max_loras
        self.residency = Residency(engine, capacity, files.delete)
        self.entries: dict[str, Registration] = {}
        self._locks: dict[str, asyncio.Lock] = {}
        self._lock_users: Counter[str] = Counter()
        self._ids = itertools.count(1)
        self._starting = False

    async def start(self) -> None:
        """Restore what an earlier worker had, or else register the model directory's adapters."""
        self._starting = True
        records = self._files.open() if self._settings.enable_lora else None
        if records is None:
            for folder in find_adapters(self._settings.model_dir):
                with contextlib.suppress(RequestError):
                    await self.register(folder.name, str(folder), answered=True)
        for record in records or ():
            await self._restore(record)
        self._starting = False
        self._record()

    async def _restore(self, record: Json) -> None:
        copy_name, reason = record.pop("copy"), record.pop("failure")
        entry = Registration(**record)
        try:
            if copy_name is None:
                raise BadAdapterError(reason)
            await self._activate(entry, self._files.path(copy_name))
        except BadAdapterError as error:
            if entry.state is AdapterState.VETTING:
                entry.fail(str(error))
        self.entries[entry.name] = entry
        log.info("adapter %s restored", label(entry.name))

    def close(self) -> None:
        self._files.close()

    def knows(self, name: str) -> bool:
        return name in self.entries

    def resolve(self, choice: AdapterChoice) -> Sequence[str]:
        """Return the adapters' names, "" for the base model."""
        model = choice.model
        if model is None or model in self._base_names:
            return choice.names or ("",)
        if model in self.entries or model in self._locks:
            if set(choice.names) - {model}:
                raise RequestError(
                    f"model names the adapter {show(model)} but the request also names "
                    f"{show(', '.join(choice.names))}",
                    param="model",
                )
            return (model,)
        if self._settings.enable_lora and not any(choice.names):
            raise RequestError(
                f"model {show(model)} is neither a registered adapter nor a name of the base model"
                f" ({', '.join(self._settings.served_names)}; see option.served_model_name)",
                404,
                "model",
            )
        return choice.names or ("",)

    async def hold(self, name: str) -> Registration:
        """Return the current registration of `name`, and keep its files until `release`."""
        if name in self._locks:
            async with self._exclusive(name):
                pass  # a change that arrived before this request has now been made
        entry = self.entries.get(name)
        if entry is None:
            raise _not_found(name, "" if self._settings.enable_lora else f": {LORA_OFF}")
        if entry.failure:
            raise copy.copy(entry.failure)
        entry.holds += 1
        return entry

    def release(self, entry: Registration) -> None:
        entry.holds -= 1
        if entry.retired and not entry.holds:
            self.residency.discard(entry)

    async def register(
        self,
        name: str,
        src: str,
        *,
        pin: bool = False,
        preload: bool = True,
        answered: bool = False,
        roots: Sequence[Path] | None = None,
    ) -> None:
        async with self._exclusive(name):
            if name in self.entries and not self.entries[name].failure:
                raise RequestError(f"adapter {show(name)} is already registered", 409)
            await self._install(Registration(name, src, pin, preload), answered, roots)

    async def update(
        self,
        name: str,
        src: str | None = None,
        *,
        pin: bool | None = None,
        preload: bool | None = None,
        answered: bool = False,
        roots: Sequence[Path] | None = None,
    ) -> None:
        """Change the options, and the weights if `src` is new or its files have changed."""
        async with self._exclusive(name):
            old = self.entries.get(name)
            if old is None:
                raise _not_found(name)
            pin = old.pin if pin is None else pin
            preload = old.preload if preload is None else preload
            new = Registration(name, src or old.src, pin, preload)
            current = await asyncio.to_thread(store.fingerprint, Path(new.src))
            # A folder that has gone is no change, so that the options can still be updated.
            changed = current != old.fingerprint and os.path.isdir(new.src)
            if old.failure or new.src != old.src or changed:
                return await self._install(new, answered, roots)
            try:
                self._check_options(new)
                old.pin, old.preload = pin, preload
                self._record()
                await self._preload(old)
            except BadAdapterError as error:
                raise RequestError(f"adapter {show(name)} was not updated: {error}") from None

    async def unregister(self, name: str) -> None:
        async with self._exclusive(name):
            if name not in self.entries:
                raise _not_found(name)
            self._retire(self.entries.pop(name))
            self._record()
            log.info("adapter %s unregistered", label(name))

    @contextlib.asynccontextmanager
    async def _exclusive(self, name: str) -> AsyncIterator[None]:
        lock = self._locks.setdefault(name, asyncio.Lock())
        self._lock_users[name] += 1
        try:
            async with lock:
                yield
        finally:
            self._lock_users[name] -= 1
            if not self._lock_users[name]:
                del self._locks[name], self._lock_users[name]

    def _check_options(self, entry: Registration) -> None:
        if not self._settings.enable_lora:
            raise BadAdapterError(LORA_OFF)
        if short_string("name", entry.name) in self._base_names:
            raise BadAdapterError("that name means the base model")
        if entry.pin and not entry.preload:
            raise BadAdapterError("pin=true needs preload=true")
        slots = min(self._settings.max_loras, self.residency.capacity)
        others = sum(other.pin for other in self.entries.values() if other.name != entry.name)
        if entry.pin and others + 1 >= slots:
            raise BadAdapterError(
                f"{others + 1} pins would take all {slots} slots of option.max_loras"
            )

    async def _install(
        self, entry: Registration, answered: bool, roots: Sequence[Path] | None
    ) -> None:
        try:
            self._check_options(entry)
            await self._activate(entry, await asyncio.to_thread(self._copy, entry, roots))
            self._check_options(entry)  # another pin may have come in meanwhile
        except EngineDeadError:  # not the adapter's fault, so nothing is recorded against it
            self._retire(entry)
            raise
        except (BadAdapterError, RequestError) as error:
            if entry.state is AdapterState.VETTING:
                entry.fail(str(error))
            self._retire(entry)
            refused = Registration(entry.name, entry.src)
            message = refused.fail(str(error)).message
            log.error("%s", message)
            if answered:
                self._replace(refused)
            raise RequestError(message) from None
        self._replace(entry)
        log.info("adapter %s registered", label(entry.name))

    def _copy(self, entry: Registration, roots: Sequence[Path] | None) -> Path:
        entry.fingerprint = store.fingerprint(Path(entry.src)) or ""
        return self._files.copy(Path(entry.src), roots)

    @functools.cached_property
    def _base_layers(self) -> BaseLayers | None:
        return self._info.layers or Checkpoint.open(self._settings.model, self._settings.revision)

    def _vet(self, entry: Registration, unvetted: Adapter) -> Adapter:
        """The private copy is what gets served, so that is what gets vetted."""
        settings, folder = self._settings, unvetted.path
        adapter = dataclasses.replace(
            unvetted,
            layers=vet(folder, settings, self._base_layers),
            chat_template=read_chat_template(folder)
            if settings.use_adapter_chat_template
            else None,
        )
        if self._info.vet_adapter:
            self._info.vet_adapter(adapter)
        entry.warning = unused_template_warning(folder, settings)
        if entry.warning:
            log.warning("adapter %s: %s", label(entry.name), entry.warning)
        return adapter

    async def _activate(self, entry: Registration, folder: Path) -> None:
        # A new name and id each time, so that vLLM never reuses an old prefix cache or old weights.
        entry.adapter = Adapter(entry.name, f"slotwise-{folder.name}", next(self._ids), folder)
        try:
            entry.adapter = await asyncio.to_thread(self._vet, entry, entry.adapter)
        except BadAdapterError:
            raise
        except Exception as error:  # whatever an adapter's files cause fails that adapter alone
            raise BadAdapterError(f"the engine cannot load it: {error}") from None
        try:
            entry.code = await asyncio.to_thread(self._load_code, folder)
        except LoadError as error:
            raise BadAdapterError(str(error)) from None
        entry.move_to(AdapterState.UNLOADED)
        await self._preload(entry)

    async def _preload(self, entry: Registration) -> None:
        """Load now, unless that means waiting for running requests; the first use loads it then."""
        if not entry.preload or entry.state is not AdapterState.UNLOADED:
            return
        may_evict = entry.pin or not self._starting
        if loading := self.residency.start_loading(entry, may_evict):
            await asyncio.shield(loading)
            if isinstance(entry.failure, EngineDeadError):
                raise copy.copy(entry.failure)
            if entry.failure:
                raise BadAdapterError(entry.reason)

    def _replace(self, entry: Registration) -> None:
        if old := self.entries.get(entry.name):
            self._retire(old)
        self.entries[entry.name] = entry
        self._record()

    def _retire(self, entry: Registration) -> None:
        entry.retired, entry.pin = True, False
        entry.holds += 1
        self.release(entry)

    def _record(self) -> None:
        if self._settings.enable_lora and not self._starting:
            try:
                self._files.record([_as_record(entry) for entry in self.entries.values()])
            except OSError as error:
                log.error("adapters will not survive a restart of the worker: %s", error)


def _as_record(entry: Registration) -> dict[str, Any]:
    """One that has a private copy is tried again after a restart, even if it failed to load."""
    kept = ("name", "src", "pin", "preload", "fingerprint")
    record = {name: getattr(entry, name) for name in kept}
    return {
        **record,
        "copy": entry.adapter.path.name if entry.adapter else None,
        "failure": entry.reason,
    }

"""The adapters that are registered, and the changes to that list.

Invariants:

- The operator's changes to one name are made one at a time, and a request for that name waits for
  those that arrived before it.
- A name in `entries` is never VETTING or retired. A new registration replaces a working one only
  once it has been vetted, and keeps that one as its fallback until the engine has loaded it.
"""

import asyncio
import contextlib
import copy
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from slotwise.adapters.copies import Copies
from slotwise.adapters.files import BadAdapterError, UnavailableError
from slotwise.adapters.lasting import LastingChanges
from slotwise.adapters.names import LORA_OFF, Names
from slotwise.adapters.preparation import Preparer
from slotwise.adapters.registration import AdapterState, Registration
from slotwise.adapters.residency import Residency
from slotwise.adapters.sources import Source, open_source
from slotwise.adapters.splits import Alias
from slotwise.common.checks import short_string
from slotwise.common.errors import EngineDeadError, LoadError, RequestError, show
from slotwise.common.locks import KeyedLock
from slotwise.common.logs import label, log
from slotwise.common.s3 import S3Error
from slotwise.common.tasks import background
from slotwise.protocol.dialect import UserCode
from slotwise.protocol.engine import Engine
from slotwise.settings.model import Settings


class Registry:
    """Maps adapters' names to their current registrations.

    `answered=True` means that DJL has already told the operator 200. If the name has no working
    weights, a failure is then kept under it, so that the adapter's callers learn the reason.
    """

    def __init__(
        self,
        settings: Settings,
        engine: Engine,
        copies: Copies,
        load_code: Callable[[Path], UserCode | None],
    ) -> None:
        self._settings, self._copies = settings, copies
        self._preparer = Preparer(settings, engine, copies, load_code)
        capacity = engine.info.adapter_capacity or settings.max_cpu_loras or settings.max_loras
        self.residency = Residency(engine, capacity, copies.delete)
        self.residency.on_load_ended = self._settle_fallback
        self.entries: dict[str, Registration] = {}
        self.aliases: dict[str, Alias] = {}  # kept by `aliases.py`
        self.on_alias_removed: Callable[[str], None] = lambda name: None
        self.on_removed: Callable[[str], None] = lambda name: None
        self.on_refused: Callable[[], None] = lambda: None
        self._changes = KeyedLock()
        self._starting = True
        self._lasting: LastingChanges | None = None
        self._saving = asyncio.Lock()
        self._names = names = Names(settings, self.entries, self.aliases, self._changes)
        self.exists = names.exists
        self.is_base, self.resolve, self.names_for = names.is_base, names.resolve, names.names_for

    async def adopt(self, entry: Registration, private_copy: Path | None) -> None:
        """Add an adapter at the start, without checking its options. A failure stays in it."""
        try:
            await self._preparer.prepare(entry, private_copy)
            await self._preload(entry)
        except BadAdapterError as error:
            if entry.state is AdapterState.VETTING:
                entry.fail(str(error), _is_transient(error))
        self.entries[entry.name] = entry

    def end_start(self, lasting: LastingChanges | None) -> None:
        """From now on, changes are live ones."""
        self._starting, self._lasting = False, lasting
        self._record()

    def close(self) -> None:
        self._preparer.close()
        self._copies.close()

    def knows(self, name: str) -> bool:
        return name in self.entries

    async def hold(self, name: str) -> Registration:
        """Return the current registration of `name`, and keep its files until `release`."""
        if name in self._changes:
            async with self._changes.hold(name):
                pass  # a change that arrived before this request has now been made
        entry = self.entries.get(name)
        if entry and entry.retry_at < time.monotonic():
            if entry.adapter and entry.adapter.layers:  # it was vetted, and failed to load
                entry.forget_failure()
            else:
                await asyncio.shield(background(self._install_again(entry)))
        if name in self.entries and self.entries[name].has_lost_its_copy():
            await asyncio.shield(background(self._copy_again(name)))
        entry = self.entries.get(name)
        if entry is None:
            raise self._names.not_found(name)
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
        async with self._changes.hold(name):
            old = self.entries.get(name)
            # A client may send its registrations again whenever the server has restarted.
            is_repeat = old and old.is_restored and old.src == src
            if old and not (old.failure or old.from_store or is_repeat):
                raise RequestError(f"adapter {show(name)} is already registered", 409)
            await self.install(Registration(name, src, pin, preload, roots=roots), answered)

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
        async with self._changes.hold(name):
            old = self.entries.get(name)
            if old is None:
                raise self._names.not_found(name)
            if old.from_store:
                raise RequestError(
                    f"adapter {show(name)} is in option.adapter_store; change it there"
                )
            pin = old.pin if pin is None else pin
            preload = old.preload if preload is None else preload
            new = Registration(name, src or old.src, pin, preload, roots=roots)
            cannot_be_saved = not old.saved and old.lacks_files()
            if old.failure or cannot_be_saved or new.src != old.src or await _has_changed(old):
                return await self.install(new, answered)
            try:
                async with self._saving:
                    self._check_options(new)
                    await self._save(LastingChanges.save, old, pin, preload)
                    old.pin, old.preload = pin, preload
                self._record()
                await self._preload(old)
            except BadAdapterError as error:
                status = 503 if _is_transient(error) else 400
                raise RequestError(
                    f"adapter {show(name)} was not updated: {error}", status
                ) from None

    async def unregister(self, name: str) -> None:
        async with self._changes.hold(name):
            if name not in self.entries or self._settings.peft_folder:
                raise self._names.not_found(name)
            entry = self.entries[name]
            try:
                if not entry.from_store:
                    await self._save(LastingChanges.remove, name)
            except UnavailableError as error:
                raise RequestError(f"adapter {show(name)} was not removed: {error}", 503) from None
            self.drop(self.entries.get(name, entry))
            log.info("adapter %s unregistered", label(name))

    def drop(self, entry: Registration) -> None:
        if self.entries.get(entry.name) is entry:
            self._retire(self.entries.pop(entry.name))
            self.on_removed(entry.name)
            if not entry.from_store:
                self._record()

    async def put(
        self, entry: Registration, source: Source, replacing: Registration | None
    ) -> None:
        """Register an adapter from the store, unless its name has gone to another meanwhile."""
        try:
            self._check_options(entry)
            await self._preparer.prepare(entry, source)
            if replacing in self.residency.resident:
                await self._try_loading(entry)
        except (UnavailableError, EngineDeadError):
            if entry.state is AdapterState.VETTING:
                entry.fail("it is unavailable")
            self._retire(entry)
            raise
        except BadAdapterError as error:
            entry = self._refuse(entry, error)
        old = self.entries.get(entry.name)
        if old is replacing and not (entry.failure and old and not old.failure):
            self._replace(entry)
        else:
            self._retire(entry)

    def _check_options(self, entry: Registration) -> None:
        if not self._settings.enable_lora:
            raise BadAdapterError(LORA_OFF)
        if self._settings.peft_folder:
            raise BadAdapterError("option.model_id is itself an adapter")
        if self.is_base(short_string("name", entry.name)):
            raise BadAdapterError("that name means the base model")
        if not entry.pin:
            return
        if not entry.preload:
            raise BadAdapterError("pin=true needs preload=true")
        slots = min(self._settings.max_loras, self.residency.capacity)
        others = sum(other.pin for other in self.entries.values() if other.name != entry.name)
        if others + 1 >= slots:
            raise BadAdapterError(
                f"{others + 1} pins would take all {slots} slots of option.max_loras"
            )

    async def install(self, entry: Registration, answered: bool) -> None:
        try:
            self._check_options(entry)
            await self._preparer.prepare(entry)
            await self._preload(entry)
            async with self._saving:
                self._check_options(entry)  # another pin may have come in meanwhile
                if not answered:
                    await self._save(LastingChanges.save, entry, entry.pin, entry.preload)
        except EngineDeadError:  # not the adapter's fault, so nothing is recorded against it
            self._retire(entry)
            raise
        except (BadAdapterError, RequestError, S3Error) as error:
            refused, old = self._refuse(entry, error), self.entries.get(entry.name)
            if answered and (old is None or old.failure):
                self._replace(refused)
            raise RequestError(str(refused.failure), 503 if _is_transient(error) else 400) from None
        self._replace(entry)

    async def _install_again(self, old: Registration) -> None:
        async with self._changes.hold(old.name):
            if self.entries.get(old.name) is old:
                with contextlib.suppress(RequestError):
                    await self.install(old.again(), answered=True)

    async def _save(self, change: Callable[..., None], *arguments: object) -> None:
        """Make a live change last, before it is made and answered."""
        if self._lasting:
            try:
                await asyncio.to_thread(change, self._lasting, *arguments)
            except (OSError, LoadError) as error:
                advice = "XDG_STATE_HOME must name a folder that has room and can be written"
                raise UnavailableError(f"the change was not saved: {error}; {advice}") from None

    def _refuse(self, entry: Registration, error: Exception) -> Registration:
        """Discard an unsound registration, and return a FAILED one that has no files."""
        if entry.state is AdapterState.VETTING:
            entry.fail(str(error))
        refused = entry.again()
        if not _is_transient(error):
            refused.pin, refused.preload = False, True
        self._retire(entry)
        message = refused.fail(str(error), _is_transient(error)).message
        if (old := self.entries.get(entry.name)) and not old.failure:
            # Only vetting gives a verdict. Weights that the engine failed to load are tried again.
            if entry.retry_at == math.inf:
                old.refused_fingerprint = entry.fingerprint
            old.warning = f"its last replacement was refused: {refused.reason}"
            message += "; its old weights go on serving"
        log.error("%s", message)
        self.on_refused()
        return refused

    async def _copy_again(self, name: str) -> None:
        """Something has cleaned the temporary folder while the adapter was not loaded."""
        async with self._changes.hold(name):
            old = self.entries.get(name)
            if old is None or not old.has_lost_its_copy():
                return
            new = old.again()
            try:
                if not (old.from_store or old.saved) and await _has_changed(old):
                    raise BadAdapterError("its private copy is gone, and its src has changed since")
                await self._preparer.prepare(new)
            except (UnavailableError, S3Error) as error:
                raise RequestError(f"adapter {show(name)} was not fetched: {error}", 503) from None
            except BadAdapterError as error:
                self.drop(old)
                new = self._refuse(new, error)
            self._replace(new)

    async def _preload(self, entry: Registration) -> None:
        """Load now, unless that means waiting for running requests; the first use loads it then."""
        if entry.preload and entry.state is AdapterState.UNLOADED:
            await self._try_loading(entry)

    async def _try_loading(self, entry: Registration) -> None:
        may_evict = entry.pin or not self._starting
        if loading := self.residency.start_loading(entry, may_evict):
            await asyncio.shield(loading)
            if isinstance(entry.failure, EngineDeadError):
                raise copy.copy(entry.failure)
            if entry.failure:
                raise BadAdapterError(entry.reason)

    def _replace(self, entry: Registration) -> None:
        if old := self.entries.get(entry.name):
            if entry.state is AdapterState.UNLOADED and not entry.has_loaded:
                entry.fallback, old.fallback = old.fallback, None
                if old.has_loaded and not old.failure:
                    entry.fallback = old
                    old.holds += 1
            self._retire(old)
        self.entries[entry.name] = entry
        if not entry.from_store:
            self._record()
        if not entry.failure:
            log.info("adapter %s registered", label(entry.name))

    def _settle_fallback(self, entry: Registration) -> None:
        old = entry.fallback
        if old is None or isinstance(entry.failure, EngineDeadError):
            return
        entry.fallback = None
        if entry.failure and self.entries.get(entry.name) is entry:
            old.retired, old.pin = False, entry.pin
            old.refused_fingerprint = entry.fingerprint
            old.warning = f"its last replacement was refused: {entry.reason}"
            message = f"{entry.failure.message}; its old weights serve again, so try again"
            entry.failure = RequestError(message, 503, "adapter")
            self._replace(old)
            self.on_refused()
        self.release(old)

    def _retire(self, entry: Registration) -> None:
        if fallback := entry.fallback:
            entry.fallback = None
            self.release(fallback)
        entry.retired, entry.pin = True, False
        entry.holds += 1
        self.release(entry)

    def _record(self) -> None:
        """Those from the store are left out, since a restarted worker can fetch them again."""
        if self._settings.enable_lora and not self._starting:
            kept = [entry for entry in self.entries.values() if not entry.from_store]
            try:
                self._copies.record([entry.as_record() for entry in kept])
            except OSError as error:
                log.error("adapters will not survive a restart of the worker: %s", error)


def _is_transient(error: Exception) -> bool:
    return isinstance(error, UnavailableError | S3Error)


async def _has_changed(entry: Registration) -> bool:
    """A source that has gone is no change, so that the adapter's options can still be updated."""
    try:
        version = await asyncio.to_thread(open_source(entry.src).version)
    except (BadAdapterError, S3Error):
        return True  # copying it again gives the operator the reason
    return version not in (None, entry.fingerprint)

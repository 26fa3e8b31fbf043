"""Aliases: names that stand for several adapters, from NAME.json in adapters/ or in the store.

Invariants:

- A changed file replaces a proven split only once every one of its targets has been fetched and
  vetted. Until then, and for as long as that fails, the old split serves.
- An adapter of the alias's own name counts as its first split, and may be one of its targets.
- A target always means the adapter of that name, even if the name has since become an alias.
- A request for a known alias never waits for its file.
- A request whose target is unusable fails by name. It never goes to another target.
"""

import asyncio
from pathlib import Path

from slotwise.adapters.files import BadAdapterError
from slotwise.adapters.registration import Registration
from slotwise.adapters.registry import Registry
from slotwise.adapters.splits import SUFFIX, Alias, Split, parse_split, read_file
from slotwise.adapters.store import REFRESHER, AdapterStore
from slotwise.common.errors import RequestError, describe, show
from slotwise.common.locks import KeyedLock
from slotwise.common.logs import label, log
from slotwise.common.tasks import background
from slotwise.settings.model import Settings, find_aliases


class Aliases:
    def __init__(self, settings: Settings, registry: Registry, store: AdapterStore | None) -> None:
        self._settings, self._registry, self._store = settings, registry, store
        self._entries = registry.aliases  # the least recently used first
        self._reading = KeyedLock()
        self._refreshes: dict[str, asyncio.Task[None]] = {}
        self._refresher: asyncio.Task[None] | None = None

    async def start(self) -> None:
        if self._settings.enable_lora and not self._settings.peft_folder:
            names = await self._names_to_watch()
            await asyncio.gather(*map(self._refresh, names, names.values()))
            self._refresher = background(self._keep_fresh())

    def close(self) -> None:
        for task in filter(None, (self._refresher, *self._refreshes.values())):
            task.cancel()

    async def hold(self, name: str, key: str, tenant: str) -> tuple[Registration | None, bool]:
        """Hold what `name` means for the caller `key`, and say whether it is an alias."""
        alias = await self._find(name, tenant)
        if alias is None:
            return await self._hold_adapter(name, tenant), False
        if alias.split is None:
            raise _unusable(name, alias.problem)
        try:
            return await self._hold_target(name, alias.split.pick(name, key), tenant), True
        except RequestError as error:
            if error.status not in (404, 424):
                raise
            if alias.problem is None:
                self._set_problem(alias, error.message)
            raise _unusable(name, error.message) from None

    async def _hold_adapter(self, name: str, tenant: str) -> Registration:
        if self._store:
            return await self._store.hold(name, tenant)
        return await self._registry.hold(name)

    async def _hold_target(self, name: str, target: str, tenant: str) -> Registration | None:
        if self._registry.is_base(target):
            return None
        try:
            return await self._hold_adapter(target, tenant)
        except RequestError as error:
            if error.status == 404 and self._is_another_alias(name, target):
                raise _is_an_alias(target) from None
            raise

    def _is_another_alias(self, name: str, target: str) -> bool:
        return target != name and target in self._entries and not self._is_hidden(target)

    def _is_hidden(self, name: str) -> bool:
        """An adapter that the operator registered wins over anything of its name in the store."""
        entry, alias = self._registry.entries.get(name), self._entries.get(name)
        return bool(entry and not entry.from_store and (alias is None or alias.from_store))

    def _is_new(self, name: str) -> bool:
        return bool(self._store and name not in self._entries and self._store.is_new(name))

    async def _find(self, name: str, tenant: str) -> Alias | None:
        is_first_reading = name in self._reading and not self._registry.knows(name)
        if name not in self._entries and (is_first_reading or self._is_new(name)):
            async with self._reading.hold(name):
                if self._is_new(name):
                    await self._read(name, tenant, is_local=False)
        if name not in self._entries or self._is_hidden(name):
            return None
        alias = self._entries[name] = self._entries.pop(name)
        return alias

    async def _file(self, name: str, tenant: str, is_local: bool) -> bytes | None:
        if is_local:
            path = self._settings.model_dir / "adapters" / f"{name}{SUFFIX}"
            return await asyncio.to_thread(read_file, path)
        return await self._store.read_alias(name, tenant) if self._store else None

    async def _read(self, name: str, tenant: str, is_local: bool) -> None:
        data = await self._file(name, tenant, is_local)
        if data is None:
            return self._remove(name)
        alias = self._entries.get(name) or Alias(name, not is_local)
        alias.from_store = not is_local
        targets = alias.split.shares if alias.split else ()
        has_an_alias = any(self._is_another_alias(name, target) for target in targets)
        if data != alias.data or alias.problem or has_an_alias:
            await self._take(alias, data, tenant)
        if name not in self._entries:
            self._entries[name] = alias
            stored = [each.name for each in self._entries.values() if each.from_store]
            for oldest in stored[: -self._settings.adapter_store_max_adapters]:
                self._remove(oldest)

    def _remove(self, name: str) -> None:
        if self._entries.pop(name, None):
            self._registry.on_alias_removed(name)
            log.info("alias %s removed", label(name))

    async def _take(self, alias: Alias, data: bytes, tenant: str) -> None:
        split, problem = None, None
        try:
            if self._registry.is_base(alias.name):
                raise BadAdapterError("that name means the base model")
            split = parse_split(data)
            problem = await self._problem_with(alias.name, split, tenant)
        except BadAdapterError as error:
            problem = str(error)
        if problem and not alias.is_proven:
            itself = Split({alias.name: 1})
            if await self._problem_with(alias.name, itself, tenant) is None:
                alias.split, alias.is_proven = itself, True
            elif split:  # the callers whose target is usable can still be served
                alias.split = split
        elif split and not problem:
            alias.split, alias.is_proven = split, True
            shares = ", ".join(f"{label(n) or '(base)'}={s:g}" for n, s in split.shares.items())
            log.info("alias %s serves %s", label(alias.name), shares)
        alias.data = data
        self._set_problem(alias, problem)

    async def _problem_with(self, name: str, split: Split, tenant: str) -> str | None:
        async def problem_with(target: str) -> str | None:
            try:
                if target != name and await self._has_file(target, tenant):
                    raise _is_an_alias(target)
                if entry := await self._hold_target(name, target, tenant):
                    self._registry.release(entry)
            except RequestError as error:
                return error.message
            return None

        return next(filter(None, await asyncio.gather(*map(problem_with, split.shares))), None)

    async def _has_file(self, name: str, tenant: str) -> bool:
        if self._registry.is_base(name):
            return False
        if any(path.stem == name for path in await self._local_files()):
            return True
        return not self._is_hidden(name) and await self._file(name, tenant, False) is not None

    def _set_problem(self, alias: Alias, problem: str | None) -> None:
        if problem and problem != alias.problem:
            log.error("alias %s has a problem, and keeps its split: %s", label(alias.name), problem)
            self._registry.on_refused()
        alias.problem = problem

    async def _local_files(self) -> list[Path]:
        return await asyncio.to_thread(find_aliases, self._settings.model_dir)

    async def _names_to_watch(self) -> dict[str, bool]:
        """Map each name to whether its file is in adapters/. An adapter may become an alias."""
        cached = [name for name, entry in self._registry.entries.items() if entry.from_store]
        local = {path.stem: True for path in await self._local_files()}
        return {**dict.fromkeys((*cached, *self._entries), False), **local}

    async def _keep_fresh(self) -> None:
        while True:
            await asyncio.sleep(self._settings.adapter_store_refresh)
            try:
                names = await self._names_to_watch()
            except OSError as error:
                log.warning("aliases were not refreshed: %s", describe(error))
                continue
            for name, is_local in names.items():
                if name not in self._refreshes:
                    self._refreshes[name] = background(self._refresh(name, is_local))

    async def _refresh(self, name: str, is_local: bool) -> None:
        try:
            async with self._reading.hold(name):
                await self._read(name, REFRESHER, is_local)
        except (RequestError, OSError) as error:  # the last good split goes on serving
            log.warning("alias %s was not refreshed: %s", label(name), describe(error))
        finally:
            self._refreshes.pop(name, None)


def _unusable(name: str, reason: str | None) -> RequestError:
    return RequestError(f"alias {show(name)} is unusable: {reason}", 424, "adapter")


def _is_an_alias(target: str) -> RequestError:
    return RequestError(f"its target {show(target)} is itself an alias", 424)

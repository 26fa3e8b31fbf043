"""option.adapter_store: adapters that are fetched when a request first names them.

A name is unknown, then being fetched, then cached or missing. A cached one is checked for changes
in the background, and is dropped when it is the least recently used and room is needed.

Invariants:

- A name has at most one fetch, which every request for it shares. Its look-up is dropped once
  they have all left, and its download never is.
- No adapter's refresh waits for another's look-up, and every download has a deadline.
- A request for a cached adapter never waits for the store, even while it is being replaced.
- A folder's files are written one by one, so it is taken only once it has stood still.
- An adapter that the operator registered under the same name wins, and is never touched here.
"""

import asyncio
import contextlib
import os
import re
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slotwise.adapters import splits
from slotwise.adapters.files import UnavailableError
from slotwise.adapters.preparation import DOWNLOADS, REFRESHES
from slotwise.adapters.registration import Registration
from slotwise.adapters.registry import Registry
from slotwise.adapters.sources import ARCHIVE, Source, is_remote, open_source
from slotwise.common import s3
from slotwise.common.errors import RequestError, describe, show
from slotwise.common.logs import label, log
from slotwise.common.s3 import S3Error
from slotwise.common.tasks import background
from slotwise.settings.model import Settings

_NAME = re.compile(r"\w[\w.@+=-]{0,127}")  # no slash and no leading dot, so it stays in the store
_MISS_SECONDS = 10.0
_MOST_MISSES = 4096
_DELAY_SECONDS = 0.1  # of a miss, for each other one of its tenant's that is being delayed
_SETTLE_SECONDS = 1.0
REFRESHER = "(refresh)"  # the tenant that pays for the look-ups which no request waits for
_Found = tuple[str, Source, str]  # a src, its source and its version


@dataclass(slots=True)
class _Fetch:
    task: "asyncio.Task[None]"
    waiters: int = 0
    is_downloading: bool = False


@contextlib.contextmanager
def _as_refusal(name: str) -> Iterator[None]:
    try:
        yield
    except UnavailableError as error:
        log.error("adapter %s was not fetched: %s", label(name), error)
        message = f"adapter {show(name)} is unavailable: {error}"
        raise RequestError(message, 503, "adapter") from None
    except S3Error as error:
        log.error("adapter %s was not fetched: %s", label(name), error)
        raise RequestError("the adapter store cannot be read; the log says why", 503) from None


class AdapterStore:
    def __init__(
        self, settings: Settings, registry: Registry, on_thread: Callable[..., Awaitable[Any]]
    ) -> None:
        """`on_thread` takes a tenant, a function and its arguments."""
        assert settings.adapter_store
        self._settings, self._registry = settings, registry
        self._location, self._roots = settings.adapter_store.rstrip("/"), None
        if not is_remote(self._location):
            self._roots = [(settings.model_dir / self._location).resolve()]
            self._location = str(self._roots[0])
        self._cached: dict[str, None] = {}  # least recently used first
        self._misses: dict[str, float] = {}  # when each is forgotten, soonest first
        self._delayed: Counter[str] = Counter()  # each tenant's requests that have just missed
        self._device: int | None = None  # of a local store, when it last had files
        self._fetches: dict[str, _Fetch] = {}
        self._refreshes: dict[str, asyncio.Task[None]] = {}
        self._on_thread, self._replacing = on_thread, asyncio.Semaphore(REFRESHES)
        self._downloading = asyncio.Semaphore(DOWNLOADS)
        self._refresher = asyncio.get_running_loop().create_task(self._keep_fresh())

    def close(self) -> None:
        fetches = [fetch.task for fetch in self._fetches.values()]
        for task in (self._refresher, *fetches, *self._refreshes.values()):
            task.cancel()

    async def hold(self, name: str, tenant: str) -> Registration:
        """Like `Registry.hold`, but look in the store for a name that is not registered."""
        while not self._registry.knows(name) and self._may_exist(name):
            await self._wait_for_fetch(name, tenant)
            if not self._registry.knows(name):
                await self._delay_miss(tenant)
        if name in self._cached:
            self._cached[name] = self._cached.pop(name)
        return await self._registry.hold(name)

    def is_new(self, name: str) -> bool:
        """Say whether a request for this name would start a look-up."""
        is_known = self._registry.knows(name) or name in self._fetches
        return not is_known and self._may_exist(name)

    async def read_alias(self, name: str, tenant: str) -> bytes | None:
        """Return the content of NAME.json, or None if the store has none."""
        if not _NAME.fullmatch(name):
            return None
        with _as_refusal(name):
            data: bytes | None = await self._on_thread(tenant, self._read_alias, name)
        return data

    def _read_alias(self, name: str) -> bytes | None:
        location = f"{self._location}/{name}{splits.SUFFIX}"
        if is_remote(location):
            return s3.read_small(location, splits.MAX_BYTES + 1)
        try:
            path = Path(location).resolve()
            is_inside = any(map(path.is_relative_to, self._roots or ()))
            data = splits.read_file(path) if is_inside else None
        except OSError as error:
            raise UnavailableError(f"its file cannot be read: {error.strerror}") from None
        self._check_mount()
        return data

    async def _delay_miss(self, tenant: str) -> None:
        """Slow a tenant that invents many names at once, since each costs look-ups."""
        others = self._delayed[tenant]
        self._delayed[tenant] += 1
        try:
            await asyncio.sleep(min(others * _DELAY_SECONDS + 0.005, 1.0))
        finally:
            self._delayed[tenant] -= 1
            if not self._delayed[tenant]:
                del self._delayed[tenant]

    async def _wait_for_fetch(self, name: str, tenant: str) -> None:
        if name not in self._fetches:
            self._fetches[name] = _Fetch(background(self._fetch(name, tenant)))
        fetch = self._fetches[name]
        fetch.waiters += 1
        try:
            await asyncio.shield(fetch.task)
        finally:
            fetch.waiters -= 1
            if not (fetch.waiters or fetch.is_downloading or fetch.task.done()):
                fetch.task.cancel()
                del self._fetches[name]

    def _may_exist(self, name: str) -> bool:
        return bool(_NAME.fullmatch(name)) and self._misses.get(name, 0) < time.monotonic()

    def _find(self, name: str) -> _Found | None:
        for src in (f"{self._location}/{name}", f"{self._location}/{name}{ARCHIVE}"):
            source = open_source(src)
            if version := source.version():
                self._check_mount()
                return src, source, version
        self._check_mount()
        return None

    def _check_mount(self) -> None:
        """A lost mount leaves no folder, or an empty one on another device."""
        if not self._roots:
            return
        try:
            device = os.stat(self._location).st_dev
            with os.scandir(self._location) as entries:
                if any(entries):
                    self._device = device
        except OSError as error:
            raise UnavailableError(f"the store cannot be read: {error.strerror}") from None
        if self._device not in (None, device):
            raise UnavailableError("the store's folder is no longer mounted")

    async def _look_up_settled(self, name: str, tenant: str) -> _Found | None:
        found = await self._look_up(name, tenant)
        if found is None or not (times := await self._on_thread(tenant, found[1].write_times)):
            return found
        refresh, (config, weights) = self._settings.adapter_store_refresh, times
        # An upload's small config arrives first, and its weights may take a while.
        is_being_written = config - weights > refresh > time.time() - config >= 0
        pause = min(_SETTLE_SECONDS, refresh)
        if not is_being_written and (age := time.time() - max(times)) < pause:
            await asyncio.sleep(min(pause - age, pause))
            again = await self._look_up(name, tenant)
            is_being_written = again is None or again[2] != found[2]
        if is_being_written:
            raise UnavailableError("its files are still being written")
        return found

    async def _look_up(self, name: str, tenant: str) -> _Found | None:
        found: _Found | None = await self._on_thread(tenant, self._find, name)
        return found

    def _new_entry(self, name: str, src: str) -> Registration:
        return Registration(name, src, preload=False, roots=self._roots, from_store=True)

    async def _fetch(self, name: str, tenant: str) -> None:
        try:
            with _as_refusal(name):
                found = await self._look_up_settled(name, tenant)
                if found is None:
                    return self._remember_miss(name)
                async with self._downloading:  # so that only so many are not counted yet
                    self._fetches[name].is_downloading = True
                    self._make_room()
                    entry = self._new_entry(name, found[0])
                    await self._registry.put(entry, found[1], replacing=None)
                    self._cached[name] = None
        finally:
            if name in self._fetches and self._fetches[name].task is asyncio.current_task():
                del self._fetches[name]

    def _remember_miss(self, name: str) -> None:
        self._misses.pop(name, None)
        seconds = min(_MISS_SECONDS, self._settings.adapter_store_refresh)
        self._misses[name] = time.monotonic() + max(seconds, 0.1)
        if len(self._misses) > _MOST_MISSES:
            del self._misses[next(iter(self._misses))]

    def _entries(self) -> list[Registration]:
        """List the cached adapters, and forget those that the operator has replaced or removed."""
        for name in list(self._cached):
            entry = self._registry.entries.get(name)
            if entry is None or not entry.from_store:
                del self._cached[name]
        return [self._registry.entries[name] for name in self._cached]

    def _make_room(self) -> None:
        entries, settings = self._entries(), self._settings
        count, size = len(entries), sum(entry.size for entry in entries)
        for entry in (*entries, None):
            if (
                count < settings.adapter_store_max_adapters
                and size < settings.adapter_store_max_bytes
            ):
                return
            if entry is None:
                raise RequestError("the server is busy: every cached adapter is in use", 429)
            if not entry.holds:
                self._registry.drop(entry)
                count, size = count - 1, size - entry.size

    async def _keep_fresh(self) -> None:
        while True:
            await asyncio.sleep(self._settings.adapter_store_refresh)
            for old in self._entries():
                if old.name not in self._refreshes:
                    self._refreshes[old.name] = background(self._try_refresh(old))

    async def _try_refresh(self, old: Registration) -> None:
        try:
            await self._refresh(old)
        except Exception as error:  # the cached weights go on serving
            log.warning("adapter %s was not refreshed: %s", label(old.name), describe(error))
        finally:
            del self._refreshes[old.name]

    async def _refresh(self, old: Registration) -> None:
        if old.retired:
            return
        found = await self._look_up(old.name, REFRESHER)
        if found is None:
            self._registry.drop(old)
            return
        src, source, version = found
        last_seen, old.seen_fingerprint = old.seen_fingerprint, version
        if version in (old.fingerprint, old.refused_fingerprint):
            return
        if version == last_seen or not await self._on_thread(REFRESHER, source.write_times):
            async with self._replacing:
                await self._registry.put(self._new_entry(old.name, src), source, replacing=old)

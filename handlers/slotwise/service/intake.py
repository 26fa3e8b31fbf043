"""Takes a decoded request as far as a job: leases its adapters, runs user code, and parses it."""

import contextlib

from slotwise.adapters.registration import Registration
from slotwise.adapters.registry import Registry
from slotwise.adapters.store import AdapterStore
from slotwise.common import limits
from slotwise.common.errors import RequestError
from slotwise.protocol.dialect import UserCode
from slotwise.protocol.jobs import Job
from slotwise.service.live import LiveRequest
from slotwise.service.workers import Workers
from slotwise.settings.model import Settings
from slotwise.settings.tenants import BASE_TENANT

# The model's code may choose an adapter that has code of its own, which then runs too.
_MOST_REWRITES = 2


class Intake:
    def __init__(
        self, settings: Settings, adapters: Registry, code: UserCode | None, workers: Workers
    ) -> None:
        self._adapters, self._code, self._workers = adapters, code, workers
        self._store = AdapterStore(settings, adapters) if settings.adapter_store else None

    def close(self) -> None:
        if self._store:
            self._store.close()

    def identify(self, live: LiveRequest) -> None:
        """Read the adapters' names, and guess the tenant from them until `read` knows it."""
        live.reader.choose_adapters()
        if live.envelope.tenant is None:
            with contextlib.suppress(RequestError):
                name = self._adapters.resolve(live.envelope.adapters)[0]
                # Made-up names must not each count as a tenant that holds nothing yet.
                if not name or self._adapters.knows(name):
                    live.tenant = name or BASE_TENANT

    async def read(self, live: LiveRequest) -> Job:
        try:
            await self._lease(live)
        except RequestError:
            if not (self._code and self._code.rewrite):
                raise
            live.code = self._code  # it may yet choose an adapter that exists
        await self._run_hooks(live)
        tenant = live.context.tenant or live.context.adapter or BASE_TENANT
        live.tenant = str(tenant)[: limits.ID_LENGTH]
        job, live.renderer = await self._workers.admission.run(
            live.reader.parse, live.code, on_thread=live.is_large
        )
        live.spellings = job.spellings
        return job

    def release(self, live: LiveRequest) -> None:
        while live.adapters:
            if entry := live.adapters.pop():
                self._adapters.release(entry)

    async def _run_hooks(self, live: LiveRequest) -> None:
        applied: list[object] = []
        for _ in range(_MOST_REWRITES):
            code, chosen = live.code, live.envelope.adapters
            if code is None or code.rewrite is None or code.rewrite in applied:
                return
            applied.append(code.rewrite)
            live.is_large = True  # the size of what a hook returns is not known
            pool = self._workers.for_hook(code.rewrite)
            await pool.run(live.reader.rewrite, code, self._may_be_adapter)
            if live.envelope.adapters != chosen or not live.adapters:
                await self._lease(live)

    def _may_be_adapter(self, name: str) -> bool:
        if self._store:
            return not self._adapters.is_base(name)
        return self._adapters.knows(name)

    async def _lease(self, live: LiveRequest) -> None:
        """Hold the adapters that the envelope names, in place of any held so far."""
        self.release(live)
        hold = self._store.hold if self._store else self._adapters.hold
        try:
            for name in self._adapters.resolve(live.envelope.adapters):
                live.adapters.append(await hold(name) if name else None)
            live.code = self._code_for(live.adapters)
        except RequestError:
            self.release(live)
            raise
        first = live.adapters[0]
        live.context.adapter = first.name if first else None

    def _code_for(self, entries: list[Registration | None]) -> UserCode | None:
        own = next((entry.code for entry in entries if entry and entry.code), None)
        if own is None:
            return self._code
        if len(set(entries)) > 1:
            raise RequestError(
                "adapters cannot mix an adapter that has its own model.py with others",
                param="adapters",
            )
        return own.over(self._code) if self._code else own

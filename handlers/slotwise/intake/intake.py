"""Takes a decoded body as far as a Request: leases its adapters, runs its hooks, and parses it."""

import contextlib
import copy
import functools
from collections.abc import Callable

from slotwise.adapters.aliases import Aliases
from slotwise.adapters.registry import Registry
from slotwise.adapters.store import AdapterStore
from slotwise.common import limits
from slotwise.common.context import Caller, RequestContext, current_request
from slotwise.common.errors import RequestError, show
from slotwise.dialects.adapter_choice import choose, choose_again, selectors_of, show_choice
from slotwise.dialects.fields import Fields
from slotwise.dialects.registry import DialectRegistry
from slotwise.intake.bodies import Body, body_of
from slotwise.intake.hooks import HookRunner
from slotwise.intake.leases import Lease
from slotwise.protocol.dialect import Parsed, RawRequest, Request, UserCode
from slotwise.protocol.jobs import AdapterChoice
from slotwise.scheduling.lobby import Seat
from slotwise.scheduling.pool import INLINE_BYTES, FairPool
from slotwise.settings.model import Settings
from slotwise.settings.tenants import BASE_TENANT, UNKNOWN_TENANT
from slotwise.wire import headers
from slotwise.wire.tensors import read_information

# The model's code may choose an adapter that has code of its own, which then runs too.
_MAX_REWRITES = 2


def _checked(context: RequestContext, lease: Lease) -> RequestContext:
    """A hook may have put any object in the context, and may keep it and change it later."""
    context.id = str(context.id)
    context.tenant = str(context.tenant)[: limits.ID_LENGTH] if context.tenant else None
    context.adapter, context.alias = lease.first_name, lease.alias
    return copy.copy(context)


class Intake:
    def __init__(
        self,
        settings: Settings,
        dialects: DialectRegistry,
        adapters: Registry,
        code: UserCode | None,
        pool: FairPool,
    ) -> None:
        self._dialects, self._adapters, self._code, self._pool = dialects, adapters, code, pool
        self.hooks = HookRunner(pool, code, settings.stall_timeout)
        self._store = None
        if settings.adapter_store:
            self._store = AdapterStore(settings, adapters, pool.lane(16, 8).run)
        self.aliases = Aliases(settings, adapters, self._store)

    def close(self) -> None:
        self.aliases.close()
        if self._store:
            self._store.close()

    def new_lease(self) -> Lease:
        return Lease(self._adapters, self.aliases)

    async def read(
        self, raw: RawRequest, body: Body, caller: Caller, lease: Lease, seat: Seat
    ) -> Request:
        context, choice = current_request(), choose(raw, body.fields)
        tenant = caller.tenant or self._likely_tenant(choice, caller)
        seat.take(tenant, body.size)
        session = headers.session_id(raw.headers)
        try:
            await lease.take(choice, caller, tenant, session or context.id)
        except RequestError:
            if not (self._code and self._code.rewrite):  # it may yet choose one that exists
                raise
        code = lease.code_over(self._code)
        applied: list[object] = []
        is_adapter = functools.partial(self._may_be_adapter, caller)
        while (
            code and code.rewrite and code.rewrite not in applied and len(applied) < _MAX_REWRITES
        ):
            if not applied:
                show_choice(raw, body.fields, is_adapter)
            applied.append(code.rewrite)
            context.adapter, context.alias = lease.first_name, lease.alias
            body, chosen = await self.hooks.run(
                tenant, code.rewrite, _rewrite, code, raw, body, choice, is_adapter
            )
            if chosen != choice or not lease.entries:
                choice = chosen
                await lease.take(choice, caller, tenant, session or str(context.id))
                code = lease.code_over(self._code)
        named = _checked(context, lease).tenant
        tenant = named or lease.asked[0] or BASE_TENANT
        raw.body = b""
        if body.size > INLINE_BYTES:
            job, renderer = await self._pool.sized(body.size).run(
                tenant, self._parse, raw, body, code
            )
        else:
            job, renderer = self._parse(raw, body, code)
        return Request(
            _checked(context, lease),
            tenant,
            job,
            renderer,
            lease.adapters_for(len(job.prompts)),
            body.size,
            code.logits_hook if code else None,
            headers.trace_context(raw.headers),
        )

    def _likely_tenant(self, choice: AdapterChoice, caller: Caller) -> str:
        """Made-up names must not each count as a tenant that holds nothing yet."""
        with contextlib.suppress(RequestError):
            name = self._adapters.resolve(choice, caller)[0]
            if not name or self._adapters.exists(name):
                return name or BASE_TENANT
        return UNKNOWN_TENANT

    def _may_be_adapter(self, caller: Caller, name: str) -> bool:
        if self._store:
            return not self._adapters.is_base(name)
        return self._adapters.exists(name) and caller.may_use(name)

    def _parse(self, raw: RawRequest, body: Body, code: UserCode | None) -> Parsed:
        if body.error:
            raise body.error
        if not isinstance(body.payload, dict):
            kind = "a string" if isinstance(body.payload, str) else show(body.payload)
            raise RequestError(f'the body must be a JSON object with "inputs", got {kind}')
        parse = code.parse if code and code.parse else self._dialects.parse
        return parse(raw, body.payload, bool(code and code.lenient))


def _rewrite(
    code: UserCode,
    raw: RawRequest,
    body: Body,
    choice: AdapterChoice,
    is_adapter: Callable[[str], bool],
) -> tuple[Body, AdapterChoice]:
    """Pass the body through user code, which may choose other adapters."""
    assert code.rewrite
    if body.error and not code.reads_raw:
        raise body.error
    context = current_request()
    with contextlib.suppress(RequestError):  # the dialect reports it, if it is still there
        read = Fields(body.fields).take("additional_information", read_information)
        context.additional_information = read[1] if read else {}
    before = selectors_of(body.fields)
    # The size of what a hook returns is not known, so the later steps run on a thread.
    changed = body_of(code.rewrite(raw, body.payload), max(body.size, INLINE_BYTES + 1))
    if changed.id and changed.id != body.id and not headers.request_id(raw.headers):
        context.id = changed.id
    return changed, choose_again(choice, before, changed.fields, is_adapter)

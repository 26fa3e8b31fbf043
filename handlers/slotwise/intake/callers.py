"""Finds out who is calling, from the headers alone."""

import uuid

from slotwise.common import limits
from slotwise.common.context import CURRENT, Caller, RequestContext
from slotwise.intake.hooks import HookRunner
from slotwise.protocol.dialect import UserCode
from slotwise.scheduling.lobby import Lobby, Seat
from slotwise.settings.model import Settings
from slotwise.settings.tenants import UNKNOWN_TENANT
from slotwise.wire.headers import Headers

_ANYONE = Caller()


class Callers:
    def __init__(self, settings: Settings, code: UserCode | None, hooks: HookRunner) -> None:
        self._header = (settings.tenant_header or "").lower()
        self._hook, self._hooks = code.identify if code else None, hooks

    async def identify(self, headers: dict[str, str], seat: Seat) -> Caller:
        caller = _ANYONE
        if self._hook:
            seat.take(UNKNOWN_TENANT)
            caller = await self._hooks.run(UNKNOWN_TENANT, self._hook, self._hook, Headers(headers))
        if self._header and not caller.tenant:
            named = headers.get(self._header, "").strip()[: limits.ID_LENGTH]
            caller = Caller(named or None, caller.adapters)
        return caller

    async def identify_alone(self, headers: dict[str, str], lobby: Lobby) -> Caller:
        """Identify the caller of something that a host answers itself."""
        CURRENT.set(RequestContext(str(uuid.uuid4())))
        with Seat(lobby) as seat:
            return await self.identify(headers, seat)

    async def is_customer(self, headers: dict[str, str], lobby: Lobby) -> bool:
        """Say whether `on_caller` keeps this caller from what only the operator may see."""
        return self._hook is not None and await self.identify_alone(headers, lobby) != _ANYONE

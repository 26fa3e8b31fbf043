"""Finds out who is calling, from the headers alone."""

from slotwise.common import limits
from slotwise.common.context import Caller
from slotwise.common.errors import RequestError
from slotwise.intake.hooks import HookRunner
from slotwise.protocol.dialect import UserCode
from slotwise.scheduling.lobby import Seat
from slotwise.settings.model import Settings
from slotwise.settings.tenants import UNKNOWN_TENANT
from slotwise.wire.headers import Headers

_ANYONE = Caller()


class Callers:
    def __init__(self, settings: Settings, code: UserCode | None, hooks: HookRunner) -> None:
        self._header = (settings.tenant_header or "").lower()
        self._hook, self._hooks = code.identify if code else None, hooks

    async def require_operator(self, headers: dict[str, str], seat: Seat) -> None:
        """Refuse a caller that `on_caller` confines to a tenant or to some adapters."""
        if self._hook:
            caller = await self.identify(headers, seat)
            if caller.tenant is not None or caller.adapters is not None:
                raise RequestError("this is for the operator alone; see option.admin_key", 403)

    async def identify(self, headers: dict[str, str], seat: Seat) -> Caller:
        caller = _ANYONE
        if self._hook:
            seat.take(UNKNOWN_TENANT)
            caller = await self._hooks.run(UNKNOWN_TENANT, self._hook, self._hook, Headers(headers))
        if self._header and not caller.tenant:
            named = headers.get(self._header, "").strip()[: limits.ID_LENGTH]
            caller = Caller(named or None, caller.adapters)
        return caller

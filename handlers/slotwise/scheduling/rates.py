"""option.tenant_tokens_per_minute, as a token bucket for each tenant that holds one minute's worth.

A reply's length is not known in advance, so a tenant may go into debt. It is refused until the
debt has been paid off.
"""

import math
import time

from slotwise.common.errors import RequestError
from slotwise.settings.tenants import PerTenant

_SWEEP_AT = 4096


class Rates:
    def __init__(self, setting: str | None) -> None:
        self._per_minute = PerTenant.parse(setting, math.inf)
        self._full_at: dict[str, float] = {}  # when each bucket will be full again
        self._sweep_at = _SWEEP_AT

    def check(self, tenant: str) -> None:
        seconds = self._full_at.get(tenant, -math.inf) - time.monotonic() - 60
        if seconds > 0:
            wait = math.ceil(seconds)
            error = RequestError(
                f"the tenant has used its {self._per_minute.of(tenant):g} tokens a minute "
                f"(option.tenant_tokens_per_minute); try again in {wait} s",
                429,
            )
            error.retry_after = wait
            raise error

    def charge(self, tenant: str, tokens: int) -> None:
        """A negative count is a refund."""
        per_minute = self._per_minute.of(tenant)
        if per_minute == math.inf:
            return
        now = time.monotonic()
        self._full_at[tenant] = max(self._full_at.get(tenant, now), now) + 60 * tokens / per_minute
        if len(self._full_at) > self._sweep_at:
            self._full_at = {name: at for name, at in self._full_at.items() if at > now}
            self._sweep_at = max(_SWEEP_AT, 2 * len(self._full_at))

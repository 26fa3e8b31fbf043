"""Bounds the admitted requests, their sequences and their bytes, and chooses whom to refuse.

When a bound is reached, the tenant that holds the most loses its newest request. That is the one
that is arriving, if it is that tenant's.

Invariant: a request sheds others only if it is then admitted itself.
"""

import math
from collections.abc import Hashable
from typing import Protocol

from slotwise.common.errors import RequestError
from slotwise.scheduling.budget import Budget
from slotwise.scheduling.lobby import SMALL_BYTES, byte_budget
from slotwise.scheduling.rates import Rates
from slotwise.settings.model import Settings
from slotwise.settings.tenants import PerTenant


class Holder(Hashable, Protocol):
    def stop(self, error: RequestError) -> object: ...


def _busy(budget: Budget[Holder], what: str) -> RequestError:
    if what == "bytes":
        return RequestError(
            "the server is busy: too many bytes are held (option.max_held_bytes)", 429
        )
    option = f"option.max_pending_{what}"
    return RequestError(f"the server is busy: {budget.maximum} {what} are pending ({option})", 429)


def _check_size(sequences: int, maximum: float, option: str) -> None:
    """A request that could never fit must not be told to try again."""
    if sequences > maximum:
        raise RequestError(f"the request has {sequences} sequences; option.{option} is {maximum:g}")


class Pending:
    def __init__(self, settings: Settings) -> None:
        self._is_fair = settings.fair_scheduling
        self._tenant_caps = PerTenant.parse(settings.tenant_max_pending, math.inf)
        self.rates = Rates(settings.tenant_tokens_per_minute)
        self.budgets: dict[str, Budget[Holder]] = {
            "requests": Budget(settings.max_pending_requests),
            "sequences": Budget(settings.max_pending_sequences),
            "bytes": Budget(byte_budget(settings)),
        }

    def __len__(self) -> int:
        return self.budgets["requests"].total

    def check(self, tenant: str, sequences: int, size: int) -> dict[Holder, RequestError]:
        """Raise if the request would be refused now. Otherwise return those that it would shed."""
        cap, budget = self._tenant_caps.of(tenant), self.budgets["sequences"]
        _check_size(sequences, cap, "tenant_max_pending")
        _check_size(sequences, budget.maximum, "max_pending_sequences")
        self.rates.check(tenant)
        if budget.of(tenant) + sequences > cap:
            pending = f"{budget.of(tenant)} sequences pending"
            raise RequestError(f"the tenant has {pending} (option.tenant_max_pending)", 429)
        return self._victims(tenant, _amounts(sequences, size))

    def enter(self, tenant: str, holder: Holder, sequences: int, size: int) -> None:
        """Count an admitted request until `leave`, or raise a 429."""
        self._shed(self.check(tenant, sequences, size))
        for what, amount in _amounts(sequences, size).items():
            self.budgets[what].add(tenant, holder, amount)

    def hold_bytes(self, tenant: str, holder: Holder, size: int) -> None:
        """Count this many bytes for a holder, in place of what it had, or raise a 429."""
        self.budgets["bytes"].remove(holder)
        if size > SMALL_BYTES:
            # One reply may be larger than the whole budget, and is let through when it is alone.
            size = min(size, self.budgets["bytes"].maximum)
            self._shed(self._victims(tenant, {"bytes": size}))
            self.budgets["bytes"].add(tenant, holder, size)

    def leave(self, holder: Holder) -> None:
        for budget in self.budgets.values():
            budget.remove(holder)

    def _victims(self, tenant: str, amounts: dict[str, int]) -> dict[Holder, RequestError]:
        gone: dict[Holder, RequestError] = {}
        for what, amount in amounts.items():
            budget = self.budgets[what]
            victims = budget.victims(tenant, amount, gone)
            if victims is None or (victims and not self._is_fair):
                raise _busy(budget, what)
            gone.update({victim: _busy(budget, what) for victim in victims})
        return gone

    def _shed(self, victims: dict[Holder, RequestError]) -> None:
        for victim, error in victims.items():
            self.leave(victim)
            victim.stop(error)


def _amounts(sequences: int, size: int) -> dict[str, int]:
    amounts = {"requests": 1, "sequences": sequences}
    if size > SMALL_BYTES:
        amounts["bytes"] = size
    return amounts

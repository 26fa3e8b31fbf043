"""A bound on something that tenants hold, such as sequences or bytes."""

from collections.abc import Collection, Hashable
from typing import Generic, TypeVar

H = TypeVar("H", bound=Hashable)


class Budget(Generic[H]):
    """Counts what each holder has. When it is full, the tenant that holds the most pays."""

    def __init__(self, maximum: int) -> None:
        self.maximum, self.total = maximum, 0
        self._holdings: dict[str, dict[H, int]] = {}  # each tenant's, oldest first
        self._totals: dict[str, int] = {}
        self._tenants: dict[H, str] = {}

    def of(self, tenant: str) -> int:
        return self._totals.get(tenant, 0)

    def add(self, tenant: str, holder: H, amount: int) -> None:
        self._holdings.setdefault(tenant, {})[holder] = amount
        self._totals[tenant] = self.of(tenant) + amount
        self._tenants[holder] = tenant
        self.total += amount

    def remove(self, holder: H) -> None:
        tenant = self._tenants.pop(holder, None)
        if tenant is None:
            return
        amount = self._holdings[tenant].pop(holder)
        self._totals[tenant] -= amount
        self.total -= amount
        if not self._holdings[tenant]:
            del self._holdings[tenant], self._totals[tenant]

    def leaves_room(self, tenant: str, amount: int) -> bool:
        """Say whether a tenant may take more where nobody can be made to pay.

        It must leave as much free as it then holds, and the amount again. So no tenant can fill
        the budget, and large amounts are refused before small ones.
        """
        return self.of(tenant) + 2 * amount <= self.maximum - self.total - amount

    def victims(self, tenant: str, amount: int, gone: Collection[H] = ()) -> list[H] | None:
        """List who must go for `amount` to fit, besides `gone`. None means that `tenant` pays.

        Nothing changes here, so that a request which another bound refuses has cost nobody.
        """
        if self.total + amount <= self.maximum:
            return []
        totals, chosen = dict(self._totals), set(gone) & self._tenants.keys()
        for holder in chosen:
            totals[self._tenants[holder]] -= self._holdings[self._tenants[holder]][holder]
        victims = []
        while sum(totals.values()) + amount > self.maximum:
            largest = max(totals, key=totals.__getitem__, default=tenant)
            if totals.get(largest, 0) <= totals.get(tenant, 0) + amount:
                return None
            holdings = self._holdings[largest]
            newest = next(holder for holder in reversed(holdings) if holder not in chosen)
            totals[largest] -= holdings[newest]
            chosen.add(newest)
            victims.append(newest)
        return victims

"""What each tenant has been served, for the scheduler to be fair by.

This is the Virtual Token Counter of "Fairness in Serving Large Language Models" (arXiv 2401.00588).
A tenant's counter is its prompt and output tokens, divided by its weight. The scheduler serves the
lowest counter first. A tenant that starts to wait is lifted to the lowest counter among those that
already wait, so time spent idle earns no credit.

Invariants:

- A tenant with a running or waiting sequence is in `_active`, and any other known one in `_idle`.
- Only the most recently active idle tenants are remembered. Forgetting one forgives its lead.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from slotwise.settings.model import Settings
from slotwise.settings.tenants import PerTenant

_MOST_IDLE = 4096


@dataclass(eq=False, slots=True)
class Tenant:
    name: str
    weight: float
    max_running: float
    running: int = 0  # sequences in the engine
    waiting: int = 0  # sequences in the scheduler's queue
    tokens: int = 0
    lift: float = 0.0

    @property
    def counter(self) -> float:
        return self.lift + self.tokens / self.weight


class Tenants:
    def __init__(self, settings: Settings) -> None:
        self._weights = PerTenant.parse(settings.tenant_weights, 1)
        self._max_running = PerTenant.parse(settings.tenant_max_running, math.inf)
        self._active: dict[str, Tenant] = {}
        self._idle: dict[str, Tenant] = {}  # the longest idle first
        self._floor = 0.0  # the counter of the tenant that was served last

    @property
    def active(self) -> Collection[Tenant]:
        return self._active.values()

    def arrive(self, name: str, waiting: Iterable[Tenant]) -> Tenant:
        """Return the tenant of a new sequence. `waiting` are those that have sequences queued."""
        tenant = self._active.get(name) or self._idle.pop(name, None)
        if tenant is None:
            tenant = Tenant(name, self._weights.of(name), max(self._max_running.of(name), 1))
        self._active[name] = tenant
        if not tenant.waiting:
            # A tenant that is held at its cap falls behind, so its counter is left out.
            counters = [other.counter for other in waiting if other.running < other.max_running]
            tenant.lift += max(min(counters, default=self._floor) - tenant.counter, 0)
        return tenant

    def note_start(self, tenant: Tenant, prompt_tokens: int) -> None:
        self._floor = max(self._floor, tenant.counter)
        tenant.running += 1
        tenant.tokens += prompt_tokens

    def rest_if_idle(self, tenant: Tenant) -> None:
        if not (tenant.running or tenant.waiting):
            self._idle[tenant.name] = self._active.pop(tenant.name)
            if len(self._idle) > _MOST_IDLE:
                del self._idle[next(iter(self._idle))]

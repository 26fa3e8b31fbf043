"""Runs a model.py's hooks on the fair pool. Each has a lane, so a slow one delays only its own."""

import asyncio
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from slotwise.common.errors import RequestError
from slotwise.protocol.dialect import UserCode
from slotwise.scheduling.pool import FairPool, Lane

T = TypeVar("T")


class HookRunner:
    def __init__(self, pool: FairPool, code: UserCode | None, stall_timeout: float) -> None:
        self._pool, self._timeout = pool, stall_timeout or None
        self._lanes: weakref.WeakKeyDictionary[Any, Lane] = weakref.WeakKeyDictionary()
        self._models_own = {}
        if code and code.identify:  # no tenant is known yet, so all callers share its turns
            self._models_own["on_caller"] = self._lanes[code.identify] = pool.lane(16, 16)
        if code and code.rewrite:
            self._models_own["request"] = self._lane(code.rewrite)

    def _lane(self, hook: object) -> Lane:
        if hook not in self._lanes:
            self._lanes[hook] = self._pool.lane(16, 4)
        return self._lanes[hook]

    async def run(
        self, tenant: str, hook: object, function: Callable[..., T], *arguments: Any
    ) -> T:
        """Run `function`, which calls `hook`."""
        call = self._lane(hook).run(tenant, function, *arguments)
        try:
            return await asyncio.wait_for(call, self._timeout)
        except asyncio.TimeoutError:
            late = f"{self._timeout:g} s (option.stall_timeout)"
            raise RequestError(f"model.py's hook did not return within {late}", 503) from None

    def stuck(self, seconds: float) -> str | None:
        """Only the model's own hooks count, since an adapter's stops that adapter alone."""
        for name, lane in self._models_own.items():
            if lane.is_stuck(seconds):
                return f"every thread of model.py's {name} hook has been busy for {seconds:g} s"
        return None

"""A request's hold on its adapters, which keeps their weights even if they are replaced."""

from slotwise.adapters.registration import Registration
from slotwise.adapters.registry import Registry
from slotwise.adapters.store import AdapterStore
from slotwise.common import limits
from slotwise.common.context import Caller
from slotwise.common.errors import RequestError
from slotwise.common.logs import label
from slotwise.protocol.dialect import UserCode
from slotwise.protocol.engine import Adapter
from slotwise.protocol.jobs import AdapterChoice


class Lease:
    __slots__ = ("_registry", "_store", "entries")

    def __init__(self, registry: Registry, store: AdapterStore | None) -> None:
        self._registry, self._store = registry, store
        # One for all prompts, or one for each. None is the base model.
        self.entries: list[Registration | None] = []

    async def take(self, choice: AdapterChoice, caller: Caller, tenant: str) -> None:
        """Hold these adapters in place of any held so far. `tenant` pays for the look-ups."""
        self.release()
        try:
            for name in self._registry.resolve(choice, caller):
                if not name:
                    self.entries.append(None)
                elif self._store:
                    self.entries.append(await self._store.hold(name, tenant))
                else:
                    self.entries.append(await self._registry.hold(name))
        except RequestError:
            self.release()
            raise

    def release(self) -> None:
        while self.entries:
            if entry := self.entries.pop():
                self._registry.release(entry)

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(entry.name for entry in self.entries if entry))

    @property
    def first_name(self) -> str | None:
        return self.entries[0].name if self.entries and self.entries[0] else None

    @property
    def label(self) -> str | None:
        return ",".join(map(label, self.names))[: 2 * limits.ID_LENGTH] or None

    @property
    def has_gone(self) -> bool:
        return not all(map(self._registry.knows, self.names))

    def code_over(self, models: UserCode | None) -> UserCode | None:
        own = next((entry.code for entry in self.entries if entry and entry.code), None)
        if own is None:
            return models
        if len(set(self.entries)) > 1:
            raise RequestError(
                "adapters cannot mix an adapter that has its own model.py with others",
                param="adapters",
            )
        return own.over(models) if models else own

    def adapters_for(self, prompts: int) -> list[Adapter | None]:
        if len(self.entries) not in (1, prompts):
            raise RequestError(
                f"adapters has {len(self.entries)} names for {prompts} prompts; "
                "send one, or one for each",
                param="adapters",
            )
        return [entry.adapter if entry else None for entry in self.entries]

"""A request's hold on its adapters, which keeps their weights even if they are replaced."""

from collections.abc import Sequence

from slotwise.adapters.aliases import Aliases
from slotwise.adapters.registration import Registration
from slotwise.adapters.registry import Registry
from slotwise.common import limits
from slotwise.common.context import Caller
from slotwise.common.errors import RequestError
from slotwise.common.logs import label
from slotwise.protocol.dialect import UserCode
from slotwise.protocol.engine import Adapter
from slotwise.protocol.jobs import AdapterChoice

_SHOWN_VERSIONS = 16


class Lease:
    __slots__ = ("_aliases", "_registry", "alias", "asked", "entries")

    def __init__(self, registry: Registry, aliases: Aliases) -> None:
        self._registry, self._aliases = registry, aliases
        # One for all prompts, or one for each. None is the base model.
        self.entries: list[Registration | None] = []
        self.asked: Sequence[str] = ()  # the names that the caller gave for those
        self.alias: str | None = None  # the first of them that is one

    async def take(self, choice: AdapterChoice, caller: Caller, tenant: str, key: str) -> None:
        """Hold these adapters in place of any held so far.

        `tenant` pays for the look-ups, and `key` chooses an alias's target.
        """
        self.release()
        held: dict[str, Registration | None] = {"": None}
        try:
            names = self._registry.resolve(choice, caller)
            for name in names:
                if name not in held:
                    held[name], is_alias = await self._aliases.hold(name, key, tenant)
                    if is_alias and not self.alias:
                        self.alias = name
                elif entry := held[name]:  # so that one name is one version throughout
                    entry.holds += 1
                self.entries.append(held[name])
        except RequestError:
            self.release()
            raise
        self.asked = names

    def release(self) -> None:
        self.asked, self.alias = (), None
        while self.entries:
            if entry := self.entries.pop():
                self._registry.release(entry)

    def _distinct(self) -> list[Registration]:
        return list(dict.fromkeys(filter(None, self.entries)))

    @property
    def names(self) -> list[str]:
        return [entry.name for entry in self._distinct()]

    @property
    def first_name(self) -> str | None:
        return self.entries[0].name if self.entries and self.entries[0] else None

    @property
    def label(self) -> str | None:
        return ",".join(map(label, self.names))[: 2 * limits.ID_LENGTH] or None

    @property
    def version(self) -> str | None:
        """List the versions in the order of `names`."""
        return ",".join(entry.version for entry in self._distinct()) or None

    @property
    def version_label(self) -> str | None:
        """List only the first, since SageMaker bounds the custom attributes at 1,024 characters."""
        return ",".join(entry.version for entry in self._distinct()[:_SHOWN_VERSIONS]) or None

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

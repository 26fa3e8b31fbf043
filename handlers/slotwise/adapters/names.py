"""Which adapters a request's names mean, and which of them its caller may know of."""

from collections.abc import Container, Mapping, Sequence

from slotwise.adapters.registration import Registration
from slotwise.adapters.splits import Alias
from slotwise.common.context import Caller
from slotwise.common.errors import RequestError, show
from slotwise.protocol.jobs import AdapterChoice
from slotwise.settings.model import Settings

LORA_OFF = "LoRA is off; set option.enable_lora=true"
_MAX_LISTED = 20


class Names:
    def __init__(
        self,
        settings: Settings,
        entries: Mapping[str, Registration],
        aliases: Mapping[str, Alias],
        changes: Container[str],
    ) -> None:
        """`changes` has the names whose registration is under way."""
        self._settings, self._entries, self._changes = settings, entries, changes
        self._aliases = aliases
        self._base_names = settings.base_names

    def is_base(self, name: str) -> bool:
        return name in self._base_names

    def exists(self, name: str) -> bool:
        return name in self._entries or name in self._aliases

    def resolve(self, choice: AdapterChoice, caller: Caller) -> Sequence[str]:
        """Return the adapters' names, "" for the base model.

        To a caller, an adapter outside its list is exactly like one that does not exist.
        """
        names: Sequence[str] = choice.names or ("",)
        if not self._settings.peft_folder and choice.model and not self.is_base(choice.model):
            names = self._with_model(choice.model, choice.names, caller)
        for name in names:
            if not caller.may_use(name):
                if name:
                    raise self.not_found(name)
                raise RequestError("this caller may not use the base model; name an adapter", 403)
        if self._settings.peft_folder:
            return [name or self._settings.served_names[0] for name in names]
        return names

    def names_for(self, caller: Caller) -> list[str]:
        """List the values of `model` that this caller may send."""
        bases = self._settings.served_names if caller.may_use("") else []
        sound = [name for name, entry in self._entries.items() if not entry.failure]
        sound += [name for name, alias in self._aliases.items() if alias.split]
        return list(dict.fromkeys((*bases, *filter(caller.may_use, sound))))

    def _with_model(self, model: str, names: Sequence[str], caller: Caller) -> Sequence[str]:
        if caller.may_use(model) and (self.exists(model) or model in self._changes):
            if set(names) - {model}:
                raise RequestError(
                    f"model names the adapter {show(model)} but the request also names "
                    f"{show(', '.join(names))}",
                    param="model",
                )
            return (model,)
        if any(names) or not (self._settings.enable_lora or self._settings.in_vllm_server):
            return names or ("",)
        if self._settings.adapter_store:
            return (model,)
        raise self.unknown_model(model, caller)

    def unknown_model(self, model: str, caller: Caller) -> RequestError:
        known = ", ".join(self.names_for(caller)[:_MAX_LISTED]) or "none"
        message = f"model {show(model)} is not served here; the names that may be sent are: {known}"
        return RequestError(message, 404, "model")

    def not_found(self, name: str) -> RequestError:
        why = "" if self._settings.enable_lora else f": {LORA_OFF}"
        return RequestError(f"adapter {show(name)} is not registered{why}", 404, "adapter")

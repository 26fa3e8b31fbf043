"""Reads which adapter a request asks for, from every place where clients put it."""

from typing import Any, NamedTuple

from slotwise.core import limits
from slotwise.core.call import Incoming
from slotwise.core.checks import mapping, short_string
from slotwise.core.errors import RequestError, show
from slotwise.core.types import Json

HEADER = "x-amzn-sagemaker-adapter-identifier"
SELECTORS = ("adapters", "adapter", "adapter_id", "lora_request")


class Choice(NamedTuple):
    names: tuple[str, ...] = ()  # one, or one for each prompt; "" is the base model
    model: str | None = None

    def over(self, earlier: "Choice") -> "Choice":
        """Keep what was chosen before user code rewrote the body, unless it chose again."""
        if self.names and self.names != earlier.names:
            return self
        return Choice(earlier.names, earlier.model if self.model is None else self.model)


def _names(field: str, value: Any) -> tuple[str, ...]:
    if field == "lora_request" and isinstance(value, dict):
        # The rest of vLLM's object is a path and an id. A caller's path is never opened.
        return (short_string("lora_request.lora_name", value.get("lora_name")),)
    if field == "adapters" and isinstance(value, list):
        if len(value) > limits.PROMPTS:
            raise RequestError(f"adapters has more than {limits.PROMPTS} names", param=field)
        return tuple("" if name is None else short_string(field, name) for name in value)
    return (short_string(field, value),)


def choose(incoming: Incoming, body: Json) -> Choice:
    if named := incoming.headers.get(HEADER, "").strip():
        return Choice((named,))
    nested = body.get("parameters")
    sources: list[Json] = [body, incoming.query, incoming.headers]
    if isinstance(nested, dict | str):
        sources.append(mapping("parameters", nested))
    names: tuple[str, ...] = ()
    first, model = "", None
    for source in sources:
        for field in SELECTORS:
            if source.get(field) is None or not (found := _names(field, source[field])):
                continue
            if names and found != names and len({*found, *names}) > 1:
                raise RequestError(
                    f"{first} names the adapter {show(', '.join(names))} "
                    f"but {field} names {show(', '.join(found))}",
                    param=field,
                )
            names, first = found, field
    for source in (body, *sources[3:]):
        if source.get("model") is not None:
            given = short_string("model", source["model"])
            if model not in (None, given):
                raise RequestError("model and parameters.model differ", param="model")
            model = given
    return Choice(names, model)

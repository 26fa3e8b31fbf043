"""Reads which adapter a request asks for, from every place where clients put it."""

import copy
from collections.abc import Callable
from typing import Any

from slotwise.common import limits
from slotwise.common.checks import mapping, short_string
from slotwise.common.errors import RequestError, show
from slotwise.common.types import Json
from slotwise.protocol.dialect import RawRequest
from slotwise.protocol.jobs import AdapterChoice

HEADER = "x-amzn-sagemaker-adapter-identifier"
SELECTORS = ("adapters", "adapter", "adapter_id", "lora_request")


def _names(field: str, value: Any) -> tuple[str, ...]:
    if field == "lora_request" and isinstance(value, dict):
        # The rest of vLLM's object is a path and an id. A caller's path is never opened.
        return (short_string("lora_request.lora_name", value.get("lora_name")),)
    if field == "adapters" and isinstance(value, list):
        if len(value) > limits.PROMPTS:
            raise RequestError(f"adapters has more than {limits.PROMPTS} names", param=field)
        return tuple("" if name is None else short_string(field, name) for name in value)
    return (short_string(field, value),)


def choose(raw: RawRequest, body: Json) -> AdapterChoice:
    if named := raw.headers.get(HEADER, "").strip():
        return AdapterChoice((named,))
    return _choose_from(body, [raw.query, raw.headers])


def show_choice(raw: RawRequest, body: Json, is_adapter: Callable[[str], bool]) -> None:
    """Make the body agree with a header that overrides it, before user code reads the body.

    Otherwise a hook could approve the body's adapter while the header selects another.
    """
    if named := raw.headers.get(HEADER, "").strip():
        for source in (body, body.get("parameters")):
            if isinstance(source, dict):
                source.update({field: named for field in SELECTORS if field in source})
                if isinstance(model := source.get("model"), str) and is_adapter(model):
                    source["model"] = named


def selectors_of(body: Json) -> Json:
    """Copy the fields that choose an adapter, to tell later which of them user code has set."""
    nested = body.get("parameters")
    found: Json = {field: body[field] for field in (*SELECTORS, "model") if field in body}
    if isinstance(nested, dict):
        found["parameters"] = selectors_of({**nested, "parameters": None})
    return copy.deepcopy(found)


def choose_again(
    earlier: AdapterChoice, before: Json, body: Json, is_adapter: Callable[[str], bool]
) -> AdapterChoice:
    """Keep what the caller chose, unless user code has named another adapter in the body."""

    def changed(old: Json, new: Json) -> Json:
        return {field: value for field, value in new.items() if value != old.get(field)}

    after = selectors_of(body)
    nested = changed(before.get("parameters", {}), after.pop("parameters", {}))
    chosen = _choose_from({**changed(before, after), "parameters": nested}, [])
    if chosen.names or (chosen.model and is_adapter(chosen.model)):
        return chosen
    return AdapterChoice(earlier.names, earlier.model if chosen.model is None else chosen.model)


def _choose_from(body: Json, others: list[dict[str, str]]) -> AdapterChoice:
    nested = body.get("parameters")
    bodies = [body, mapping("parameters", nested)] if isinstance(nested, dict | str) else [body]
    sources: list[Json] = [body, *others, *bodies[1:]]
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
    for source in bodies:
        if source.get("model") is not None:
            given = short_string("model", source["model"])
            if model not in (None, given):
                raise RequestError("model and parameters.model differ", param="model")
            model = given
    return AdapterChoice(names, model)

"""Reads the prompts of an LMI request or an OpenAI completion."""

from typing import Any, NamedTuple

from slotwise.admission.fields import Fields
from slotwise.common import limits
from slotwise.common.checks import anything, wrong
from slotwise.common.errors import RequestError


class Prompts(NamedTuple):
    items: list[Any]
    field: str
    listed: bool  # they came as a list, so the answers go back as one


def read_prompts(fields: Fields, name: str) -> Prompts:
    value, embeds = fields.take(name, anything), fields.take("prompt_embeds", anything)
    if embeds is not None:
        if value:  # OpenAI's SDK insists on a prompt, so an empty one may come along
            raise RequestError(f"send {name} or prompt_embeds, not both", param="prompt_embeds")
        name, value = "prompt_embeds", embeds
    elif value is None:
        raise RequestError(f"{name} is missing", param=name)
    listed = isinstance(value, list) and not (value and type(value[0]) is int)
    items = value if listed else [value]
    if len(items) > limits.PROMPTS:
        raise RequestError(
            f"{name} has {len(items)} prompts; the limit is {limits.PROMPTS}", param=name
        )
    if not items or any(item in ("", []) for item in items):
        raise RequestError(f"{name} must not be empty", param=name)
    for item in items:
        if embeds is None and not isinstance(item, str | list):
            raise wrong(name, "a string, a list of token ids, or a list of either", item)
    return Prompts(items, name, listed)

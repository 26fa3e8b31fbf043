"""Reads the prompts of an LMI request or an OpenAI completion, and how many answers each gets."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from slotwise.common import limits
from slotwise.common.checks import anything, integer, wrong
from slotwise.common.errors import RequestError
from slotwise.dialects.fields import Fields
from slotwise.protocol.events import Output
from slotwise.protocol.jobs import Embeds, Prompt, Text, Tokens
from slotwise.wire.tensors import read_embeds

COUNT = integer(1, limits.SEQUENCES_PER_PROMPT)


class Prompts(NamedTuple):
    items: list[Prompt]
    field: str
    listed: bool  # they came as a list, so the answers go back as one


class Counts(NamedTuple):
    n: int | None
    best_of: int | None

    @property
    def sequences(self) -> int:
        return self.best_of or self.n or 1

    @property
    def field(self) -> str:
        return "best_of" if self.best_of else "n"


def _prompt(name: str, item: Any) -> Prompt:
    if name == "prompt_embeds":
        return Embeds(read_embeds(name, item))
    if isinstance(item, str):
        return Text(item)
    if isinstance(item, list):
        return Tokens(item)
    raise wrong(name, "a string, a list of token ids, or a list of either", item)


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
    return Prompts([_prompt(name, item) for item in items], name, listed)


def read_counts(fields: Fields, streams: bool) -> Counts:
    n, best_of = fields.take("n", COUNT), fields.take("best_of", COUNT)
    if n and best_of and best_of < n:
        raise wrong("best_of", f"at least n ({n})", best_of)
    if streams and best_of and best_of > (n or 1):
        raise RequestError(
            "best_of cannot be streamed: the best is known only at the end", param="best_of"
        )
    return Counts(n, best_of)


def best_first(outputs: Iterable[Output], keep: int, rank: bool) -> list[list[Output]]:
    """Group the outputs by prompt, keeping the best `keep` of each."""
    groups: dict[int, list[Output]] = {}
    for output in outputs:
        groups.setdefault(output.prompt.index, []).append(output)
    if rank:
        for group in groups.values():
            if any(None in output.logprobs for output in group):
                message = "best_of is refused: the engine did not score every token"
                raise RequestError(message, param="best_of")
            group.sort(key=lambda output: -output.mean_logprob)
    return [group[:keep] for group in groups.values()]

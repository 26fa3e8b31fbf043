"""What a dialect makes of a request."""

from dataclasses import dataclass, field
from typing import Any

from slotwise.common.types import Json


@dataclass(frozen=True, slots=True)
class Constraint:
    """A constraint on the output."""

    kind: str  # json, json_object, regex, choice, grammar or structural_tag
    value: Any
    source: str  # the request field that asked for it
    options: Json = field(default_factory=dict)


@dataclass(slots=True)
class Conversation:
    """A conversation of text messages, and how to render it."""

    messages: list[Json]
    streams: bool = False
    tools: list[Json] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    include_reasoning: bool = True
    reasoning_effort: str | None = None
    documents: list[Json] | None = None
    template_kwargs: Json = field(default_factory=dict)
    template: str | None = None  # replaces the model's

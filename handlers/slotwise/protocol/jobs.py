"""What a dialect makes of a request. Nothing here depends on how the request was written."""

from collections import abc
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from slotwise.common.tensors import Tensor
from slotwise.common.types import Json


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Tokens:
    ids: list[int]


@dataclass(frozen=True, slots=True)
class Embeds:
    tensor: Tensor


@dataclass(frozen=True, slots=True)
class TextPart:
    text: str


@dataclass(slots=True)
class Message:
    role: str
    content: str | list[TextPart] | None
    # Whatever else a chat template may print, such as the name and the tool calls.
    extra: Json = field(default_factory=dict)

    def for_template(self) -> Json:
        """Return the message in the form that transformers and vLLM give to chat templates."""
        content: Any = self.content
        if isinstance(content, list):
            content = [{"type": "text", "text": part.text} for part in content]
        return {"role": self.role, "content": content, **self.extra}


@dataclass(slots=True)
class Conversation:
    """The messages of a chat, and how to render them into a prompt."""

    messages: list[Message]
    streams: bool = False
    tools: list[Json] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    reasoning_effort: str | None = None
    documents: list[Json] | None = None
    template_kwargs: Json = field(default_factory=dict)
    template: str | None = None  # replaces the model's


Prompt = Text | Tokens | Embeds | Conversation


@dataclass(frozen=True, slots=True)
class Constraint:
    """A form that the output must have."""

    kind: str  # json, json_object, regex, choice, grammar or structural_tag
    value: Any
    source: str  # what errors call it: the caller's name for the field that asked for it
    options: Json = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Defaults:
    """What applies where a request says nothing. It differs between schemas and modes."""

    max_tokens: int | None = None  # None fills the context
    samples: bool | None = True  # None samples only when a temperature is given
    use_generation_config: bool = True


@dataclass(frozen=True, slots=True)
class TextRules:
    """How a sequence's tokens become its text."""

    stop: abc.Sequence[str] = ()
    include_stop: bool = False
    skip_special: bool = True


@dataclass(slots=True)
class GenerateJob:
    prompts: list[Prompt]
    defaults: Defaults = Defaults()
    sequences_per_prompt: int = 1
    max_tokens: int | None = None
    max_total_tokens: int | None = None  # prompt plus output
    samples: bool | None = None
    # Temperature, seed and the other options for the engine. Admission checks their values.
    options: Json = field(default_factory=dict)
    constraint: Constraint | None = None
    rules: TextRules = TextRules()
    add_special_tokens: bool = True
    truncate_to: int | None = None  # how many tokens of a prompt to keep; -1 is as many as fit
    truncate_keeps_start: bool = False
    logprobs: int | None = None  # how many alternatives; 0 scores the sampled token alone
    prompt_logprobs: int | None = None
    extra_args: Json | None = None  # the caller's data for a logits processor
    timeout: float | None = None
    # Maps the fields and options above to the names that the caller used. Errors use those.
    spellings: dict[str, str] = field(default_factory=dict)

    def spelling(self, name: str) -> str:
        return self.spellings.get(name, name)


@dataclass(frozen=True, slots=True)
class Abort:
    """End the requests that have this id."""

    target: str


class AdapterChoice(NamedTuple):
    names: tuple[str, ...] = ()  # one, or one for each prompt; "" is the base model
    model: str | None = None  # the name of an adapter or of the base model


@dataclass(slots=True)
class Envelope:
    """Who a request is, whatever it asks for. It is known before the request is parsed."""

    id: str
    alias: str | None = None  # an id in the body, where a header has given another
    adapters: AdapterChoice = field(default_factory=AdapterChoice)
    tenant: str | None = None  # if a header names it
    trace_context: dict[str, str] | None = None

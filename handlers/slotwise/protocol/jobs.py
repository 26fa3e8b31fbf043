"""What a dialect makes of a request. Nothing here depends on how the request was written."""

from collections import abc
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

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


MediaKind = Literal["image", "audio", "video"]


@dataclass(slots=True)
class MediaPart:
    """A picture, a sound or a video. The service fetches it, and then admission decodes it."""

    kind: MediaKind
    url: str
    where: str  # what errors call it, such as messages[0].content[1]
    data: bytes = b""
    content_type: str = ""
    image: Any = None  # Pillow's, upright and in RGB


Part = TextPart | MediaPart


@dataclass(slots=True)
class Message:
    role: str
    content: str | list[Part] | None
    # Whatever else a chat template may print, such as the name and the tool calls.
    extra: Json = field(default_factory=dict)

    def for_template(self) -> Json:
        """Return the message in the form that transformers and vLLM give to chat templates."""
        content: Any = self.content
        if isinstance(content, list):
            content = [
                {"type": "text", "text": part.text}
                if isinstance(part, TextPart)
                else {"type": part.kind}
                for part in content
            ]
        return {"role": self.role, "content": content, **self.extra}

    @property
    def parts(self) -> list[Part]:
        if isinstance(self.content, list):
            return self.content
        return [TextPart(self.content)] if self.content else []

    @property
    def text(self) -> str:
        return "\n".join(part.text for part in self.parts if isinstance(part, TextPart))


@dataclass(slots=True)
class Conversation:
    """The messages of a chat, and how to render them into a prompt."""

    messages: list[Message]
    streams: bool = False
    # Whether a tool call is read as its tokens come, also for a reply that does not stream.
    streams_calls: bool = False
    tools: list[Json] | None = None  # in the form that chat templates take
    tool_choice: Literal["auto", "none", "required", "named"] = "auto"
    named_tool: str | None = None
    prints_tools: bool = True  # false once a message describes them, in the template's place
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    reasoning_effort: str | None = None
    documents: list[Json] | None = None
    template_kwargs: Json = field(default_factory=dict)
    template: str | None = None  # replaces the model's

    @property
    def may_call(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"

    @property
    def must_call(self) -> bool:
        return self.tool_choice in ("required", "named")

    @property
    def media(self) -> list[MediaPart]:
        parts = (part for message in self.messages for part in message.parts)
        return [part for part in parts if isinstance(part, MediaPart)]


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

    @property
    def sequences(self) -> int:
        return len(self.prompts) * self.sequences_per_prompt

    @property
    def media(self) -> list[MediaPart]:
        chats = (prompt for prompt in self.prompts if isinstance(prompt, Conversation))
        return [part for chat in chats for part in chat.media]


@dataclass(slots=True)
class TokenizeJob(GenerateJob):
    """Asks only for the tokens of its one prompt. Nothing goes to the engine."""


@dataclass(frozen=True, slots=True)
class Pair:
    """Two texts that a model reads together, such as a query and a document."""

    first: str
    second: str


@dataclass(slots=True)
class PoolJob:
    """Asks for one vector for each prompt: its embedding, or its score for each label."""

    prompts: list[Text | Tokens | Pair]
    dimensions: int | None = None  # how many of an embedding's first values to keep
    # Whether to normalise an embedding, or to turn logits into probabilities. None is the model's.
    activates: bool | None = None
    add_special_tokens: bool = True
    truncate_to: int | None = None  # as for a GenerateJob
    truncate_keeps_start: bool = True
    options: Json = field(default_factory=dict)  # priority and cache_salt
    timeout: float | None = None
    spellings: dict[str, str] = field(default_factory=dict)

    @property
    def sequences(self) -> int:
        return len(self.prompts)


Job = GenerateJob | PoolJob


@dataclass(frozen=True, slots=True)
class Abort:
    """End the requests that have this id."""

    target: str


@dataclass(frozen=True, slots=True)
class OpenSession:
    pass


@dataclass(frozen=True, slots=True)
class CloseSession:
    pass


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
    session: str | None = None
    trace_context: dict[str, str] | None = None

"""What a dialect makes of a request. Nothing here depends on how the request was written."""

from collections import abc
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from slotwise.common.tensors import Tensor
from slotwise.common.types import Json
from slotwise.protocol.chat import Conversation, MediaPart


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Tokens:
    ids: list[int]


@dataclass(frozen=True, slots=True)
class Embeds:
    tensor: Tensor


Prompt = Text | Tokens | Embeds | Conversation


@dataclass(frozen=True, eq=False)
class Constraint:
    """A form that the output must have. The sequences of a request share one object."""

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
    def operation(self) -> str:
        """Its name in OpenTelemetry's conventions."""
        is_chat = any(isinstance(prompt, Conversation) for prompt in self.prompts[:1])
        return "chat" if is_chat else "text_completion"

    @property
    def media(self) -> list[MediaPart]:
        chats = (prompt for prompt in self.prompts if isinstance(prompt, Conversation))
        return [part for chat in chats for part in chat.media]


@dataclass(slots=True)
class TokenizeJob(GenerateJob):
    """Asks only for the tokens of its one prompt. Nothing goes to the engine."""

    @property
    def operation(self) -> str:
        return "tokenize"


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
    truncate_keeps_start: bool | None = None  # None is the tokenizer's own side
    max_document_tokens: int | None = None  # a pair's second text is first cut to this
    prompt_name: str | None = None  # of one of the model's prompts; "" is none
    input_type: str | None = None  # what the texts are, such as "query"
    options: Json = field(default_factory=dict)  # priority and cache_salt
    timeout: float | None = None
    spellings: dict[str, str] = field(default_factory=dict)

    @property
    def sequences(self) -> int:
        return len(self.prompts)

    @property
    def operation(self) -> str:
        return "embeddings"


Job = GenerateJob | PoolJob


class AdapterChoice(NamedTuple):
    names: tuple[str, ...] = ()  # one, or one for each prompt; "" is the base model
    model: str | None = None  # the name of an adapter or of the base model

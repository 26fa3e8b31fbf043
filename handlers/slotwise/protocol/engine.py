"""What the service gives an engine, what it gets back, and what an engine says of itself."""

import copy
import dataclasses
import re
from abc import ABC, abstractmethod
from collections import abc
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from slotwise.common.checks import Check
from slotwise.common.context import RequestContext
from slotwise.common.tensors import Tensor
from slotwise.common.types import Json
from slotwise.protocol.chat import ChatParser, Conversation, OwnTemplate, PrintChat
from slotwise.protocol.events import RankedLogprobs, TopLogprobs
from slotwise.protocol.jobs import Constraint

LogitsHook = Callable[[list[int], Any], Any]


@dataclass(frozen=True, slots=True)
class Adapter:
    """One registration's weights. Registering a name again gives a new engine name and id."""

    name: str
    engine_name: str
    engine_id: int
    path: Path
    layers: frozenset[str] = frozenset()  # the ones that it changes, by PEFT's names
    chat_template: OwnTemplate | None = None  # if it differs from the base model's
    end_token_ids: frozenset[int] = frozenset()  # its own, beside the base model's


class LayerSize(NamedTuple):
    inputs: int
    outputs: int


class BaseLayers(Protocol):
    """The layers of the base model, by the names that PEFT gives them. Used off the event loop."""

    def sizes(self, layers: Collection[str]) -> Mapping[str, LayerSize | None]:
        """Return those that an adapter can change. A size of None is not known."""

    def weight(self, name: str) -> Tensor | None:
        """Return a parameter, such as lm_head.weight, if its values can be read."""


@dataclass(frozen=True, slots=True)
class Sampling:
    """How a sequence's tokens are chosen. Each default has no effect.

    A field differs from its default only if the engine lists it in `EngineInfo.options`.
    """

    temperature: float = 0.0
    seed: int | None = None
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    typical_p: float = 1.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    no_repeat_ngram_size: int = 0
    min_tokens: int = 0
    ignore_eos: bool = False
    stop_token_ids: abc.Sequence[int] = ()
    allowed_token_ids: abc.Sequence[int] = ()
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    bad_words: abc.Sequence[str] = ()
    bad_word_ids: abc.Sequence[list[int]] = ()  # `bad_words`, tokenised
    engine_options: Json = field(default_factory=dict)  # those that only this engine has

    def requested(self) -> Json:
        """Return copies of the options that have an effect, apart from temperature and seed."""
        options = dict(self.engine_options)
        for name in SHARED_OPTIONS:
            value, default = getattr(self, name), getattr(_NO_SAMPLING, name)
            if value != default and (value or default):  # an empty list equals an empty tuple here
                options[name] = value
        return {name: copy.copy(value) for name, value in options.items()}


_NO_SAMPLING = Sampling()
SHARED_OPTIONS = tuple(
    option.name
    for option in dataclasses.fields(Sampling)
    if option.name not in ("temperature", "seed", "bad_word_ids", "engine_options")
)


@dataclass(slots=True)
class Sequence:
    """One prompt and one answer to it, with every type and range checked by admission."""

    key: str
    context: RequestContext
    token_ids: list[int]  # empty when `embeds` is the prompt
    max_tokens: int
    sampling: Sampling = _NO_SAMPLING
    logprobs: int | None = None  # how many alternatives; 0 scores the sampled token alone
    prompt_logprobs: int | None = None
    embeds: Tensor | None = None
    constraint: Constraint | None = None
    adapter: Adapter | None = None
    priority: int = 0
    queue_position: int = 0  # set by the scheduler. It orders equal priorities in an engine's queue
    cache_salt: str | None = None
    trace_headers: dict[str, str] | None = None
    extra_args: Json | None = None  # the caller's data for a logits processor
    logits_hook: LogitsHook | None = None
    hints: Json = field(default_factory=dict)  # from the engine's chat renderer, for the engine
    media: Any = None  # the prompt's pictures, as the engine's chat renderer prepared them
    type_ids: list[int] | None = None  # which text of a pair each token is from
    waited_seconds: float = 0.0  # from the request's arrival until the engine was given it
    resumed_tokens: int = 0  # how many of the last `token_ids` are its own earlier output
    pool_from: int = 0  # the tokens before this one are left out of an embedding's pooling

    @property
    def prompt_length(self) -> int:
        return self.embeds.shape[0] if self.embeds else len(self.token_ids)


EngineFinish = Literal["stop", "length", "repetition"]  # "stop" is an end token or a stop token


@dataclass(slots=True)
class Step:
    """The tokens, perhaps none, that one engine step added to a sequence."""

    token_ids: abc.Sequence[int]
    logprobs: abc.Sequence[float | None] | None = None
    top: abc.Sequence[TopLogprobs] | None = None
    finish: EngineFinish | None = None
    yields: bool = False  # the engine lets go of it here, unfinished, and it is to be resumed
    # The fields below are read from the first step that has a token.
    prompt_logprobs: list[RankedLogprobs | None] | None = None
    cached_tokens: int = 0
    queued_seconds: float = 0.0


# Takes a step, on the event loop, and says whether the sequence has ended. It never raises.
Sink = Callable[[Step], bool]


@dataclass(frozen=True, slots=True)
class LateConstraint:
    """A constraint on the rest of a reply, from where the reply's text matches `after`."""

    constraint: Constraint
    after: re.Pattern[str]
    opening_ids: abc.Sequence[int] = ()  # these are appended when the reasoning ends


@dataclass(slots=True)
class RenderedChat:
    token_ids: list[int]
    constraint: Constraint | None = None
    late_constraint: LateConstraint | None = None
    stop_token_ids: frozenset[int] = frozenset()  # the format's own, beside the model's end tokens
    new_parser: Callable[[], ChatParser] | None = None
    finds_calls: bool = False  # the parser and the constraint already honour the choice of tool
    keep_special_tokens: bool = False
    reasoning_end: str | None = None  # the marker that closes reasoning; "" if it is not known
    hints: Json = field(default_factory=dict)
    media: Any = None


RenderChat = Callable[[Conversation, PrintChat], RenderedChat]


@dataclass(frozen=True, slots=True)
class PoolingInfo:
    """How a model that embeds, classifies or reranks is meant to be used."""

    # What turns its raw vector into the answer. `activates` says whether that is the default.
    activation: Literal["normalize", "sigmoid", "softmax"]
    activates: bool
    labels: abc.Sequence[str] = ()
    forced_activates: bool | None = None  # option.normalize, which a request may override
    truncate_dim: int | None = None  # how many of an embedding's first values are kept by default
    prompts: Mapping[str, str] = field(default_factory=dict)  # put before a text, by name
    default_prompt_name: str | None = None
    skips_prompt: bool = False  # whether such a prompt's tokens are left out of the pooling
    # Renders one text or a pair, given such a prompt and a task ("query", "document" or None).
    template: Callable[[abc.Sequence[str], str, str | None], str] | None = None


@dataclass(frozen=True, slots=True)
class EngineLimits:
    """What one sequence may ask of an engine. Admission enforces these, and None is no limit."""

    temperature: float = 1000
    items: Mapping[str, int] = field(default_factory=dict)  # the longest list, by option
    bad_words: int | None = None  # token sequences
    bad_word_tokens: int | None = None
    held_back_stop_tokens: int | None = None  # stop and end tokens, when min_tokens is set


@dataclass(frozen=True, slots=True)
class EngineInfo:
    name: str
    tokenizer: Any
    context_length: int
    vocab_size: int
    hidden_size: int
    eos_ids: frozenset[int]
    # Each option that the engine applies, with its check. None means that admission has its own.
    options: Mapping[str, Check | None]
    # For a name that it does not honour: why, and the setting that would change that.
    refusals: Mapping[str, str] = field(default_factory=dict)
    generation_config: Json = field(default_factory=dict)
    model_config: Json = field(default_factory=dict)
    max_logprobs: int = 20
    batch_size: int | None = None  # the sequences that it runs at once, if not option.max_num_seqs
    orders_its_queue: bool = False  # by each sequence's queue_position
    adapter_capacity: int | None = None  # set where the engine holds fewer than max_cpu_loras
    constraint_libraries: Collection[str] = ()  # of xgrammar and llguidance, those that it may use
    limits: EngineLimits = EngineLimits()
    chat_template: str | None = None  # if the model has one outside its tokenizer
    response_template: Json = field(default_factory=dict)  # derived from its chat template
    renders_every_chat: bool = False  # the model's format is code, not a Jinja template
    hides_state: bool = False  # it has logits processors, whose state a resumed sequence would lose
    longest_resumed: int | None = None  # prompt plus output, if it takes less than its context
    defers_constraints: bool = False  # until the model has reasoned, or has opened a call
    # The most parts of each kind that a chat may have. `refusals` may say why a kind is missing.
    media: Mapping[str, int] = field(default_factory=dict)
    pooling: PoolingInfo | None = None  # set if it pools, and so does not generate


class Engine(ABC):
    info: EngineInfo
    layers: BaseLayers | None = None  # the loaded model's; without them, the checkpoint's are used
    render_chat: RenderChat | None = None  # for chats with media
    add_parser: Callable[[Conversation, RenderedChat], None] | None = None  # one of vLLM's

    def check(self, sequence: Sequence) -> None:  # noqa: B027
        """Raise RequestError for a sequence that `generate` would refuse. Any thread may call."""

    def vet_adapter(self, adapter: Adapter) -> None:  # noqa: B027
        """Raise for a vetted adapter that this engine would refuse. It runs on a thread."""

    def spell_bad_words(self, words: list[str]) -> list[list[int]] | None:
        """Tokenise the words, if the engine has a rule of its own for that."""
        return None

    def response_object(self, reply: Json) -> Any:
        """Return the engine's own object for a reply, which LMI's async formatters are given."""
        return None

    @abstractmethod
    async def generate(self, sequence: Sequence, sink: Sink) -> None:
        """Give `sink` each step until the sequence ends. Cancelling this aborts the sequence.

        A call rather than a stream, so that no task has to wake for a token.
        """

    @abstractmethod
    async def pool(self, sequence: Sequence) -> np.ndarray:
        """Return the prompt's embedding or logits, in float32 and before any activation."""

    @abstractmethod
    async def load_adapter(self, adapter: Adapter) -> None: ...

    @abstractmethod
    async def unload_adapter(self, adapter: Adapter) -> None: ...

    @abstractmethod
    async def check_health(self) -> None:
        """Raise EngineDeadError if the engine will serve nothing more."""

    async def is_working(self) -> bool:
        """Say whether an engine that has long returned no token is busy rather than stuck."""
        return False

    @abstractmethod
    async def close(self) -> None:
        """End its processes and threads, and free its memory."""

    def why_not_replaceable(self) -> str | None:
        """Once it is closed, say why another engine cannot start in this process, if none can."""
        return None

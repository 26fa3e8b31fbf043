"""The vocabulary between the core, the hosts that carry bytes and the dialects that read them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from slotwise.core.errors import RequestError
from slotwise.core.fields import Fields
from slotwise.core.generation import Generation
from slotwise.core.types import Chat, Guide, Json, LogitsHook


@dataclass(slots=True)
class Incoming:
    """A request as a host received it."""

    headers: dict[str, str]  # names in lower case, with custom attributes among them
    body: bytes | bytearray
    route: str | None = None  # chat, completions, generate or generate_stream, if the host knows
    query: dict[str, str] = field(default_factory=dict)
    host_id: str | None = None  # an id that the host generated and will send back itself


class Reply(Protocol):
    """Renders one request's answer."""

    content_type: str
    streams: bool

    def token(self, generation: Generation) -> bytes:
        """Render the newest token of a stream."""

    def end(self, generations: Sequence[Generation]) -> bytes:
        """Render the whole reply, or what closes the stream."""

    def error(self, error: RequestError) -> bytes:
        """Render a failure in a stream that has begun."""


@dataclass(slots=True)
class Call:
    """What a dialect made of a request. Admission checks the `fields` that it left."""

    fields: Fields
    reply: Reply
    prompts: list[Any]  # texts, lists of token ids, or embeddings as they were sent
    prompt_field: str
    max_tokens: int | None  # the default; None fills the context
    samples: bool | None  # the default; None samples only when a temperature is given
    use_generation_config: bool
    sequences: int = 1  # for each prompt
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    chat: Chat | None = None
    guide: Guide | None = None
    lenient: bool = False  # unknown fields may be meant for a formatter
    every_token: bool = False  # the reply is shown each token even if it does not stream


@dataclass(slots=True)
class UserCode:
    """What a model.py contributes, in the forms that the core calls."""

    rewrite: Callable[[Incoming, Any], Any] | None = None
    reads_raw: bool = False  # `rewrite` reads the bytes itself, so they need not be JSON
    parse: Callable[[Incoming, Json, str], Call] | None = None  # a dialect with its output changed
    logits_hook: LogitsHook | None = None
    lenient: bool = False

    def over(self, base: "UserCode") -> "UserCode":
        """Let an adapter's code replace the model's, one direction at a time."""
        reader = self if self.rewrite else base
        return UserCode(
            reader.rewrite,
            reader.reads_raw,
            self.parse or base.parse,
            self.logits_hook or base.logits_hook,
            self.lenient or base.lenient,
        )


class Dialect(Protocol):
    def decode(self, incoming: Incoming) -> Any:
        """Turn the body into JSON values."""

    def parse(self, incoming: Incoming, body: Json, model: str) -> Call:
        """Read a body. `model` is the name to report: the adapter's, or the served one."""

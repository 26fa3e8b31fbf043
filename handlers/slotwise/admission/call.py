"""The vocabulary between the core, the hosts that carry bytes and the dialects that read them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from slotwise.admission.fields import Fields
from slotwise.common.errors import RequestError
from slotwise.common.types import Json
from slotwise.protocol.dialect import RawRequest
from slotwise.protocol.jobs import Constraint, Conversation
from slotwise.text.generation import Generation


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
    chat: Conversation | None = None
    constraint: Constraint | None = None
    lenient: bool = False  # unknown fields may be meant for a formatter
    every_token: bool = False  # the reply is shown each token even if it does not stream


class Dialect(Protocol):
    def decode(self, raw: RawRequest) -> Any:
        """Turn the body into JSON values."""

    def parse(self, raw: RawRequest, body: Json, model: str) -> Call:
        """Read a body. `model` is the name to report: the adapter's, or the served one."""

"""The values that pass between a host, the intake, a dialect and a model.py."""

from collections import abc
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from slotwise.common.context import Caller, RequestContext, Usage
from slotwise.common.errors import RequestError
from slotwise.common.types import Json
from slotwise.protocol.engine import Adapter, LogitsHook
from slotwise.protocol.events import Events, Output
from slotwise.protocol.jobs import Job


@dataclass(slots=True)
class RawRequest:
    """A request as a host received it."""

    headers: dict[str, str]  # names in lower case
    body: bytes | bytearray
    route: str | None = None  # the path, if it is one of a dialect's own. DJL never gives it
    query: dict[str, str] = field(default_factory=dict)
    host_id: str | None = None  # an id that the host generated and will send back itself
    is_from_tgi_client: bool = False  # it came to `POST /`, where only TGI's clients send
    is_line: bool = False  # it is one line of a JSON Lines body, so its reply cannot stream
    upload: AsyncIterator[bytes] | None = None  # the body, if it has yet to arrive
    # Set by a host that answers the request itself, with the base model, once it is let in.
    answer: Callable[[], Awaitable[None]] | None = None


class Reply(NamedTuple):
    """Bytes of a reply that no renderer writes, and the headers that they add."""

    data: bytes
    headers: dict[str, str]


class Renderer(Protocol):
    """Writes one request's reply."""

    content_type: str
    streams: bool
    wants_every_token: bool  # `record` is called even if the reply does not stream

    def record(self, output: Output, events: Events) -> bytes:
        """Render one token's events. `output` already includes them."""

    def end(self, outputs: abc.Sequence[Output]) -> bytes:
        """Render the whole reply, or what closes the stream."""

    def error(self, error: RequestError) -> bytes:
        """Render a failure in a stream that has begun."""


Parsed = tuple[Job, Renderer]


@dataclass(slots=True)
class UserCode:
    """What a model.py contributes, in the forms that the service and the dialects call."""

    rewrite: Callable[[RawRequest, Any], Any] | None = None
    reads_raw: bool = False  # `rewrite` reads the bytes itself, so they need not be JSON
    parse: Callable[[RawRequest, Json, bool], Parsed] | None = None  # changes what is rendered
    logits_hook: LogitsHook | None = None
    lenient: bool = False  # unknown fields may be meant for a formatter
    # Asked before anything else. It returns the reply's pieces, or None to pass the request on.
    handle: Callable[[RawRequest], Awaitable[AsyncIterator[Reply] | None]] | None = None
    identify: Callable[[abc.Mapping[str, str]], Caller] | None = None
    on_finish: Callable[[Usage], object] | None = None

    def over(self, base: "UserCode") -> "UserCode":
        """Let an adapter's code replace the model's, for requests and for replies separately."""
        reader = self if self.rewrite else base
        return UserCode(
            reader.rewrite,
            reader.reads_raw,
            self.parse or base.parse,
            self.logits_hook or base.logits_hook,
            self.lenient or base.lenient,
        )


@dataclass(frozen=True, slots=True)
class Request:
    """What a caller asks for, once every hook has run and its changes have been checked."""

    context: RequestContext  # its `tenant` is set only if a header or a hook has named one
    tenant: str
    job: Job
    renderer: Renderer
    adapters: abc.Sequence[Adapter | None]  # one for all prompts, or one for each
    size: int  # of its body
    logits_hook: LogitsHook | None = None
    trace_context: dict[str, str] | None = None

"""What hosts and the service know of dialects. `dialects/registry.py` implements it."""

from collections import abc
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from slotwise.common.errors import RequestError
from slotwise.common.types import Json
from slotwise.protocol.engine import LogitsHook
from slotwise.protocol.events import Events, Output
from slotwise.protocol.jobs import Abort, CloseSession, Envelope, Job, OpenSession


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


@dataclass(frozen=True, slots=True)
class Lines:
    """A JSON Lines body. Each line is a request of its own."""

    requests: abc.Iterator[RawRequest]


# A request that the service answers without an engine.
Control = Abort | OpenSession | CloseSession | Lines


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


class RequestReader(Protocol):
    """Reads one request in stages, because the adapter that it names may bring its own hooks.

    Each stage may change `envelope`, and may run on any thread.
    """

    envelope: Envelope

    def decode(self, may_split: bool) -> Control | None:
        """Decode the body. A control needs no further stage. `may_split` allows Lines."""

    def choose_adapters(self) -> None: ...

    def rewrite(self, code: UserCode, is_adapter: Callable[[str], bool]) -> None:
        """Pass the body through user code, which may choose other adapters."""

    def parse(self, code: UserCode | None) -> Parsed:
        """Make the job, and let go of the body."""

    def reply_headers(self, adapter: str | None, content_type: str | None) -> dict[str, str]: ...

    def error_body(self, error: RequestError) -> bytes:
        """Render a failure that came before the reply's first byte."""

    def aborted(self, requests: int, sequences: int) -> Reply: ...

    def session_opened(self, session: str, expires: float) -> Reply: ...

    def session_closed(self, session: str) -> Reply: ...

    def joined(self, replies: abc.Iterable[bytes]) -> Reply:
        """Make one reply of those that the lines of a body got."""


class Dialects(Protocol):
    routes: abc.Sequence[str]

    def open(self, raw: RawRequest) -> RequestReader: ...

    def error_body(self, path: str, error: RequestError) -> bytes:
        """Render a host's own refusal in the shape that clients of `path` expect."""

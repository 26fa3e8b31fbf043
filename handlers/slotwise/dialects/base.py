"""What a dialect is. docs/development.md shows how to add one."""

from abc import ABC, abstractmethod
from collections import abc
from collections.abc import Callable
from dataclasses import dataclass

from slotwise.common import logs
from slotwise.common.checks import boolean, one_of
from slotwise.common.errors import RequestError
from slotwise.common.types import Json
from slotwise.dialects.errors import flat_error
from slotwise.dialects.fields import Fields
from slotwise.protocol.dialect import Parsed, RawRequest
from slotwise.protocol.engine import EngineInfo
from slotwise.settings.model import OUTPUT_FORMATS, Settings, Task
from slotwise.wire.framing import Framing, stream_kind

_FORMAT = one_of(*OUTPUT_FORMATS)


@dataclass(slots=True)
class WireRequest:
    """A decoded request, as a dialect gets it."""

    raw: RawRequest
    fields: Fields  # a dialect takes those that are its own, and leaves the shared options
    body_id: str | None  # the request's id, if the body gave it
    model: str  # the name to report: the adapter's, or the base model's
    frame: Callable[[str, bytes], Framing]  # makes the framing, through any hook on replies


class Dialect(ABC):
    """One schema of requests and replies."""

    routes: abc.Sequence[str] = ()  # the native host's paths that always mean this dialect
    tasks: tuple[Task, ...] = ("generate",)  # the values of option.task that it serves

    def __init__(self, settings: Settings, info: EngineInfo) -> None:
        self.settings, self.info = settings, info

    @abstractmethod
    def claims(self, body: Json, headers: dict[str, str]) -> bool:
        """Say whether a request is in this schema. Under DJL there is no route to tell by."""

    @abstractmethod
    def parse(self, request: WireRequest) -> Parsed: ...

    def error(self, error: RequestError) -> Json:
        """Describe a failure before the first byte, on one of `routes`."""
        return flat_error(error)

    def choose_framing(
        self, request: WireRequest, usual: str, forced: str | None = None, ending: bytes = b""
    ) -> Framing:
        """`usual` is a stream's default format. `forced` is a format that overrides `stream`."""
        streams = request.fields.take("stream", boolean, False)
        kind = request.fields.take("output_formatter", _FORMAT, forced)
        return self.frame(request, kind or self.kind_of(request, streams, usual), ending)

    def kind_of(self, request: WireRequest, streams: bool, usual: str) -> str:
        return stream_kind(self.settings.stream_format, request.raw, usual) if streams else "json"

    def frame(self, request: WireRequest, kind: str, ending: bytes) -> Framing:
        kind = kind.removesuffix("_chat")
        if request.raw.is_line:
            kind = "json"
        if kind != "json" and not self.settings.can_stream:
            logs.about_request(
                "stream is ignored and the reply is whole: a dynamic batch cannot stream; "
                "use rolling or async mode"
            )
            kind = "json"
        return request.frame(kind, ending)

    def configured_format(self, for_chats: bool) -> str | None:
        """Return option.output_formatter if it names a framing for this kind of request."""
        named = self.settings.output_formatter
        if self.settings.reply_style not in ("rolling", "tgi") or named not in OUTPUT_FORMATS:
            return None
        return named if named.endswith("_chat") == for_chats else None

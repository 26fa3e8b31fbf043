"""Tells the schemas apart, and decides whether and how a reply streams."""

from collections.abc import Callable
from typing import Any

from slotwise.core import logs
from slotwise.core.call import Call, Incoming
from slotwise.core.checks import boolean, one_of
from slotwise.core.errors import RequestError, nearest, show
from slotwise.core.exchange import body_id
from slotwise.core.fields import Fields
from slotwise.core.types import EngineInfo, Json
from slotwise.dialects import body as bodies
from slotwise.dialects import lmi, lmi_styles
from slotwise.dialects.framing import Framing, stream_kind
from slotwise.dialects.openai import chat, completions
from slotwise.dialects.openai.reply import read_common
from slotwise.settings.model import OUTPUT_FORMATS, Settings

_SCHEMAS = ("messages", "prompt", "inputs")
_OF_ROUTE = {"chat": "messages", "completions": "prompt"}
_FORMAT = one_of(*OUTPUT_FORMATS)
_SESSIONS = "stateful sessions are not supported"


def schema_of(incoming: Incoming, body: Json) -> str:
    """Return the name of the field that holds the prompt. DJL never tells the handler the route."""
    if "requestType" in body:
        raise RequestError(f"requestType is refused: {_SESSIONS}", param="requestType")
    if "x-amzn-sagemaker-session-id" in incoming.headers:
        raise RequestError(f"X-Amzn-SageMaker-Session-Id is refused: {_SESSIONS}")
    present = [name for name in _SCHEMAS if body.get(name) is not None]
    if len(present) > 1:
        raise RequestError(f"send {present[0]} or {present[1]}, not both", param=present[1])
    if incoming.route:
        return _OF_ROUTE.get(incoming.route, "inputs")
    if present:
        return present[0]
    if "prompt_embeds" in body:
        return "prompt" if "prompt" in body else "inputs"
    if "input" in body:
        raise RequestError('input is refused: embeddings are not served; did you mean "inputs"?')
    near = [(key, match) for key in list(body)[:32] if (match := nearest(key, _SCHEMAS, 0.7))]
    hint = (
        f"; {show(near[0][0])} should be {near[0][1]}" if near and near[0][0] != near[0][1] else ""
    )
    raise RequestError(f"the body needs inputs, messages or prompt{hint}", param="inputs")


class Router:
    def __init__(self, settings: Settings, info: EngineInfo) -> None:
        self._settings, self._max_logprobs = settings, info.max_logprobs
        self._rolling = rolling = settings.mode == "rolling"
        if rolling:
            self._style = lmi_styles.TGI if settings.tgi_compat else lmi_styles.ROLLING
        elif settings.mode == "async":
            self._style = lmi_styles.ASYNC
        else:
            self._style = lmi_styles.dynamic(info.generation_config)
        named = settings.output_formatter
        self._forced = named if rolling and named in OUTPUT_FORMATS else None

    def decode(self, incoming: Incoming) -> Any:
        return bodies.decode(incoming, self._settings.max_request_bytes)

    def _kind(self, incoming: Incoming, fields: Fields, schema: str, of_mode: str) -> str:
        streams = fields.take("stream", boolean, False)
        forced = fields.take("output_formatter", _FORMAT)
        if incoming.route in ("generate", "generate_stream"):
            streams = incoming.route == "generate_stream"
        elif self._forced and self._forced.endswith("_chat") == (schema == "messages"):
            forced = forced or (self._forced if schema != "prompt" else None)
        if forced:
            kind = str(forced).removesuffix("_chat")
        else:
            kind = (
                stream_kind(self._settings.stream_format, incoming, of_mode) if streams else "json"
            )
        if kind != "json" and self._settings.mode == "dynamic":
            logs.about_request(
                "stream is ignored and the reply is whole: a dynamic batch cannot stream; "
                "use rolling or async mode"
            )
            return "json"
        return kind

    def parse(
        self,
        incoming: Incoming,
        body: Json,
        model: str,
        frame: Callable[[str, bytes], Framing] = Framing,
    ) -> Call:
        schema, fields, request_id = schema_of(incoming, body), Fields(body), body_id(body)
        if schema == "inputs":
            style = lmi_styles.TGI_ROUTE if incoming.route else self._style
            framing = frame(self._kind(incoming, fields, schema, style.stream_kind), style.ending)
            return lmi.parse(fields, style, framing, request_id, self._max_logprobs)
        kind = self._kind(incoming, fields, schema, "sse" if self._rolling else "jsonlines")
        common = read_common(fields, frame(kind, self._style.ending), model, request_id)
        if schema == "prompt":
            return completions.parse(fields, common, self._max_logprobs)
        reasoning_key = "reasoning_content" if self._rolling else "reasoning"
        return chat.parse(fields, common, self._max_logprobs, reasoning_key)

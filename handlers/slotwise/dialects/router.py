"""Tells the schemas apart, and decides whether and how a reply streams."""

from collections.abc import Callable
from typing import Any

from slotwise.admission.call import Call
from slotwise.admission.fields import Fields
from slotwise.common import logs
from slotwise.common.checks import boolean, one_of
from slotwise.common.errors import RequestError, nearest, show
from slotwise.common.types import Json
from slotwise.dialects import body as bodies
from slotwise.dialects import lmi, lmi_styles
from slotwise.dialects.framing import Framing, stream_kind
from slotwise.dialects.openai import chat, completions
from slotwise.dialects.openai.reply import read_common
from slotwise.protocol.dialect import RawRequest
from slotwise.protocol.engine import EngineInfo
from slotwise.service.live import body_id
from slotwise.settings.model import OUTPUT_FORMATS, Settings

_SCHEMAS = ("messages", "prompt", "inputs")
_OF_ROUTE = {"chat": "messages", "completions": "prompt"}
_FORMAT = one_of(*OUTPUT_FORMATS)
_SESSIONS = "stateful sessions are not supported"


def schema_of(raw: RawRequest, body: Json) -> str:
    """Return the name of the field that holds the prompt. DJL never tells the handler the route."""
    if "requestType" in body:
        raise RequestError(f"requestType is refused: {_SESSIONS}", param="requestType")
    if "x-amzn-sagemaker-session-id" in raw.headers:
        raise RequestError(f"X-Amzn-SageMaker-Session-Id is refused: {_SESSIONS}")
    present = [name for name in _SCHEMAS if body.get(name) is not None]
    if len(present) > 1:
        raise RequestError(f"send {present[0]} or {present[1]}, not both", param=present[1])
    if raw.route:
        return _OF_ROUTE.get(raw.route, "inputs")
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

    def decode(self, raw: RawRequest) -> Any:
        return bodies.decode(raw, self._settings.max_request_bytes)

    def _kind(self, raw: RawRequest, fields: Fields, schema: str, of_mode: str) -> str:
        streams = fields.take("stream", boolean, False)
        forced = fields.take("output_formatter", _FORMAT)
        if raw.route in ("generate", "generate_stream"):
            streams = raw.route == "generate_stream"
        elif self._forced and self._forced.endswith("_chat") == (schema == "messages"):
            forced = forced or (self._forced if schema != "prompt" else None)
        if forced:
            kind = str(forced).removesuffix("_chat")
        else:
            kind = stream_kind(self._settings.stream_format, raw, of_mode) if streams else "json"
        if kind != "json" and self._settings.mode == "dynamic":
            logs.about_request(
                "stream is ignored and the reply is whole: a dynamic batch cannot stream; "
                "use rolling or async mode"
            )
            return "json"
        return kind

    def parse(
        self,
        raw: RawRequest,
        body: Json,
        model: str,
        frame: Callable[[str, bytes], Framing] = Framing,
    ) -> Call:
        schema, fields, request_id = schema_of(raw, body), Fields(body), body_id(body)
        if schema == "inputs":
            style = lmi_styles.TGI_ROUTE if raw.route else self._style
            framing = frame(self._kind(raw, fields, schema, style.stream_kind), style.ending)
            return lmi.parse(fields, style, framing, request_id, self._max_logprobs)
        kind = self._kind(raw, fields, schema, "sse" if self._rolling else "jsonlines")
        common = read_common(fields, frame(kind, self._style.ending), model, request_id)
        if schema == "prompt":
            return completions.parse(fields, common, self._max_logprobs)
        reasoning_key = "reasoning_content" if self._rolling else "reasoning"
        return chat.parse(fields, common, self._max_logprobs, reasoning_key)

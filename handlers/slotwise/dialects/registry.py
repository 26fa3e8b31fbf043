"""The list of dialects, and the choice of one for each request."""

import itertools
from collections import abc
from collections.abc import Callable

import orjson

from slotwise.admission.options import OptionChecker
from slotwise.common import logs
from slotwise.common.checks import one_of
from slotwise.common.context import current_request
from slotwise.common.errors import RequestError, nearest, show
from slotwise.common.types import Json
from slotwise.dialects.adapter_choice import SELECTORS
from slotwise.dialects.anthropic.dialect import AnthropicDialect, CountTokensDialect
from slotwise.dialects.base import Dialect, WireRequest
from slotwise.dialects.bedrock import BedrockDialect
from slotwise.dialects.errors import djl_error_body, openai_error, vllm_error
from slotwise.dialects.fields import Fields, body_id
from slotwise.dialects.lmi.dialect import LmiDialect, TgiDialect
from slotwise.dialects.openai.chat import ChatDialect
from slotwise.dialects.openai.completions import CompletionDialect
from slotwise.dialects.options import read_shared_fields
from slotwise.dialects.pooling.lmi import LmiPoolingDialect
from slotwise.dialects.pooling.openai import ClassifyDialect, EmbeddingsDialect
from slotwise.dialects.pooling.rerank import RerankDialect
from slotwise.dialects.pooling.shared import read_pooling_fields
from slotwise.dialects.responses.dialect import ResponsesDialect
from slotwise.dialects.tokenize import DetokenizeDialect, TokenizeDialect
from slotwise.protocol.dialect import Parsed, RawRequest
from slotwise.protocol.engine import EngineInfo
from slotwise.protocol.jobs import PoolJob, TokenizeJob
from slotwise.settings.model import TASKS, Settings
from slotwise.wire import headers
from slotwise.wire.framing import Framing

# Without a route, the first that claims a body gets it.
DIALECTS: list[type[Dialect]] = [
    CountTokensDialect,
    AnthropicDialect,
    ChatDialect,
    BedrockDialect,
    CompletionDialect,
    LmiDialect,
    TgiDialect,
    ResponsesDialect,
    TokenizeDialect,
    DetokenizeDialect,
    EmbeddingsDialect,
    ClassifyDialect,
    RerankDialect,
    LmiPoolingDialect,
]

_ANTHROPICS_ROUTES = (*AnthropicDialect.routes, *CountTokensDialect.routes)
_PROMPT_FIELDS = ("messages", "prompt", "inputs")
_LOCAL = one_of("local")
_NEEDED = {
    "generate": "inputs, messages or prompt",
    "embed": "inputs or input",
    "classify": "inputs or input",
    "rerank": "query and documents, or inputs",
}


def _refuse_ambiguous(body: Json) -> None:
    if "requestType" in body:
        raise RequestError("requestType must be sent in a body of its own", param="requestType")
    present = [name for name in _PROMPT_FIELDS if body.get(name) is not None]
    if len(present) > 1:
        raise RequestError(f"send {present[0]} or {present[1]}, not both", param=present[1])


def _unclaimed(body: Json, task: str) -> RequestError:
    hint = ""
    for key in itertools.islice(body, 32):
        if match := nearest(key, _PROMPT_FIELDS, 0.7):
            hint = f"; {show(key)} should be {match}" if key != match else ""
            break
    return RequestError(f"the body needs {_NEEDED[task]}{hint}", param="inputs")


class DialectRegistry:
    def __init__(self, settings: Settings, info: EngineInfo) -> None:
        self._settings, self._options = settings, OptionChecker(info)
        self._dialects = [dialect(settings, info) for dialect in DIALECTS]
        self._by_route = {path: dialect for dialect in self._dialects for path in dialect.routes}
        self.routes: abc.Sequence[str] = list(self._by_route)

    def follow_route_attribute(self, raw: RawRequest) -> None:
        """SageMaker forwards only /invocations, so a caller names any other route there."""
        route = None if raw.route else headers.route_attribute(raw.headers)
        if route in self._by_route:
            raw.route = route
        elif route not in (None, "/invocations"):
            known = ", ".join(self.routes)
            raise RequestError(f"route={show(route)} is unknown; it may be {known}", 404, "route")

    def request_error_body(
        self, raw: RawRequest, error: RequestError, body_id: str | None
    ) -> bytes:
        """Render a failure that came before the reply's first byte."""
        if raw.route or (self._settings.in_vllm_server and not raw.is_line):
            return self.error_body(raw.route or "", error)
        # Lines and a dynamic batch's members share their headers, so the body must give the id.
        shares_headers = self._settings.reply_style == "dynamic" or raw.is_line
        return djl_error_body(error, body_id if shares_headers else None)

    def error_body(self, path: str, error: RequestError) -> bytes:
        """Render a refusal in the shape that clients of `path` expect."""
        if self._settings.in_vllm_server and path not in _ANTHROPICS_ROUTES:
            return orjson.dumps(vllm_error(error))
        if path in self._by_route:
            return orjson.dumps(self._by_route[path].error(error))
        if path.startswith("/v1/"):
            return orjson.dumps(openai_error(error))
        return djl_error_body(error)

    def dialect_for(self, raw: RawRequest, body: Json) -> Dialect:
        _refuse_ambiguous(body)
        task = self._settings.task
        if raw.route:
            claimants = [self._by_route[raw.route]]
        else:
            claimants = [one for one in self._dialects if one.claims(body, raw.headers)]
        for dialect in claimants:
            if task in dialect.tasks:
                return dialect
        if not claimants:
            raise _unclaimed(body, task)
        needed = next(iter(claimants[0].tasks))
        name = "text-generation" if needed == "generate" else TASKS[needed][0]
        raise RequestError(
            f"this request needs option.task={name}; this endpoint takes {_NEEDED[task]}",
            404 if raw.route else 400,
        )

    def parse(
        self,
        raw: RawRequest,
        body: Json,
        lenient: bool,
        frame: Callable[[str, bytes], Framing] = Framing,
    ) -> Parsed:
        """With `lenient`, a field that nobody knows is logged and not refused."""
        dialect = self.dialect_for(raw, body)
        fields = Fields(body, lenient or self._settings.unknown_parameters == "warn")
        if "prompt_embeds" in fields:  # before they are decoded, which may take a while
            self._options.require("prompt_embeds")
        model = current_request().adapter or self._settings.served_names[0]
        job, renderer = dialect.parse(WireRequest(raw, fields, body_id(body), model, frame))
        fields.drop((*SELECTORS, "model", "request_id"))
        fields.take("adapter_source", _LOCAL)  # LoRAX's field, for where an adapter is kept
        if isinstance(job, PoolJob):
            read_pooling_fields(fields, job)
        elif not isinstance(job, TokenizeJob):
            read_shared_fields(fields, job, self._options)
        if names := fields.names():
            error = fields.unknown(names[0], self._options.honoured)
            if not fields.lenient:
                raise error
            others = f" (and {', '.join(names[1:6])[:200]})" if names[1:] else ""
            logs.about_request(f"ignored: {error.message}{others}")
        return job, renderer

"""Applies Slotwise's hooks and LMI's async formatters. Neither needs djl_python."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import orjson

from slotwise.common import limits, logs
from slotwise.common.checks import anything, boolean
from slotwise.common.context import Caller
from slotwise.common.errors import Refuse, RequestError
from slotwise.common.types import Json
from slotwise.dialects.fields import Fields
from slotwise.dialects.lmi.dialect import LmiDialect
from slotwise.dialects.registry import DialectRegistry
from slotwise.protocol.dialect import Parsed, RawRequest
from slotwise.protocol.engine import Engine
from slotwise.usercode.discovery import Function
from slotwise.usercode.guard import guarded
from slotwise.wire.framing import Framing, spaced

Parse = Callable[[RawRequest, Json, bool], Parsed]


def rewriter(function: Function, **offered: Any) -> Callable[[RawRequest, Any], Any]:
    call = guarded(function, 400)

    def rewrite(_: RawRequest, payload: Any) -> Any:
        body = call(payload, **offered)
        if not isinstance(body, dict):
            kind = type(body).__name__
            raise RequestError(f"model.py must return the request as a dict, not {kind}", 500)
        return as_wire_values(body)

    return rewrite


def identifier(function: Function) -> Callable[[Mapping[str, str]], Caller]:
    """Whatever is not clearly a Caller refuses the request. Its reason goes only to the log."""

    def identify(headers: Mapping[str, str]) -> Caller:
        try:
            return _checked_caller(function(headers))
        except Refuse as refusal:
            raise copy.copy(refusal) from None
        except (Exception, SystemExit) as error:
            logs.about_request("model.py's on_caller hook failed", error)
            raise RequestError("model.py's on_caller hook failed; the log says why", 500) from None

    return identify


def _checked_caller(caller: Any) -> Caller:
    if not isinstance(caller, Caller):
        raise TypeError(f"it must return a slotwise.Caller, not {type(caller).__name__}")
    tenant = None if caller.tenant is None else str(caller.tenant)
    if tenant is not None and not 0 < len(tenant) <= limits.ID_LENGTH:
        raise ValueError(f"Caller.tenant must have 1 to {limits.ID_LENGTH} characters")
    if caller.adapters is None:
        return Caller(tenant)
    names = frozenset(caller.adapters)
    if isinstance(caller.adapters, str) or not all(isinstance(name, str) for name in names):
        raise TypeError("Caller.adapters must be a list of names")
    return Caller(tenant, names)


def as_wire_values(body: Json) -> Json:
    """Hold what user code built to what JSON could have carried, which admission relies on."""
    try:
        options = orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY
        checked: Json = orjson.loads(orjson.dumps(body, option=options))
    except TypeError as error:
        raise RequestError(f"model.py returned a request that is not JSON: {error}", 500) from None
    return checked


def _encode(value: Any) -> bytes:
    try:
        return spaced(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"model.py returned a reply that is not JSON: {error}", 500) from None


def with_reply_hook(dialects: DialectRegistry, function: Function) -> Parse:
    hook = guarded(function, 500)

    class Hooked(Framing):
        def record(self, data: bytes) -> bytes:
            changed = hook(orjson.loads(data))
            return b"" if changed is None else super().record(_encode(changed))

        def whole(self, data: bytes) -> bytes:
            changed = hook(orjson.loads(data))
            if changed is None:
                raise RequestError("model.py's on_reply hook returned None for a whole reply", 500)
            return super().whole(_encode(changed))

    return functools.partial(dialects.parse, frame=Hooked)


class _Response(dict[str, Any]):
    """Reads like vLLM's response models, on engines that have none."""

    def __getattr__(self, name: str) -> Any:
        if name in self:
            return self[name]
        if name in ("tool_calls", "reasoning", "reasoning_content", "prompt_logprobs"):
            return None
        raise AttributeError(name)

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def model_dump(self, **_: Any) -> Any:
        return orjson.loads(orjson.dumps(self))

    def model_dump_json(self, **_: Any) -> str:
        return orjson.dumps(self).decode()


def _response(value: Any) -> Any:
    if isinstance(value, dict):
        return _Response({key: _response(item) for key, item in value.items()})
    return [_response(item) for item in value] if isinstance(value, list) else value


def _as_completion(body: Json) -> Json:
    """Restate an LMI request as LMI's async mode does before its formatters see the reply."""
    fields = Fields(body)
    streams, details = (fields.take(name, boolean, False) for name in ("stream", "details"))
    restated: Json = {"prompt": fields.take("inputs", anything) or ""}
    restated["stream"] = streams
    restated["echo"] = fields.take("return_full_text", boolean, False) and not streams
    if "max_tokens" not in fields:
        restated["max_tokens"] = 30
    if streams or details:
        restated.update(logprobs=1, return_tokens_as_token_ids=True)
    if streams:
        restated["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
    elif fields.take("decoder_input_details", boolean, False) and details:
        restated["prompt_logprobs"] = 1
    for name in fields.names():
        restated[name] = fields.take(name, anything)
    return restated


def with_async_formatter(dialects: DialectRegistry, function: Function, engine: Engine) -> Parse:
    """The formatter gets vLLM's response, or each raw SSE chunk, and its result is final."""
    formatter = guarded(function, 500)

    def as_object(reply: Json) -> Any:
        return engine.response_object(reply) or _response(reply)

    def final(result: Any) -> bytes:
        if hasattr(result, "model_dump_json"):
            result = result.model_dump_json()
        if result is None:
            return b""
        return (result.encode() if isinstance(result, str) else _encode(result)) + b"\n"

    class Formatted(Framing):
        def _framed(self, result: Any) -> bytes:
            data = final(result)
            if self.kind == "sse" and data.strip() and not data.startswith(b"data:"):
                return super().record(data.rstrip(b"\n").replace(b"\n", b"\ndata: "))
            return data

        def record(self, data: bytes) -> bytes:
            return self._framed(formatter(f"data: {data.decode()}\n\n"))

        def done(self) -> bytes:
            return self._framed(formatter("data: [DONE]\n\n"))

        def whole(self, data: bytes) -> bytes:
            return final(formatter(as_object(orjson.loads(data))))

    def parse(raw: RawRequest, body: Json, lenient: bool) -> Parsed:
        if type(dialects.dialect_for(raw, body)) is LmiDialect:
            body = _as_completion(body)
        return dialects.parse(raw, body, lenient, Formatted)

    return parse

"""Writes a reply of Anthropic's Messages."""

import pydantic_core

from slotwise.common.context import current_request
from slotwise.common.errors import RequestError
from slotwise.common.types import Json
from slotwise.dialects.blocks import Block, BlockRenderer
from slotwise.protocol.events import FinishReason, Output
from slotwise.wire.framing import Framing

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
# For each kind of block: the type of its deltas, and the key of their text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def anthropic_error(error: RequestError) -> Json:
    usual = "api_error" if error.status >= 500 else "invalid_request_error"
    inner = {"type": _ERROR_TYPES.get(error.status, usual), "message": error.message}
    return {"type": "error", "error": inner}


def _input(arguments: str) -> object:
    """Of a call that was cut off, keep the complete values, as the SDK does with a stream."""
    try:
        value = pydantic_core.from_json(arguments, allow_partial=True, allow_inf_nan=False)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def _stop(output: Output) -> Json:
    assert output.finished
    if output.finished.reason in (FinishReason.LENGTH, FinishReason.REPETITION):
        return {"stop_reason": "max_tokens", "stop_sequence": None}
    if isinstance(output.finished.matched, str) and not output.tool_calls:
        return {"stop_reason": "stop_sequence", "stop_sequence": output.finished.matched}
    return {"stop_reason": "tool_use" if output.tool_calls else "end_turn", "stop_sequence": None}


def _usage(output: Output) -> Json:
    """Anthropic leaves cached tokens out of `input_tokens`."""
    return {
        "input_tokens": output.prompt.length - output.prompt.cached_tokens,
        "cache_read_input_tokens": output.prompt.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": len(output.ids),
    }


class AnthropicRenderer(BlockRenderer):
    def __init__(
        self, framing: Framing, body_id: str | None, model: str, shows_thinking: bool
    ) -> None:
        super().__init__(framing)
        self._shows_thinking = shows_thinking
        message_id = f"msg_{body_id or current_request().id}"
        self._head = {"id": message_id, "type": "message", "role": "assistant", "model": model}

    def _content(self, block: Block) -> Json:
        if block.call:
            call = {"id": block.call.id or f"toolu_{block.key}", "name": block.call.name}
            return {"type": "tool_use", **call, "input": _input(block.text)}
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        thinking = block.text if self._shows_thinking else ""
        return {"type": "thinking", "thinking": thinking, "signature": ""}

    def began(self, output: Output) -> list[Json]:
        unfinished: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        message = {**self._head, **unfinished, "usage": _usage(output)}
        return [{"type": "message_start", "message": message}]

    def opened(self, block: Block) -> list[Json]:
        content = self._content(block)
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def grew(self, block: Block, text: str) -> list[Json]:
        if block.kind == "reasoning" and not self._shows_thinking:
            return [{"type": "ping"}]
        kind, key = _DELTAS[block.kind]
        delta = {"type": kind, key: text}
        return [{"type": "content_block_delta", "index": block.index, "delta": delta}]

    def closed(self, block: Block, output: Output) -> list[Json]:
        return [{"type": "content_block_stop", "index": block.index}]

    def ended(self, output: Output) -> list[Json]:
        last = {"type": "message_delta", "delta": _stop(output), "usage": _usage(output)}
        return [last, {"type": "message_stop"}]

    def failed(self, error: RequestError) -> list[Json]:
        return [anthropic_error(error)]

    def whole(self, output: Output) -> Json:
        content = list(map(self._content, self.blocks))
        return {**self._head, "content": content, **_stop(output), "usage": _usage(output)}

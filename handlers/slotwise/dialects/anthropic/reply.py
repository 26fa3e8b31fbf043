"""Writes a reply of Anthropic's Messages."""

from dataclasses import dataclass

import pydantic_core

from slotwise.common.context import CURRENT, current_request
from slotwise.common.errors import RequestError
from slotwise.common.types import Json
from slotwise.dialects.blocks import Block, BlockRenderer
from slotwise.protocol.events import Events, FinishReason, Output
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
_NO_STOP: Json = dict.fromkeys(("stop_reason", "stop_sequence", "stop_details", "container"))
_NOT_COUNTED: Json = dict.fromkeys(("cache_creation", "inference_geo", "service_tier"))


@dataclass(frozen=True, slots=True)
class ReplyOptions:
    context_length: int
    shows_thinking: bool
    only_prefills: bool  # an engine must make one token, which the reply leaves out


def anthropic_error(error: RequestError) -> Json:
    usual = "api_error" if error.status >= 500 else "invalid_request_error"
    inner = {"type": _ERROR_TYPES.get(error.status, usual), "message": error.message}
    context = CURRENT.get(None)
    return {"type": "error", "error": inner, "request_id": context.id if context else None}


def _input(arguments: str) -> object:
    """Of a call that was cut off, keep the complete values, as the SDK does with a stream."""
    try:
        value = pydantic_core.from_json(arguments, allow_partial=True, allow_inf_nan=False)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


class AnthropicRenderer(BlockRenderer):
    def __init__(
        self, framing: Framing, body_id: str | None, model: str, options: ReplyOptions
    ) -> None:
        super().__init__(framing)
        self._options = options
        message_id = f"msg_{body_id or current_request().id}"
        self._head = {"id": message_id, "type": "message", "role": "assistant", "model": model}

    def record(self, output: Output, events: Events) -> bytes:
        return super().record(output, () if self._options.only_prefills else events)

    def _stop(self, output: Output) -> Json:
        finished = output.finished
        assert finished
        if self._options.only_prefills or finished.reason is FinishReason.REPETITION:
            reason = "max_tokens"
        elif finished.reason is FinishReason.LENGTH:
            is_full = output.prompt.length + len(output.ids) >= self._options.context_length
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        elif output.tool_calls:
            reason = "tool_use"
        elif isinstance(finished.matched, str):
            return {**_NO_STOP, "stop_reason": "stop_sequence", "stop_sequence": finished.matched}
        else:
            reason = "end_turn"
        return {**_NO_STOP, "stop_reason": reason}

    def _usage(self, output: Output) -> Json:
        """Anthropic leaves cached tokens out of `input_tokens`."""
        is_shown = not self._options.only_prefills
        thinking_tokens = len(output.reasoning_parts) if is_shown else 0
        return {
            "input_tokens": output.prompt.length - output.prompt.cached_tokens,
            "cache_read_input_tokens": output.prompt.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(output.ids) if is_shown else 0,
            "output_tokens_details": {"thinking_tokens": thinking_tokens},
            "server_tool_use": None,
        }

    def _message(self, output: Output, content: list[Json], stop: Json) -> Json:
        usage = {**self._usage(output), **_NOT_COUNTED}
        return {**self._head, "content": content, **stop, "usage": usage}

    def _content(self, block: Block) -> Json:
        if block.call:
            call = {"id": block.call.id or f"toolu_{block.key}", "name": block.call.name}
            caller = {"type": "direct"}
            return {"type": "tool_use", **call, "input": _input(block.text), "caller": caller}
        if block.kind == "text":
            return {"type": "text", "text": block.text, "citations": None}
        thinking = block.text if self._options.shows_thinking else ""
        return {"type": "thinking", "thinking": thinking, "signature": ""}

    def began(self, output: Output) -> list[Json]:
        return [{"type": "message_start", "message": self._message(output, [], _NO_STOP)}]

    def opened(self, block: Block) -> list[Json]:
        content = self._content(block)
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def grew(self, block: Block, text: str) -> list[Json]:
        if block.kind == "reasoning" and not self._options.shows_thinking:
            return [{"type": "ping"}]
        kind, key = _DELTAS[block.kind]
        delta = {"type": kind, key: text}
        return [{"type": "content_block_delta", "index": block.index, "delta": delta}]

    def closed(self, block: Block, output: Output) -> list[Json]:
        return [{"type": "content_block_stop", "index": block.index}]

    def ended(self, output: Output) -> list[Json]:
        last = {"type": "message_delta", "delta": self._stop(output), "usage": self._usage(output)}
        return [last, {"type": "message_stop"}]

    def failed(self, error: RequestError) -> list[Json]:
        return [anthropic_error(error)]

    def whole(self, output: Output) -> Json:
        return self._message(output, list(map(self._content, self.blocks)), self._stop(output))

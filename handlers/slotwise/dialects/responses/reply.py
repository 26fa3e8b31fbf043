"""Writes a Responses reply."""

import itertools
import time

from slotwise.common.context import current_request
from slotwise.common.errors import ErrorKind, RequestError
from slotwise.common.types import Json
from slotwise.dialects.blocks import Block, BlockRenderer
from slotwise.dialects.errors import openai_error
from slotwise.dialects.framing import Framing, compact
from slotwise.protocol.events import FinishReason, Output

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENTS = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}
_CODES = {
    ErrorKind.TOO_LONG: "context_length_exceeded",
    ErrorKind.OVERLOADED: "rate_limit_exceeded",
}


def responses_error(error: RequestError) -> Json:
    return {"error": {**openai_error(error)["error"], "code": _CODES.get(error.kind)}}


def _is_cut_off(output: Output) -> bool:
    return output.finished is not None and output.finished.reason is FinishReason.LENGTH


def _item_id(block: Block) -> str:
    return f"{_ID_PREFIXES[block.kind]}_{block.key}"


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _item(block: Block, status: str) -> Json:
    item = {"id": _item_id(block), "status": status}
    if block.call:
        call = {"call_id": block.call.id or f"call_{block.key}", "name": block.call.name}
        return {"type": "function_call", **item, **call, "arguments": block.text}
    content = [_part(block)] if block.parts else []
    if block.kind == "reasoning":
        return {"type": "reasoning", **item, "summary": [], "content": content}
    return {"type": "message", **item, "role": "assistant", "content": content}


def _about(block: Block, kind: str, **more: object) -> Json:
    event = {"type": kind, "item_id": _item_id(block), "output_index": block.index, **more}
    if not block.call:
        event["content_index"] = 0
    if kind.startswith(_EVENTS["text"]):
        event["logprobs"] = []
    return event


class ResponsesRenderer(BlockRenderer):
    def __init__(self, framing: Framing, body_id: str | None, model: str, echoed: Json) -> None:
        super().__init__(framing)
        self._numbers = itertools.count()
        self._head = {
            "id": f"resp_{body_id or current_request().id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "store": False,
            "error": None,
            "incomplete_details": None,
            **echoed,
        }

    def encode(self, event: Json) -> bytes:
        return compact({**event, "sequence_number": next(self._numbers)})

    def _status(self, block: Block, output: Output) -> str:
        is_last = block is self.blocks[-1] and self.has_ended
        return "incomplete" if is_last and _is_cut_off(output) else "completed"

    def began(self, output: Output) -> list[Json]:
        response: Json = {**self._head, "status": "in_progress", "output": [], "usage": None}
        kinds = ("response.created", "response.in_progress")
        return [{"type": kind, "response": response} for kind in kinds]

    def opened(self, block: Block) -> list[Json]:
        item = _item(block, "in_progress")
        news = [{"type": "response.output_item.added", "output_index": block.index, "item": item}]
        if not block.call:
            news.append(_about(block, "response.content_part.added", part=_part(block)))
        return news

    def grew(self, block: Block, text: str) -> list[Json]:
        return [_about(block, f"{_EVENTS[block.kind]}.delta", delta=text)]

    def closed(self, block: Block, output: Output) -> list[Json]:
        done, item = f"{_EVENTS[block.kind]}.done", _item(block, self._status(block, output))
        if block.call:
            news = [_about(block, done, name=block.call.name, arguments=block.text)]
        else:
            news = [_about(block, done, text=block.text)]
            news.append(_about(block, "response.content_part.done", part=_part(block)))
        return [
            *news,
            {"type": "response.output_item.done", "output_index": block.index, "item": item},
        ]

    def ended(self, output: Output) -> list[Json]:
        response = self.whole(output)
        return [{"type": f"response.{response['status']}", "response": response}]

    def failed(self, error: RequestError) -> Json:
        inner = responses_error(error)["error"]
        return {**inner, "type": "error", "error": inner}  # the SDK raises for the last key

    def whole(self, output: Output) -> Json:
        prompt, generated = output.prompt, len(output.ids)
        response = {**self._head, "status": "completed"}
        if _is_cut_off(output):
            response.update(status="incomplete", incomplete_details={"reason": "max_output_tokens"})
        response["output"] = [_item(block, self._status(block, output)) for block in self.blocks]
        response["usage"] = {
            "input_tokens": prompt.length,
            "input_tokens_details": {
                "cached_tokens": prompt.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": generated,
            # Those that released any reasoning, which leaves out its markers.
            "output_tokens_details": {"reasoning_tokens": len(output.reasoning_parts)},
            "total_tokens": prompt.length + generated,
        }
        return response

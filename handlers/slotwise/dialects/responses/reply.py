"""Writes a Responses reply."""

import functools
import itertools
import time
from collections.abc import Callable

from slotwise.chat.calls import free_text
from slotwise.common.context import current_request
from slotwise.common.errors import RequestError
from slotwise.common.types import Json
from slotwise.dialects.blocks import Block, BlockRenderer
from slotwise.dialects.errors import openai_error
from slotwise.dialects.responses.tools import Offered
from slotwise.protocol.events import FinishReason, Output
from slotwise.wire.framing import Framing, compact

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENTS = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}


def _is_cut_off(output: Output) -> bool:
    return output.finished is not None and output.finished.reason is FinishReason.LENGTH


def _item_id(block: Block) -> str:
    return f"{_ID_PREFIXES[block.kind]}_{block.key}"


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _about(block: Block, kind: str, **more: object) -> Json:
    event = {"type": kind, "item_id": _item_id(block), "output_index": block.index, **more}
    if not block.call:
        event["content_index"] = 0
    if kind.startswith(_EVENTS["text"]):
        event["logprobs"] = []
    return event


class ResponsesRenderer(BlockRenderer):
    def __init__(
        self,
        framing: Framing,
        body_id: str | None,
        echoed: Json,
        sampling: Callable[[], Json],  # it is known only once the request has been admitted
        tools: dict[str, Offered],
    ) -> None:
        super().__init__(framing)
        self._tools, self._sampling = tools, sampling
        self._numbers = itertools.count()
        self._known = {
            "id": f"resp_{body_id or current_request().id}",
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "error": None,
            "incomplete_details": None,
            **echoed,
        }

    @functools.cached_property
    def _head(self) -> Json:
        return {**self._known, **self._sampling()}

    def encode(self, event: Json) -> bytes:
        return compact({**event, "sequence_number": next(self._numbers)})

    def _is_custom(self, block: Block) -> bool:
        offered = self._tools.get(block.call.name) if block.call else None
        return offered is not None and offered.is_custom

    def _item(self, block: Block, status: str) -> Json:
        item = {"id": _item_id(block), "status": status}
        if not block.call:
            content = [_part(block)] if block.parts else []
            if block.kind == "reasoning":
                return {"type": "reasoning", **item, "summary": [], "content": content}
            return {"type": "message", **item, "role": "assistant", "content": content}
        item.update(call_id=block.call.id or f"call_{block.key}", name=block.call.name)
        if (offered := self._tools.get(block.call.name)) and offered.namespace:
            item.update(name=offered.name, namespace=offered.namespace)
        if self._is_custom(block):
            return {"type": "custom_tool_call", **item, "input": free_text(block.text)}
        return {"type": "function_call", **item, "arguments": block.text}

    def _status(self, block: Block, output: Output) -> str:
        is_last = block is self.blocks[-1] and self.has_ended
        return "incomplete" if is_last and _is_cut_off(output) else "completed"

    def began(self, output: Output) -> list[Json]:
        response: Json = {**self._head, "status": "in_progress", "output": [], "usage": None}
        kinds = ("response.created", "response.in_progress")
        return [{"type": kind, "response": response} for kind in kinds]

    def opened(self, block: Block) -> list[Json]:
        item = self._item(block, "in_progress")
        news = [{"type": "response.output_item.added", "output_index": block.index, "item": item}]
        if not block.call:
            news.append(_about(block, "response.content_part.added", part=_part(block)))
        return news

    def grew(self, block: Block, text: str) -> list[Json]:
        if self._is_custom(block):  # its text is known only once its JSON is whole
            return []
        return [_about(block, f"{_EVENTS[block.kind]}.delta", delta=text)]

    def closed(self, block: Block, output: Output) -> list[Json]:
        done, item = f"{_EVENTS[block.kind]}.done", self._item(block, self._status(block, output))
        if self._is_custom(block):
            news = [
                _about(block, "response.custom_tool_call_input.delta", delta=item["input"]),
                _about(block, "response.custom_tool_call_input.done", input=item["input"]),
            ]
        elif block.call:
            news = [_about(block, done, name=item["name"], arguments=block.text)]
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

    def failed(self, error: RequestError) -> list[Json]:
        """Codex shows a failure only from the first event, and the SDK raises only for the last."""
        inner = openai_error(error)["error"]
        usual = "server_error" if error.status >= 500 else "invalid_prompt"
        reason = {"code": inner["code"] or usual, "message": error.message}
        response: Json = {
            **self._head,
            "status": "failed",
            "error": reason,
            "output": [],
            "usage": None,
        }
        return [
            {"type": "response.failed", "response": response},
            {**inner, "type": "error", "error": inner},
        ]

    def whole(self, output: Output) -> Json:
        prompt, generated = output.prompt, len(output.ids)
        response = dict(self._head)
        if _is_cut_off(output):
            response.update(status="incomplete", incomplete_details={"reason": "max_output_tokens"})
        else:
            response.update(status="completed", completed_at=int(time.time()))
        response["output"] = [
            self._item(block, self._status(block, output)) for block in self.blocks
        ]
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

"""Reads the `input` of a Responses request as messages."""

from typing import Any

from slotwise.common import limits
from slotwise.common.checks import list_of, mapping, string, wrong
from slotwise.common.errors import RequestError, show
from slotwise.common.types import Json
from slotwise.dialects.tools import replayed_call, replayed_reasoning
from slotwise.protocol.jobs import MediaPart, Message, Part, TextPart

_ITEMS = list_of(mapping, limits.MESSAGES)
_TEXT_KEYS = {"input_text": "text", "output_text": "text", "text": "text", "refusal": "refusal"}


def _refuse(where: str, kind: Any, supported: str) -> RequestError:
    message = f"{where} has the type {show(kind)}, which is refused: it may be {supported}"
    return RequestError(message, param="input")


def _part(where: str, part: Json) -> Part:
    kind = string(f"{where}.type", part.get("type"))
    if key := _TEXT_KEYS.get(kind):
        return TextPart(string(f"{where}.{key}", part.get(key)))
    if kind != "input_image":
        raise _refuse(where, kind, "input_text, output_text, refusal or input_image")
    if part.get("file_id"):
        raise RequestError(f"{where}.file_id is refused: send image_url", param="input")
    return MediaPart("image", string(f"{where}.image_url", part.get("image_url")), where)


def _content(where: str, value: Any) -> str | list[Part]:
    if isinstance(value, str):
        return value
    if not isinstance(value, list):
        raise wrong(where, "a string or a list of parts", value)
    return [_part(f"{where}[{at}]", part) for at, part in enumerate(_ITEMS(where, value))]


def _reasoning(where: str, item: Json) -> str:
    key = "content" if item.get("content") else "summary"
    parts = _ITEMS(f"{where}.{key}", item.get(key) or [])
    return "\n".join(string(f"{where}.{key}.text", part.get("text")) for part in parts)


def _assistant_turn(messages: list[Message]) -> Message:
    """One turn of the model is several items here, and one message for a chat template."""
    if not messages or messages[-1].role != "assistant":
        messages.append(Message("assistant", None))
    return messages[-1]


def _add_item(messages: list[Message], where: str, item: Json) -> None:
    def text(key: str) -> str:
        return str(string(f"{where}.{key}", item.get(key)))

    kind = item.get("type") or "message"
    if kind == "message":
        role, content = text("role"), _content(f"{where}.content", item.get("content"))
        if role == "assistant" and not _assistant_turn(messages).content:
            messages[-1].content = content
        else:
            messages.append(Message(role, content))
    elif kind == "function_call":
        call = replayed_call(text("call_id"), text("name"), text("arguments"))
        _assistant_turn(messages).extra.setdefault("tool_calls", []).append(call)
    elif kind == "function_call_output":
        content = _content(f"{where}.output", item.get("output"))
        messages.append(Message("tool", content, {"tool_call_id": text("call_id")}))
    elif kind == "reasoning":
        if reasoning := _reasoning(where, item):
            _assistant_turn(messages).extra.setdefault("thoughts", []).append(reasoning)
    else:
        raise _refuse(where, kind, "message, function_call, function_call_output or reasoning")


def read_input(name: str, value: Any) -> list[Message]:
    if isinstance(value, str):
        return [Message("user", value)]
    messages: list[Message] = []
    for index, item in enumerate(_ITEMS(name, value)):
        _add_item(messages, f"{name}[{index}]", item)
    for message in messages:
        message.extra.update(replayed_reasoning("\n".join(message.extra.pop("thoughts", ()))))
    return messages

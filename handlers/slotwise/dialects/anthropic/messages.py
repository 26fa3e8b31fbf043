"""Reads Anthropic's system prompt and messages."""

import json
from typing import Any

from slotwise.common import limits
from slotwise.common.checks import list_of, mapping, string, wrong
from slotwise.common.errors import RequestError, show
from slotwise.common.types import Json
from slotwise.dialects.tools import replayed_call, replayed_reasoning
from slotwise.protocol.jobs import MediaPart, Message, Part, TextPart

_OBJECTS = list_of(mapping, limits.MESSAGES)
# Claude Code puts a header in a system block. It changes with each request, and vLLM drops it too.
_BILLING_HEADER = "x-anthropic-billing-header"


def _blocks(where: str, content: Any) -> list[tuple[str, Json]]:
    """List the blocks, each with what errors call it."""
    if isinstance(content, str):
        return [(where, {"type": "text", "text": content})]
    if not isinstance(content, list):
        raise wrong(where, "a string or a list of blocks", content)
    return [(f"{where}[{index}]", block) for index, block in enumerate(_OBJECTS(where, content))]


def _text(where: str, block: Json, key: str) -> str:
    return str(string(f"{where}.{key}", block.get(key)))


def _part(where: str, block: Json) -> Part:
    kind = block.get("type")
    if kind == "text":
        return TextPart(_text(where, block, "text"))
    if kind not in ("image", "document"):
        raise RequestError(
            f"{where} has the type {show(kind)}, which is refused: a block may be text, image, "
            "document, thinking, tool_use or tool_result",
            param="messages",
        )
    inner = f"{where}.source"
    source = mapping(inner, block.get("source"))
    form = (kind, source.get("type"))
    if form == ("image", "url"):
        return MediaPart("image", _text(inner, source, "url"), where)
    if form == ("image", "base64"):
        media_type = _text(inner, source, "media_type")[:64]
        return MediaPart("image", f"data:{media_type};base64,{_text(inner, source, 'data')}", where)
    if form == ("document", "text"):
        headings = [_text(where, block, key) for key in ("title", "context") if block.get(key)]
        return TextPart("\n".join([*headings, _text(inner, source, "data")]))
    raise RequestError(
        f"{inner} has the type {show(source.get('type'))}, which is refused: "
        "an image may be base64 or url, and a document text",
        param="messages",
    )


def _simplest(parts: list[Part]) -> str | list[Part]:
    return parts[0].text if len(parts) == 1 and isinstance(parts[0], TextPart) else parts


def _result(where: str, block: Json) -> Message:
    parts = [_part(*each) for each in _blocks(f"{where}.content", block.get("content") or [])]
    if block.get("is_error"):
        parts.insert(0, TextPart("The tool failed:"))
    return Message("tool", _simplest(parts), {"tool_call_id": _text(where, block, "tool_use_id")})


def _turn(where: str, given: Json) -> list[Message]:
    """A user's turn gives one message for each tool result, and then one for the rest."""
    role = _text(where, given, "role")
    results, parts, thoughts, calls = [], [], [], []
    for inner, block in _blocks(f"{where}.content", given.get("content")):
        form = (role, block.get("type"))
        if form == ("user", "tool_result"):
            results.append(_result(inner, block))
        elif form == ("assistant", "tool_use"):
            arguments = mapping(f"{inner}.input", block.get("input"))
            call_id, name = _text(inner, block, "id"), _text(inner, block, "name")
            calls.append(replayed_call(call_id, name, json.dumps(arguments, ensure_ascii=False)))
        elif form == ("assistant", "thinking"):
            thoughts.append(_text(inner, block, "thinking"))
        elif form != ("assistant", "redacted_thinking"):  # only Anthropic can read that
            parts.append(_part(inner, block))
    extra = replayed_reasoning("\n".join(thoughts))
    if calls:
        extra["tool_calls"] = calls
    if results and not parts:
        return results
    return [*results, Message(role, _simplest(parts), extra)]


def read_messages(name: str, value: Any) -> list[Message]:
    turns = enumerate(_OBJECTS(name, value))
    return [message for index, turn in turns for message in _turn(f"{name}[{index}]", turn)]


def read_system(name: str, value: Any) -> list[Message]:
    texts = [_text(where, block, "text") for where, block in _blocks(name, value)]
    kept = "\n".join(text for text in texts if not text.startswith(_BILLING_HEADER))
    return [Message("system", kept)] if kept else []

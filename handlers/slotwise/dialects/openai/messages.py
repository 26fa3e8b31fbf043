"""Checks a chat's messages and tools."""

from typing import Any

from slotwise.admission.fields import Fields
from slotwise.common import limits
from slotwise.common.checks import anything, boolean, list_of, mapping, short_string, string, wrong
from slotwise.common.errors import RequestError, show
from slotwise.common.types import Json
from slotwise.protocol.jobs import Conversation

# Arguments of the call that applies a template, which a variable of the same name would replace.
_NOT_VARIABLES = {"chat_template", "tokenize", "messages", "conversation", "tools", "return_dict"}
_OBJECTS = list_of(mapping, limits.LIST_OPTION_ITEMS)


def _part(where: str, part: Any) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    kind = mapping(where, part).get("type")
    if kind not in ("text", "input_text", "output_text", "refusal"):
        raise RequestError(
            f"{where} has the type {show(kind)}, which is refused: "
            "images, audio and files are not supported, only text",
            param="messages",
        )
    text = part.get("refusal" if kind == "refusal" else "text")
    return {"type": "text", "text": string(f"{where}.text", text)}


def _message(where: str, value: Any) -> Json:
    if not isinstance(value, dict):
        raise RequestError(f"{where} must be an object with role and content", param="messages")
    message = {key: item for key, item in value.items() if item is not None}
    role, content = string(f"{where}.role", message.get("role")), message.get("content")
    if isinstance(content, list):
        message["content"] = [_part(f"{where}.content[{i}]", p) for i, p in enumerate(content)]
    elif content is None and role == "assistant":
        message["content"] = None
    elif not isinstance(content, str):
        raise wrong(f"{where}.content", "a string or a list of parts", content)
    if "tool_calls" in message:
        message["tool_calls"] = _OBJECTS(f"{where}.tool_calls", message["tool_calls"])
    return message


def _messages(name: str, value: Any) -> list[Json]:
    if not isinstance(value, list) or not 0 < len(value) <= limits.MESSAGES:
        raise RequestError(f"{name} must be a list of 1 to {limits.MESSAGES} messages", param=name)
    return [_message(f"{name}[{index}]", item) for index, item in enumerate(value)]


def read_chat(fields: Fields) -> Conversation:
    if "chat_template" in fields:
        raise RequestError(
            "chat_template is refused in a request; set option.chat_template", param="chat_template"
        )
    for name in ("functions", "function_call"):
        if name in fields:
            raise RequestError(f"{name} is refused; send tools and tool_choice", param=name)
    if fields.take("modalities", anything, ["text"]) != ["text"] or "audio" in fields:
        raise RequestError("modalities and audio are refused: replies are text", param="modalities")
    variables = fields.take("chat_template_kwargs", mapping, {})
    if reserved := sorted(variables.keys() & _NOT_VARIABLES):
        raise RequestError(
            f"chat_template_kwargs.{reserved[0]} is not the caller's to set",
            param="chat_template_kwargs",
        )
    continues = fields.take("continue_final_message", boolean, False)
    chat = Conversation(
        messages=fields.take("messages", _messages),
        tools=fields.take("tools", _OBJECTS) or None,
        tool_choice=fields.take("tool_choice", anything),
        parallel_tool_calls=fields.take("parallel_tool_calls", boolean, True),
        add_generation_prompt=fields.take("add_generation_prompt", boolean, not continues),
        continue_final_message=continues,
        add_special_tokens=fields.take("add_special_tokens", boolean, False),
        include_reasoning=fields.take("include_reasoning", boolean, True),
        reasoning_effort=fields.take("reasoning_effort", short_string),
        documents=fields.take("documents", _OBJECTS),
        template_kwargs=variables,
    )
    if chat.messages is None:
        raise RequestError("messages is missing", param="messages")
    if continues and chat.add_generation_prompt:
        raise RequestError("continue_final_message and add_generation_prompt cannot both be true")
    if not chat.tools:
        if chat.tool_choice not in (None, "none", "auto"):
            raise RequestError("tool_choice needs tools", param="tool_choice")
        chat.tool_choice = None
    return chat

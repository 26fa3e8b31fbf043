"""Other ways to write a conversation, for a chat template that would drop a part of it.

Each returns a changed copy, or the same conversation if it has nothing to change.
"""

import dataclasses
import json

from slotwise.common.types import Json
from slotwise.protocol.jobs import Conversation, Message, Part, TextPart

_TOOLS_INTRODUCTION = "You can call these tools:"


def _with(chat: Conversation, messages: list[Message]) -> Conversation:
    return dataclasses.replace(chat, messages=messages)


def _with_text(message: Message, before: str = "", after: str = "") -> str | list[Part]:
    if isinstance(message.content, list):
        parts: list[Part] = [TextPart(before), *message.content, TextPart(after)]
        return [part for part in parts if part != TextPart("")]
    return "\n".join(filter(None, (before, message.content, after)))


def _without_calls(message: Message) -> Json:
    return {key: value for key, value in message.extra.items() if key != "tool_calls"}


def one_system_message(chat: Conversation) -> Conversation:
    if all(message.role != "system" for message in chat.messages[1:]):
        return chat
    system = [message for message in chat.messages if message.role == "system"]
    others = [message for message in chat.messages if message.role != "system"]
    text = "\n\n".join(message.text for message in system if message.text)
    media = [part for one in system for part in one.parts if not isinstance(part, TextPart)]
    return _with(chat, [Message("system", [TextPart(text), *media] if media else text), *others])


def system_in_user_message(chat: Conversation) -> Conversation:
    system, *others = one_system_message(chat).messages
    if system.role != "system" or not others or others[0].role != "user":
        return chat
    content = _with_text(others[0], before=system.text)
    if len(system.parts) > 1:
        content = [*system.parts, *others[0].parts]
    return _with(chat, [dataclasses.replace(others[0], content=content), *others[1:]])


def developer_as_system(chat: Conversation) -> Conversation:
    renamed = [
        dataclasses.replace(message, role="system") if message.role == "developer" else message
        for message in chat.messages
    ]
    return one_system_message(_with(chat, renamed))  # as vLLM does


def text_apart_from_calls(chat: Conversation) -> Conversation:
    messages = []
    for message in chat.messages:
        if message.text and "tool_calls" in message.extra:
            messages.append(Message(message.role, message.content, _without_calls(message)))
            message = Message(message.role, None, {"tool_calls": message.extra["tool_calls"]})
        messages.append(message)
    return _with(chat, messages)


def _call_as_text(call: Json) -> str:
    function = call.get("function")
    if not isinstance(function, dict):
        function = call
    name, arguments = json.dumps(function.get("name")), function.get("arguments") or "{}"
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return f'{{"name": {name}, "arguments": {arguments}}}'


def calls_as_text(chat: Conversation) -> Conversation:
    messages = []
    for message in chat.messages:
        if calls := message.extra.get("tool_calls"):
            content = _with_text(message, after="\n".join(map(_call_as_text, calls)))
            message = Message(message.role, content, _without_calls(message))
        messages.append(message)
    return _with(chat, messages)


def results_as_user_text(chat: Conversation) -> Conversation:
    """Neighbouring turns are joined, since such templates often insist that roles alternate."""
    messages: list[Message] = []
    follows_result = False
    for message in chat.messages:
        is_result = message.role == "tool"
        if is_result:
            message = Message("user", _with_text(message, before="The tool returned:"))
        if follows_result and message.role == "user":
            message = Message("user", [*messages.pop().parts, *message.parts])
        messages.append(message)
        follows_result = is_result
    return _with(chat, messages)


def tools_as_text(chat: Conversation) -> Conversation:
    """Describe the tools in the first message."""
    if not chat.may_call or not chat.tools:
        return chat
    lines = [json.dumps(tool["function"], ensure_ascii=False) for tool in chat.tools]
    first, text = chat.messages[0], "\n".join([_TOOLS_INTRODUCTION, *lines])
    is_system = first.role == "system"
    content = _with_text(first, after=text) if is_system else _with_text(first, before=text)
    messages = [dataclasses.replace(first, content=content), *chat.messages[1:]]
    return dataclasses.replace(chat, messages=messages, prints_tools=False)

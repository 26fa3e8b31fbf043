"""Other ways to write a conversation, for a chat template that would drop or move a part of it.

Each returns a changed copy, in which every text keeps its place in the order.
"""

import itertools
import json
from collections.abc import Iterable
from dataclasses import replace

from slotwise.chat.control_tokens import WORD_JOINER
from slotwise.chat.schemas import inlined
from slotwise.protocol.chat import Call, Conversation, Message, Part, Role, TextPart

_TOOLS_INTRODUCTION = "You can call these tools:"
_THINK, END_OF_THINKING = "<think>", "</think>"


def _with(chat: Conversation, messages: Iterable[Message]) -> Conversation:
    return replace(chat, messages=list(messages))


def _with_text(message: Message, before: str = "", after: str = "") -> Message:
    if isinstance(message.content, list):
        parts: list[Part] = [TextPart(before), *message.content, TextPart(after)]
        return replace(message, content=[part for part in parts if part != TextPart("")])
    return replace(message, content="\n".join(filter(None, (before, message.content, after))))


def joined(messages: list[Message], separator: str = "\n\n") -> Message:
    """Make one message of several. It has the role and the name of the first."""
    if len(messages) == 1:
        return messages[0]
    parts = [part for message in messages for part in message.parts]
    content: str | list[Part] = parts
    if all(isinstance(part, TextPart) for part in parts):
        content = separator.join(message.text for message in messages if message.text)
    return replace(
        messages[0],
        content=content,
        calls=tuple(call for message in messages for call in message.calls),
        reasoning="\n".join(message.reasoning for message in messages if message.reasoning),
        extra={key: value for message in messages for key, value in message.extra.items()},
    )


def leading_system_messages(chat: Conversation) -> int:
    roles = (message.role for message in chat.messages)
    return len(list(itertools.takewhile(lambda role: role == Role.SYSTEM, roles)))


def developer_as_system(chat: Conversation) -> Conversation:
    renamed = (
        replace(message, role=Role.SYSTEM) if message.role == Role.DEVELOPER else message
        for message in chat.messages
    )
    return one_leading_system_message(_with(chat, renamed))


def one_leading_system_message(chat: Conversation) -> Conversation:
    count = leading_system_messages(chat)
    if count < 2:
        return chat
    leading = names_as_text(_with(chat, chat.messages[:count])).messages
    return _with(chat, [joined(list(leading)), *chat.messages[count:]])


def late_system_as_user(chat: Conversation) -> Conversation:
    count = leading_system_messages(chat)
    later = [
        replace(message, role=Role.USER) if message.role == Role.SYSTEM else message
        for message in chat.messages[count:]
    ]
    return _with(chat, [*chat.messages[:count], *later])


def system_in_user_message(chat: Conversation) -> Conversation:
    system, *others = one_leading_system_message(chat).messages
    if system.role != Role.SYSTEM:
        return chat
    first = replace(system, role=Role.USER)
    if others and others[0].role == Role.USER and not (first.name or others[0].name):
        first = joined([first, others.pop(0)], "\n")
    return _with(chat, [first, *others])


def turns_joined(chat: Conversation) -> Conversation:
    """Join neighbours of one role, for a template that insists that roles alternate."""
    messages: list[Message] = []
    for role, group in itertools.groupby(chat.messages, lambda message: message.role):
        neighbours = list(group)
        if role == Role.TOOL or len(neighbours) == 1:
            messages += neighbours
        else:
            messages.append(joined(list(names_as_text(_with(chat, neighbours)).messages)))
    return _with(chat, messages)


def names_as_text(chat: Conversation) -> Conversation:
    """A tool's name is left, since the call beside its result has it."""
    messages = []
    for message in chat.messages:
        if message.name and message.role != Role.TOOL:
            message = replace(_with_text(message, before=f"{message.name}:"), name=None)
        messages.append(message)
    return _with(chat, messages)


def text_apart_from_calls(chat: Conversation) -> Conversation:
    messages = []
    for message in chat.messages:
        if message.text and message.calls:
            messages.append(replace(message, calls=()))
            message = Message(message.role, None, message.calls)
        messages.append(message)
    return _with(chat, messages)


def _call_as_text(call: Call) -> str:
    return f'{{"name": {json.dumps(call.name)}, "arguments": {call.arguments or "{}"}}}'


def calls_as_text(chat: Conversation) -> Conversation:
    messages = []
    for message in chat.messages:
        if message.calls:
            text = "\n".join(map(_call_as_text, message.calls))
            message = replace(_with_text(message, after=text), calls=())
        messages.append(message)
    return _with(chat, messages)


def results_as_user_text(chat: Conversation) -> Conversation:
    messages = []
    for message in chat.messages:
        if message.role == Role.TOOL:
            message = Message(Role.USER, _with_text(message, before="The tool returned:").content)
        messages.append(message)
    return turns_joined(_with(chat, messages))


def _in_first_message(chat: Conversation, text: str) -> Conversation:
    first, *others = chat.messages
    if first.role == Role.SYSTEM:
        return _with(chat, [_with_text(first, after=text), *others])
    return _with(chat, [_with_text(first, before=text), *others])


def tools_as_text(chat: Conversation) -> Conversation:
    if not (chat.may_call and chat.prints_tools):
        return chat
    functions = (tool.for_template()["function"] for tool in chat.tools)
    lines = [json.dumps(function, ensure_ascii=False) for function in functions]
    described = _in_first_message(chat, "\n".join([_TOOLS_INTRODUCTION, *lines]))
    return replace(described, prints_tools=False)


def definitions_inlined(chat: Conversation) -> Conversation:
    tools = [
        replace(tool, parameters=tool.parameters and inlined(tool.parameters))
        for tool in chat.tools
    ]
    return replace(chat, tools=tools)


def _quotes_reasoning_markers(message: Message) -> bool:
    """An answer that begins with its reasoning does not: a template is right to take that out."""
    if message.role != Role.ASSISTANT or END_OF_THINKING not in message.text:
        return False
    before, opening, _ = message.text.partition(END_OF_THINKING)[0].partition(_THINK)
    return bool(before.strip()) if opening else bool(message.reasoning)


def reasoning_markers_as_text(chat: Conversation) -> Conversation:
    """Many templates drop all that an earlier answer has before the end of its reasoning."""
    broken = END_OF_THINKING.replace("<", f"<{WORD_JOINER}")
    messages = []
    for message in chat.messages:
        if _quotes_reasoning_markers(message):
            parts = [
                TextPart(part.text.replace(END_OF_THINKING, broken))
                if isinstance(part, TextPart)
                else part
                for part in message.parts
            ]
            message = replace(message, content=parts)
        messages.append(message)
    return _with(chat, messages)


def documents_as_text(chat: Conversation) -> Conversation:
    if not chat.documents:
        return chat
    lines = [json.dumps(document, ensure_ascii=False) for document in chat.documents]
    return replace(_in_first_message(chat, "\n".join(["Documents:", *lines])), documents=())

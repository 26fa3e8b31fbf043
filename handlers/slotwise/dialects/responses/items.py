"""Reads the `input` of a Responses request as messages."""

import json
from collections import abc
from dataclasses import replace
from typing import Annotated, ClassVar, Literal

from pydantic import AliasChoices, Field

from slotwise.common.errors import RequestError
from slotwise.dialects.fields import Fields
from slotwise.dialects.shapes import ByType, Nested, Shape
from slotwise.dialects.tools import MANY, flat_name
from slotwise.protocol.chat import Call, MediaKind, MediaPart, Message, Part, Role, TextPart


class _Text(Shape):
    types = ("input_text", "output_text", "text", "refusal")
    inert = ("annotations", "logprobs", "parsed")

    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class _Image(Shape):
    types = ("input_image",)
    inert = ("detail",)

    file_id: Literal[None] = None  # no files are stored
    image_url: str


_Content = Annotated[str | list[Annotated[_Text | _Image, ByType()]], ByType()]


def _content(where: str, content: _Content) -> str | list[Part]:
    if isinstance(content, str):
        return content
    return [
        TextPart(part.text)
        if isinstance(part, _Text)
        else MediaPart(MediaKind.IMAGE, part.image_url, f"{where}[{index}]")
        for index, part in enumerate(content)
    ]


class _Item(Shape):
    inert: ClassVar[abc.Collection[str]] = (
        *("id", "status", "phase", "caller", "created_by", "parsed_arguments"),
        "encrypted_content",  # only OpenAI can read it
        "internal_chat_message_metadata_passthrough",  # Codex's own ids
    )


class _Message(_Item):
    types = ("message", None)

    role: str
    content: _Content


class _Call(_Item):
    call_id: str
    name: str
    namespace: str | None = None


class _FunctionCall(_Call):
    types = ("function_call",)

    arguments: str


class _CustomCall(_Call):
    types = ("custom_tool_call",)

    input: str

    @property
    def arguments(self) -> str:
        return json.dumps({"input": self.input}, ensure_ascii=False)


class _Output(_Item):
    types = ("function_call_output", "custom_tool_call_output")
    inert = (*_Item.inert, "name", "namespace")  # its call has them

    call_id: str
    output: _Content


class _Thought(Shape):
    text: str


class _Reasoning(_Item):
    types = ("reasoning",)

    content: list[_Thought] | None = None
    summary: list[_Thought] | None = None


_AnyItem = Annotated[_Message | _FunctionCall | _CustomCall | _Output | _Reasoning, ByType()]
_INPUT: Nested[str | list[_AnyItem]] = Nested(
    Annotated[str | Annotated[list[_AnyItem], MANY], ByType()]
)


def _assistant_turn(messages: list[Message]) -> Message:
    """Take the assistant's last message off the list, or begin one.

    One turn of the model is several items here, and one message for a chat template.
    """
    if messages and messages[-1].role == Role.ASSISTANT:
        return messages.pop()
    return Message(Role.ASSISTANT, None)


def _add_item(messages: list[Message], where: str, item: _AnyItem) -> None:
    if isinstance(item, _Message):
        content, last = _content(f"{where}.content", item.content), messages[-1:]
        is_same_turn = item.role == Role.ASSISTANT and last and last[0].role == item.role
        # A template prints a message's text before its calls.
        if is_same_turn and not (last[0].content or last[0].calls):
            messages[-1] = replace(last[0], content=content)
        else:
            messages.append(Message(item.role, content))
    elif isinstance(item, _Output):
        content = _content(f"{where}.output", item.output)
        messages.append(Message(Role.TOOL, content, call_id=item.call_id))
    elif isinstance(item, _Reasoning):
        if thoughts := [thought.text for thought in item.content or item.summary or ()]:
            turn = _assistant_turn(messages)
            reasoning = "\n".join(filter(None, (turn.reasoning, *thoughts)))
            messages.append(replace(turn, reasoning=reasoning))
    else:
        call = Call(item.call_id, flat_name(item.namespace, item.name), item.arguments)
        turn = _assistant_turn(messages)
        messages.append(replace(turn, calls=(*turn.calls, call)))


def read_input(fields: Fields) -> list[Message]:
    items = _INPUT.take(fields, "input", may_be_text=True)
    if isinstance(items, str):
        return [Message(Role.USER, items)]
    messages: list[Message] = []
    for index, item in enumerate(items or ()):
        _add_item(messages, f"input[{index}]", item)
    if not messages:
        raise RequestError("input is missing or empty", param="input")
    return messages

"""Renders a conversation with the Harmony library, which never reads text as a control token."""

import datetime
from collections.abc import Iterator
from typing import NamedTuple

import openai_harmony as harmony

from slotwise.chat.harmony.chunks import check_words, chunks
from slotwise.chat.harmony.parser import ANSWER_HEADER
from slotwise.chat.schemas import inlined
from slotwise.common.checks import one_of, string
from slotwise.common.errors import RequestError, UnrenderableError, show
from slotwise.common.turns import give_way
from slotwise.protocol.chat import Call, Conversation, Message, Role, Tool

_INSTRUCTING = (Role.SYSTEM, Role.DEVELOPER)
# The model has three efforts, and always reasons. Clients know more.
_EFFORTS = {
    **dict.fromkeys(("none", "minimal", "low"), harmony.ReasoningEffort.LOW),
    "medium": harmony.ReasoningEffort.MEDIUM,
    **dict.fromkeys(("high", "xhigh", "max"), harmony.ReasoningEffort.HIGH),
}
_EFFORT = one_of(*_EFFORTS)
_PLACE = "PLACE_OF_THE_TEXT"


class _Turn(NamedTuple):
    """The library renders a message around a placeholder, and the text then takes its place."""

    message: harmony.Message
    text: str | None = None


def _system(chat: Conversation) -> _Turn:
    variables = chat.template_variables
    usual = "low" if variables.get("enable_thinking") is False else "medium"
    effort = _EFFORT("reasoning_effort", variables.get("reasoning_effort") or usual)
    content = harmony.SystemContent(
        reasoning_effort=_EFFORTS[effort], conversation_start_date=datetime.date.today().isoformat()
    )
    identity = None
    if given := variables.get("model_identity"):
        content.model_identity, identity = _PLACE, string("model_identity", given)
    return _Turn(harmony.Message.from_role_and_content(harmony.Role.SYSTEM, content), identity)


def _developer(instructions: str, tools: list[harmony.ToolDescription]) -> _Turn:
    content = harmony.DeveloperContent(instructions=_PLACE if instructions else None)
    if tools:
        content = content.with_function_tools(tools)
    message = harmony.Message.from_role_and_content(harmony.Role.DEVELOPER, content)
    return _Turn(message, instructions or None)


def _described(tool: Tool) -> harmony.ToolDescription:
    """The library prints only `any` for a reference, and for a schema that names no type."""
    parameters = tool.parameters and {"type": "object", **inlined(tool.parameters)}
    return harmony.ToolDescription.new(tool.name, tool.description or "", parameters)


def _said(role: str, text: str, name: str | None = None, **header: str) -> _Turn:
    check_words("messages", name)
    author = harmony.Author(role=harmony.Role(role), name=name)
    content: list[harmony.Content] = [harmony.TextContent(text=_PLACE)]
    return _Turn(harmony.Message(author=author, content=content, **header), text)


def _is_answer(message: Message) -> bool:
    return message.role == Role.ASSISTANT and bool(message.text) and not message.calls


def _called(result: Message, waiting: list[Call]) -> str:
    """Return the name of the tool that gave a result. Results come in their calls' order."""
    return waiting.pop(0).name if waiting else result.name or "unknown"


def _turns(messages: list[Message]) -> Iterator[_Turn | Call]:
    # The model was trained to see only the reasoning that has come since its last answer.
    answers = (index for index, message in enumerate(messages) if _is_answer(message))
    last_answer = max(answers, default=-1)
    waiting: list[Call] = []
    previous_role = ""
    for index, message in enumerate(messages):
        if message.role in _INSTRUCTING:
            yield _developer(message.text, [])
        elif message.role == Role.USER:
            yield _said("user", message.text, message.name)
        elif message.role == Role.TOOL:
            name = f"functions.{_called(message, waiting)}"
            yield _said("tool", message.text, name, channel="commentary", recipient="assistant")
        elif message.role == Role.ASSISTANT:
            if message.reasoning and index > last_answer:
                yield _said("assistant", message.reasoning, channel="analysis")
            if message.text:
                channel = "commentary" if message.calls else "final"
                yield _said("assistant", message.text, channel=channel)
            if previous_role != Role.ASSISTANT:
                waiting.clear()
            waiting += message.calls
            yield from message.calls
        else:
            problem = f"messages has the role {show(message.role)}, which GPT-OSS does not know"
            raise RequestError(problem, param="messages")
        previous_role = message.role


class HarmonyPrompts:
    def __init__(self) -> None:
        self._encoding = harmony.load_harmony_encoding(harmony.HarmonyEncodingName.HARMONY_GPT_OSS)
        (self._body_marker,) = self.markup("<|message|>")

    def markup(self, text: str) -> list[int]:
        return list(self._encoding.encode(text, allowed_special="all"))

    def text(self, text: str) -> list[int]:
        ids: list[int] = []
        for chunk in chunks(text):
            give_way()
            ids += self._encoding.encode(chunk, disallowed_special=())
        return ids

    def _turn(self, turn: _Turn, options: harmony.RenderOptions) -> list[int]:
        ids: list[int] = self._encoding.render(turn.message, options)
        if turn.text is None:
            return ids
        start = ids.index(self._body_marker) + 1
        body = self._encoding.decode(ids[start:-1]).replace(_PLACE, turn.text, 1)
        return [*ids[:start], *self.text(body), ids[-1]]

    def _call(self, call: Call) -> list[int]:
        """Releases of the library differ in this header. This is the one that vLLM keeps to."""
        return [
            *self.markup("<|start|>"),
            *self.text(f"assistant to=functions.{call.name}"),
            *self.markup("<|channel|>commentary json<|message|>"),
            *self.text(call.arguments),
            *self.markup("<|call|>"),
        ]

    def render(self, chat: Conversation) -> list[int]:
        if chat.media or chat.documents:
            name = "messages" if chat.media else "documents"
            raise RequestError(
                f"{name} is refused: GPT-OSS reads only messages of text", param=name
            )
        try:
            return self._render(chat)
        except (RuntimeError, ValueError) as error:
            raise UnrenderableError(error, "the Harmony library") from None

    def _render(self, chat: Conversation) -> list[int]:
        messages, instructions = list(chat.messages), ""
        begun = messages.pop() if chat.continue_final_message else None
        if begun and begun.role != Role.ASSISTANT:
            problem = "continue_final_message needs a final message from the assistant"
            raise RequestError(problem, param="continue_final_message")
        if messages and messages[0].role in _INSTRUCTING:
            instructions = messages.pop(0).text
        check_words("tools", [tool.for_template() for tool in chat.tools])
        tools = list(map(_described, chat.tools))
        preamble = [_system(chat)]
        if instructions or tools:
            preamble.append(_developer(instructions, tools))
        options = harmony.RenderOptions(conversation_has_function_tools=bool(tools))
        ids: list[int] = []
        for turn in (*preamble, *_turns(messages)):
            give_way()
            ids += self._call(turn) if isinstance(turn, Call) else self._turn(turn, options)
        if begun:
            ids += self.markup(ANSWER_HEADER)
            ids += self.text(begun.text)
        elif chat.add_generation_prompt:
            ids += self.markup("<|start|>assistant")
        return ids

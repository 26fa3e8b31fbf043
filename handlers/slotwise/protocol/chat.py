"""A conversation, whichever API it came in, and what reads the model's reply to it."""

from collections import abc
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from slotwise.common.types import Json, StrEnum
from slotwise.protocol.events import ReasoningDelta, TextDelta, ToolArgumentsDelta, ToolCallStart


class Role(StrEnum):
    """The roles that Slotwise treats specially. A template may know others."""

    SYSTEM = "system"
    DEVELOPER = "developer"
    USER = "user"
    ASSISTANT = "assistant"
    TOOL = "tool"


class MediaKind(StrEnum):
    IMAGE = "image"
    AUDIO = "audio"
    VIDEO = "video"


class ToolChoice(StrEnum):
    AUTO = "auto"
    NONE = "none"
    REQUIRED = "required"
    NAMED = "named"


@dataclass(frozen=True, slots=True)
class TextPart:
    text: str


@dataclass(slots=True)
class MediaPart:
    """A picture, a sound or a video. It is fetched first, and then admission decodes it."""

    kind: MediaKind
    url: str
    where: str  # what errors call it, such as messages[0].content[1]
    data: bytes = b""
    content_type: str = ""
    image: Any = None  # Pillow's, upright and in RGB


Part = TextPart | MediaPart


@dataclass(frozen=True, slots=True)
class Grammar:
    syntax: Literal["lark", "regex"]
    definition: str


@dataclass(frozen=True, slots=True)
class Tool:
    """A function that the caller runs when the model asks for it."""

    name: str
    description: str | None = None
    parameters: Json | None = None  # a JSON schema
    strict: bool | None = None
    defer_loading: bool | None = None
    grammar: Grammar | None = None  # what its only argument, the text `input`, must follow

    def for_template(self) -> Json:
        """Templates print this as JSON, so it has vLLM's keys in vLLM's order."""
        function = {"name": self.name, "description": self.description}
        flags = {"strict": self.strict, "defer_loading": self.defer_loading}
        given = {key: flag for key, flag in flags.items() if flag is not None}
        return {
            "type": "function",
            "function": {**function, "parameters": self.parameters, **given},
        }


@dataclass(frozen=True, slots=True)
class Call:
    """A whole tool call: one that a caller sends back, or one that a parser has read."""

    id: str | None
    name: str
    arguments: str  # JSON text

    def for_template(self) -> Json:
        function = {"arguments": self.arguments, "name": self.name}
        named = {} if self.id is None else {"id": self.id}
        return {**named, "function": function, "type": "function"}


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    content: str | list[Part] | None
    calls: tuple[Call, ...] = ()
    call_id: str | None = None  # the call that a tool's message answers
    name: str | None = None
    reasoning: str = ""
    extra: Json = field(default_factory=dict)  # keys that only some templates know

    def for_template(self) -> Json:
        """Return the message in the form that transformers and vLLM give to chat templates."""
        message: Json = {"role": str(self.role), "content": self.content, **self.extra}
        if isinstance(self.content, list):
            message["content"] = [
                {"type": "text", "text": part.text}
                if isinstance(part, TextPart)
                else {"type": str(part.kind)}
                for part in self.content
            ]
        if self.calls:
            message["tool_calls"] = [call.for_template() for call in self.calls]
        if self.reasoning:  # templates read it under either name
            message["reasoning"] = message["reasoning_content"] = self.reasoning
        if self.call_id is not None:
            message["tool_call_id"] = self.call_id
        if self.name:
            message["name"] = self.name
        return message

    @property
    def parts(self) -> list[Part]:
        if isinstance(self.content, list):
            return self.content
        return [TextPart(self.content)] if self.content else []

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "\n".join(part.text for part in self.content if isinstance(part, TextPart))
        return self.content or ""


@dataclass(frozen=True, slots=True)
class OwnTemplate:
    """The chat template that an adapter was trained with."""

    source: str  # empty if only its special tokens differ from the base model's
    is_trusted: bool  # the operator put it there. Any other is run in a process of its own
    special_tokens: tuple[tuple[str, str], ...] = ()  # such as ("eos_token", "<|im_end|>")


@dataclass(frozen=True, slots=True)
class Conversation:
    """The messages of a chat, and how to render them into a prompt."""

    messages: abc.Sequence[Message]
    streams: bool = False
    tools: abc.Sequence[Tool] = ()
    tool_choice: ToolChoice = ToolChoice.AUTO
    named_tool: str | None = None
    excluded_tools: frozenset[str] = frozenset()  # the caller has them, but does not allow them now
    prints_tools: bool = True  # false once a message describes them, in the template's place
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    drops_old_turns: bool = False  # if it does not fit the context
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None  # in tokens
    documents: abc.Sequence[Json] = ()
    template_kwargs: Json = field(default_factory=dict)
    template: OwnTemplate | None = None  # replaces the model's

    @property
    def may_call(self) -> bool:
        return bool(self.tools) and self.tool_choice is not ToolChoice.NONE

    @property
    def must_call(self) -> bool:
        return self.tool_choice in (ToolChoice.REQUIRED, ToolChoice.NAMED)

    @property
    def media(self) -> list[MediaPart]:
        lists = (each.content for each in self.messages if isinstance(each.content, list))
        return [part for parts in lists for part in parts if isinstance(part, MediaPart)]

    @property
    def template_variables(self) -> Json:
        variables = dict(self.template_kwargs)
        if self.reasoning_effort:
            variables["reasoning_effort"] = self.reasoning_effort
            variables.setdefault("enable_thinking", self.reasoning_effort != "none")
        return variables


@dataclass(frozen=True, slots=True)
class CallsEnd:
    """The model has closed what it began as one or more calls, or has ended inside them."""

    text: str  # as the model wrote it, with its markers
    calls: abc.Sequence[Call]  # what that text gives when it is read whole; empty if it is broken


# What a parser has found. A call's start and arguments are provisional until its CallsEnd.
Piece = ReasoningDelta | TextDelta | ToolCallStart | ToolArgumentsDelta | CallsEnd


class ChatParser(Protocol):
    """Splits one sequence into reasoning, text and tool calls, token by token."""

    trims: bool  # blanks around the reasoning and the text are part of the format

    def feed(self, text: str, token_ids: list[int], is_last: bool) -> list[Piece]:
        """Return what the newest token released. With the last token, nothing may stay held."""


PrintChat = Callable[[Conversation], str]

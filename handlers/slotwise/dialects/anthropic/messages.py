"""Reads Anthropic's system prompt, messages and tools."""

import itertools
import json
import re
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field, model_validator

from slotwise.common.errors import RequestError, show
from slotwise.common.types import Json
from slotwise.dialects.fields import Fields
from slotwise.dialects.shapes import ByType, Nested, Shape
from slotwise.dialects.tools import MANY, OBJECTS, Effort, Function
from slotwise.protocol.chat import Call, MediaKind, MediaPart, Message, Part, Role, TextPart, Tool

# Claude Code begins a system block with this line. It changes with each request, so it would
# defeat the prefix cache.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
# The types of the tools that Anthropic's own servers run. The model is not told of them.
_HOSTED = (
    "web_search",
    "web_fetch",
    "code_execution",
    "tool_search_tool",
    "advisor",
    "mcp_toolset",
)


class _Text(Shape):
    types = ("text",)
    inert = ("citations", "parsed_output")

    text: str

    def part(self, where: str) -> Part:
        return TextPart(self.text)


class _UrlSource(Shape):
    types = ("url",)

    url: str


class _Base64Source(Shape):
    types = ("base64",)

    media_type: str
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type[:64]};base64,{self.data}"


class _Image(Shape):
    types = ("image",)

    source: Annotated[_UrlSource | _Base64Source, ByType()]

    def part(self, where: str) -> Part:
        return MediaPart(MediaKind.IMAGE, self.source.url, where)


class _TextSource(Shape):
    types = ("text",)
    inert = ("media_type",)

    data: str


class _Citations(Shape):
    enabled: Literal[False] | None = None


class _Document(Shape):
    types = ("document",)

    source: Annotated[_TextSource, ByType()]
    title: str | None = None
    context: str | None = None
    citations: _Citations | None = None

    def part(self, where: str) -> Part:
        return TextPart("\n".join([*filter(None, (self.title, self.context)), self.source.data]))


class _ToolReference(Shape):
    """What a tool search found. Every tool is in the prompt already, so its name is enough."""

    types = ("tool_reference",)

    tool_name: str

    def part(self, where: str) -> Part:
        return TextPart(f"The tool {self.tool_name} is available.")


_InResult = Annotated[_Text | _Image | _Document | _ToolReference, ByType()]


class _ToolResult(Shape):
    types = ("tool_result",)
    inert = ("toolset_name",)

    tool_use_id: str
    content: Annotated[str | list[_InResult], ByType()] | None = None
    is_error: bool | None = None

    def message(self, where: str) -> Message:
        parts: list[Part] = [TextPart("The tool failed:")] if self.is_error else []
        if isinstance(self.content, list):
            parts += [each.part(f"{where}.content[{at}]") for at, each in enumerate(self.content)]
        elif self.content:
            parts.append(TextPart(self.content))
        return Message(Role.TOOL, _simplest(parts), call_id=self.tool_use_id)


class _ToolUse(Shape):
    types = ("tool_use",)
    inert = ("caller", "toolset_name")

    id: str
    name: str
    input: Json


class _Thinking(Shape):
    types = ("thinking", "redacted_thinking")
    inert = ("signature", "data")  # only Anthropic can read these

    thinking: str = ""


_Block = Annotated[_Text | _Image | _Document | _Thinking | _ToolUse | _ToolResult, ByType()]


class _TurnConfig(Shape):
    effort: Effort | None = None


class _Turn(Shape):
    inert = ("id", "model", "stop_reason", "stop_sequence", "usage")  # of a reply that is sent back

    role: str
    content: Annotated[str | Annotated[list[_Block], MANY], ByType()] | None = None
    # Only a system message may have these.
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: _TurnConfig | None = None

    @property
    def effort(self) -> str | None:
        return self.output_config.effort if self.output_config else None

    @model_validator(mode="after")
    def _check_role(self) -> "_Turn":
        if self.role != Role.SYSTEM and (self.clear_at or self.output_config):
            raise ValueError("only a system message may have clear_at or output_config")
        if self.content is None and not self.effort:
            raise ValueError("its content is missing")
        return self


def _simplest(parts: list[Part]) -> str | list[Part]:
    return parts[0].text if len(parts) == 1 and isinstance(parts[0], TextPart) else parts


def _misplaced(where: str, block: Shape, role: str) -> RequestError:
    message = f"{where} has the type {show(block.type)}, which the role {show(role)} cannot have"
    return RequestError(message, param="messages")


def _assistant_messages(blocks: list[tuple[str, _Block]]) -> list[Message]:
    """A template prints reasoning, then text, then calls, so another order needs more messages."""
    messages = [Message(Role.ASSISTANT, [])]
    for where, block in blocks:
        last = messages[-1]
        if isinstance(block, _ToolResult):
            raise _misplaced(where, block, Role.ASSISTANT)
        if isinstance(block, _ToolUse):
            call = Call(block.id, block.name, json.dumps(block.input, ensure_ascii=False))
            messages[-1] = replace(last, calls=(*last.calls, call))
        elif isinstance(block, _Thinking):
            reasoning = "\n".join(filter(None, (last.reasoning, block.thinking)))
            messages[-1] = replace(last, reasoning=reasoning)
        elif last.calls:
            if not isinstance(block, _Text) or block.text.strip():
                messages.append(Message(Role.ASSISTANT, [block.part(where)]))
        elif isinstance(block, _Text) and last.parts and isinstance(last.parts[-1], TextPart):
            last.parts[-1] = TextPart(last.parts[-1].text + block.text)  # it was one text
        else:
            last.parts.append(block.part(where))
    return [replace(message, content=_simplest(message.parts)) for message in messages]


def _other_messages(role: str, blocks: list[tuple[str, _Block]]) -> list[Message]:
    """A user's turn gives one message for each tool result, and then one for the rest."""
    results, parts = [], []
    for where, block in blocks:
        if isinstance(block, _ToolResult) and role == Role.USER:
            results.append(block.message(where))
        elif isinstance(block, _Text | _Image | _Document):
            parts.append(block.part(where))
        else:
            raise _misplaced(where, block, role)
    if results and not parts:
        return results
    return [*results, Message(role, _simplest(parts))]


_TURNS: Nested[list[_Turn]] = Nested(Annotated[list[_Turn], MANY])
_SYSTEM: Nested[str | list[_Text]] = Nested(
    Annotated[str | list[Annotated[_Text, ByType()]], ByType()]
)


def _shown(turns: list[_Turn]) -> list[tuple[int, _Turn]]:
    """Leave out the system messages that have expired, or that only set the effort."""
    last_user = max((at for at, turn in enumerate(turns) if turn.role == Role.USER), default=0)
    return [
        (at, turn)
        for at, turn in enumerate(turns)
        if turn.content or not turn.effort
        if turn.clear_at != "next_user_message" or at >= last_user
    ]


def read_messages(fields: Fields) -> tuple[list[Message], str | None]:
    """Also return the latest effort that a message sets.

    Neighbouring turns of one role are one turn, as Anthropic defines.
    """
    turns = _TURNS.take(fields, "messages") or []
    shown = _shown(turns)
    if not shown:
        raise RequestError("messages is missing or empty", param="messages")
    messages = _read_system(fields)
    for role, neighbours in itertools.groupby(shown, lambda each: each[1].role):
        blocks: list[tuple[str, _Block]] = []
        for index, turn in neighbours:
            where = f"messages[{index}].content"
            if isinstance(turn.content, str):
                blocks.append((where, _Text(text=turn.content)))
            else:
                blocks += [(f"{where}[{at}]", block) for at, block in enumerate(turn.content or ())]
        if role == Role.ASSISTANT:
            messages += _assistant_messages(blocks)
        else:
            messages += _other_messages(role, blocks)
    return messages, next((turn.effort for turn in reversed(turns) if turn.effort), None)


def _read_system(fields: Fields) -> list[Message]:
    system = _SYSTEM.take(fields, "system", may_be_text=True) or ""
    texts = [system] if isinstance(system, str) else [block.text for block in system]
    kept = "\n".join(filter(None, (_BILLING_HEADER.sub("", text) for text in texts)))
    return [Message(Role.SYSTEM, kept)] if kept else []


class _Tool(Function):
    types = ("custom", None)

    parameters: Json | None = Field(None, alias="input_schema")
    input_examples: list[Json] | None = None

    def tool(self) -> Tool:
        lines = [self.description] if self.description else []
        for example in self.input_examples or ():
            lines.append(f"Example: {json.dumps(example, ensure_ascii=False)}")
        return replace(super().tool(), description="\n".join(lines) or self.description)


_TOOL: Nested[_Tool] = Nested(Annotated[_Tool, ByType()])


def read_tools(fields: Fields) -> list[Tool]:
    return [
        _TOOL.check(f"tools[{index}]", tool, fields.lenient).tool()
        for index, tool in enumerate(OBJECTS.take(fields, "tools") or ())
        if not str(tool.get("type")).startswith(_HOSTED)
    ]

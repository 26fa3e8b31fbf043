"""What the three chat APIs share about tools and the choice among them."""

from collections import abc
from dataclasses import replace
from typing import Annotated, Literal, TypeVar

from pydantic import AliasChoices, AliasPath, Field

from slotwise.common import limits
from slotwise.common.checks import anything, one_of, structure
from slotwise.common.errors import RequestError, show
from slotwise.common.types import Json
from slotwise.dialects.fields import Fields
from slotwise.dialects.shapes import ByType, Nested, Shape
from slotwise.protocol.chat import Conversation, Tool, ToolChoice

Name = Annotated[str, Field(min_length=1)]
FEW = Field(max_length=limits.LIST_OPTION_ITEMS)
MANY = Field(max_length=limits.MESSAGES)
Effort = Annotated[str, Field(max_length=limits.ID_LENGTH)]
OBJECTS: Nested[list[Json]] = Nested(Annotated[list[Json], FEW])
_MODES = one_of("auto", "none", "required")
_Tool = TypeVar("_Tool")


class Function(Shape):
    types = ("function", None)
    inert = ("allowed_callers", "eager_input_streaming", "output_schema")

    name: Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict, self.defer_loading)


def add_tool(by_name: dict[str, _Tool], name: str, tool: _Tool) -> None:
    """The same tool may be sent twice, but two different ones may not share a name."""
    if by_name.setdefault(name, tool) != tool:
        raise RequestError(f"tools has two named {show(name)}", param="tools")


def with_tool_choice(chat: Conversation, mode: ToolChoice, name: str | None = None) -> Conversation:
    if not chat.tools:
        if mode not in (ToolChoice.AUTO, ToolChoice.NONE):
            message = "tool_choice needs tools that the caller runs; hosted tools are never called"
            raise RequestError(message, param="tool_choice")
        return chat
    by_name: dict[str, Tool] = {}
    for tool in chat.tools:
        add_tool(by_name, tool.name, tool)
    if mode is ToolChoice.NAMED:
        return replace(chat, tool_choice=mode, named_tool=_known(chat.tools, name))
    return replace(chat, tool_choice=mode)


def _known(tools: abc.Sequence[Tool], name: str | None) -> str:
    if not any(tool.name == name for tool in tools):
        message = f"tool_choice names {show(name)}, which is not among the tools"
        raise RequestError(message, param="tool_choice")
    return str(name)


def flat_name(namespace: str | None, name: str) -> str:
    """Chat templates know no groups of tools, so the model sees the group in the tool's name."""
    return f"{namespace}__{name}" if namespace else name


def _nested_or_not(outer: str, key: str) -> AliasChoices:
    """Chat completions nest what Responses has at the top of the object. Both forms are read."""
    return AliasChoices(AliasPath(outer, key), key)


class _Named(Shape):
    types = ("function", "custom", None)
    inert = ("function",)

    name: str = Field(validation_alias=_nested_or_not("function", "name"))
    namespace: str | None = None


class _Allowed(Shape):
    types = ("allowed_tools",)
    inert = ("allowed_tools",)

    mode: Literal["auto", "none", "required"] = Field(
        "auto", validation_alias=_nested_or_not("allowed_tools", "mode")
    )
    tools: Annotated[list[Annotated[_Named, ByType()]], FEW] = Field(
        validation_alias=_nested_or_not("allowed_tools", "tools")
    )


_CHOICE: Nested[_Named | _Allowed] = Nested(Annotated[_Named | _Allowed, ByType()])


def with_openai_choice(chat: Conversation, fields: Fields) -> tuple[Conversation, object]:
    """Also return the choice as it was sent."""
    sent = structure(fields.take("tool_choice", anything, "auto"))
    if not isinstance(sent, dict):
        return with_tool_choice(chat, ToolChoice(_MODES("tool_choice", sent))), sent
    choice = _CHOICE.check("tool_choice", sent, fields.lenient)
    if isinstance(choice, _Named):
        name = flat_name(choice.namespace, choice.name)
        return with_tool_choice(chat, ToolChoice.NAMED, name), sent
    names = {_known(chat.tools, flat_name(each.namespace, each.name)) for each in choice.tools}
    allowed = [tool for tool in chat.tools if tool.name in names]
    excluded = frozenset(tool.name for tool in chat.tools) - names
    chat = replace(chat, tools=allowed, excluded_tools=excluded)
    return with_tool_choice(chat, ToolChoice(choice.mode)), sent

"""Reads the tools of a Responses request as plain functions, which is all that templates know."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

from slotwise.common.types import Json
from slotwise.dialects.fields import Fields
from slotwise.dialects.shapes import ByType, Nested, Shape
from slotwise.dialects.tools import FEW, OBJECTS, Function, Name, add_tool, flat_name
from slotwise.protocol.chat import Grammar, Tool

# The types of the tools that OpenAI's own servers run. The model is not told of them.
_HOSTED = (
    "web_search",
    "file_search",
    "code_interpreter",
    "image_generation",
    "mcp",
    "tool_search",
)


class _AnyText(Shape):
    types = ("text",)


class _Grammar(Shape):
    types = ("grammar",)

    syntax: Literal["lark", "regex"]
    definition: Name


class _Custom(Shape):
    """A tool that takes free text. The model sees a function with one string argument."""

    types = ("custom",)
    inert = ("allowed_callers",)

    name: Name
    description: str | None = None
    format: Annotated[_AnyText | _Grammar, ByType()] | None = None
    defer_loading: bool | None = None

    def tool(self) -> Tool:
        text: Json = {"type": "string"}
        grammar = None
        if isinstance(self.format, _Grammar):
            grammar = Grammar(self.format.syntax, self.format.definition)
            text["description"] = (
                f"It must follow this {grammar.syntax} grammar:\n{grammar.definition}"
            )
        schema = {
            "type": "object",
            "properties": {"input": text},
            "required": ["input"],
            "additionalProperties": False,
        }
        return Tool(self.name, self.description, schema, True, self.defer_loading, grammar)


class _Namespace(Shape):
    types = ("namespace",)

    name: Name
    description: str | None = None
    tools: Annotated[list[Annotated[Function | _Custom, ByType()]], FEW]


_TOOL: Nested[Function | _Custom | _Namespace] = Nested(
    Annotated[Function | _Custom | _Namespace, ByType()]
)


@dataclass(frozen=True, slots=True)
class Offered:
    """A tool as the model sees it, and what a call to it is called in the reply."""

    tool: Tool
    name: str
    namespace: str | None
    is_custom: bool


def _flattened(given: Function | _Custom | _Namespace) -> list[Offered]:
    if not isinstance(given, _Namespace):
        return [Offered(given.tool(), given.name, None, isinstance(given, _Custom))]
    offered: list[Offered] = []
    for member in given.tools:
        tool = replace(member.tool(), name=flat_name(given.name, member.name))
        if given.description and not offered:  # once, before the group's first tool
            description = "\n\n".join(filter(None, (given.description, tool.description)))
            tool = replace(tool, description=description)
        offered.append(Offered(tool, member.name, given.name, isinstance(member, _Custom)))
    return offered


def read_tools(fields: Fields) -> tuple[dict[str, Offered], list[Json]]:
    """Return the tools by the names that the model sees, and the list to repeat in the reply."""
    by_name: dict[str, Offered] = {}
    echoed = []
    for index, sent in enumerate(OBJECTS.take(fields, "tools") or ()):
        if str(sent.get("type")).startswith(_HOSTED):
            continue
        given = _TOOL.check(f"tools[{index}]", sent, fields.lenient)
        for offered in _flattened(given):
            add_tool(by_name, offered.tool.name, offered)
        if isinstance(given, Function):
            required = {"description": None, "parameters": None, "strict": None}
            sent = {**required, **sent, "type": "function"}
        elif isinstance(given, _Namespace):
            sent = {**sent, "description": given.description or ""}
        echoed.append(sent)
    return by_name, echoed

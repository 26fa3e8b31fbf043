"""A named or required tool as a constraint. The reply is then JSON, whatever the model's family."""

from slotwise.chat.call_scanner import CallScanner
from slotwise.chat.schemas import map_schemas
from slotwise.common.types import Json
from slotwise.protocol.chat import CallsEnd, ChatParser, Conversation, Piece, Tool
from slotwise.protocol.events import TextDelta, ToolArgumentsDelta, ToolCallStart
from slotwise.protocol.jobs import Constraint

_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


def arguments_schema(tool: Tool) -> Json:
    return {"type": "object", **(tool.parameters or _NO_ARGUMENTS)}


def _moved(schema: Json, pointer: str) -> Json:
    """Make a schema's references to its own parts hold once it is at `pointer`."""

    def change(part: Json) -> Json:
        reference = part.get("$ref")
        if isinstance(reference, str) and reference.startswith("#"):
            return {**part, "$ref": pointer + reference[1:]}
        return {key: value for key, value in part.items() if key != "$schema"}

    moved: Json = map_schemas(schema, change)
    return moved


def call_constraint(chat: Conversation) -> Constraint:
    """A named tool's reply is its arguments. Otherwise the reply is a list of calls."""
    if chat.named_tool:
        named = next(tool for tool in chat.tools if tool.name == chat.named_tool)
        return Constraint("json", arguments_schema(named), "tools")
    definitions, calls = {}, []
    for index, tool in enumerate(chat.tools):
        pointer = f"#/$defs/tool{index}"
        definitions[f"tool{index}"] = _moved(arguments_schema(tool), pointer)
        members = {"name": {"enum": [tool.name]}, "arguments": {"$ref": pointer}}
        call = {"type": "object", "properties": members, "required": list(members)}
        calls.append({**call, "additionalProperties": False})
    schema = {"type": "array", "items": {"anyOf": calls}, "minItems": 1, "$defs": definitions}
    if not chat.parallel_tool_calls:
        schema["maxItems"] = 1
    return Constraint("json", schema, "tools")


class ForcedCallParser:
    """Reads a reply to `call_constraint`. A `reasoning` parser first takes what precedes it."""

    trims = False

    def __init__(self, named_tool: str | None, reasoning: ChatParser | None) -> None:
        self._named_tool, self._reasoning = named_tool, reasoning
        self._scanner = CallScanner()
        self._written: list[str] = []

    def feed(self, text: str, token_ids: list[int], is_last: bool) -> list[Piece]:
        split: list[Piece] = [TextDelta(text)]
        if self._reasoning:
            split = self._reasoning.feed(text, token_ids, is_last)
        pieces: list[Piece] = []
        for piece in split:
            pieces += self._read(piece.text) if isinstance(piece, TextDelta) else [piece]
        if is_last:
            pieces.append(CallsEnd("".join(self._written), ()))
        return pieces

    def _read(self, text: str) -> list[Piece]:
        self._written.append(text)
        if not self._named_tool:
            return list(self._scanner.feed(text))
        if len(self._written) == 1:
            return [ToolCallStart(None, self._named_tool), ToolArgumentsDelta(text)]
        return [ToolArgumentsDelta(text)]

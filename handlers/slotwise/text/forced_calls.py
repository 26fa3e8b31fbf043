"""A named or required tool as a constraint. The reply is then JSON, whatever the model's family."""

from slotwise.common.types import Json
from slotwise.protocol.engine import ChatParser, ParsedCall, ParsedChat
from slotwise.protocol.jobs import Constraint, Conversation
from slotwise.text.call_scanner import CallScanner
from slotwise.text.schemas import map_schemas

_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


def _arguments_schema(function: Json) -> Json:
    return {"type": "object", **(function["parameters"] or _NO_ARGUMENTS)}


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
    functions = [tool["function"] for tool in chat.tools or ()]
    if chat.named_tool:
        named = next(function for function in functions if function["name"] == chat.named_tool)
        return Constraint("json", _arguments_schema(named), "tools")
    definitions, calls = {}, []
    for index, function in enumerate(functions):
        pointer = f"#/$defs/tool{index}"
        definitions[f"tool{index}"] = _moved(_arguments_schema(function), pointer)
        members = {"name": {"enum": [function["name"]]}, "arguments": {"$ref": pointer}}
        call = {"type": "object", "properties": members, "required": list(members)}
        calls.append({**call, "additionalProperties": False})
    schema = {"type": "array", "items": {"anyOf": calls}, "minItems": 1, "$defs": definitions}
    if not chat.parallel_tool_calls:
        schema["maxItems"] = 1
    return Constraint("json", schema, "tools")


class _NamedCall:
    def __init__(self, name: str) -> None:
        self._name = name  # empty once the call has started

    def feed(self, text: str) -> list[ParsedCall]:
        text = text.lstrip() if self._name else text
        if not text:
            return []
        name, self._name = self._name, ""
        return [ParsedCall(None, name, text)]


class ForcedCallParser:
    """Reads a reply to `call_constraint`. A `reasoning` parser first takes what precedes it."""

    def __init__(self, named_tool: str | None, reasoning: ChatParser | None) -> None:
        self._named_tool, self._reasoning = named_tool, reasoning
        self._reader = self._new_reader()

    def _new_reader(self) -> _NamedCall | CallScanner:
        return _NamedCall(self._named_tool) if self._named_tool else CallScanner()

    def feed(self, text: str, token_ids: list[int], is_last: bool) -> ParsedChat:
        split = ParsedChat("", text)
        if self._reasoning:
            split = self._reasoning.feed(text, token_ids, is_last)
        return ParsedChat(split.reasoning, "", self._reader.feed(split.content))

    def whole(self, text: str, token_ids: list[int]) -> ParsedChat:
        split = self._reasoning.whole(text, token_ids) if self._reasoning else ParsedChat("", text)
        return ParsedChat(split.reasoning, "", self._new_reader().feed(split.content))

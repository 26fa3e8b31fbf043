"""Reads tools and the choice among them. Each schema spells them in its own way."""

from collections.abc import Callable
from typing import Any

from slotwise.common import limits
from slotwise.common.checks import Check, boolean, list_of, mapping, one_of, string, wrong
from slotwise.common.errors import RequestError, show
from slotwise.common.types import Json
from slotwise.protocol.jobs import Conversation

OBJECTS = list_of(mapping, limits.LIST_OPTION_ITEMS)
_MODES = one_of("auto", "none", "required")


def function_tool(where: str, spec: Json, schema_key: str = "parameters") -> Json:
    """Return a tool as vLLM gives it to a chat template, so that every engine prints the same."""

    def optional(key: str, check: Check) -> Any:
        return None if spec.get(key) is None else check(f"{where}.{key}", spec[key])

    function = {
        "name": string(f"{where}.name", spec.get("name")),
        "description": optional("description", string),
        "parameters": optional(schema_key, mapping),
    }
    if not function["name"]:
        raise wrong(f"{where}.name", "a name", "")
    for key in ("strict", "defer_loading"):
        if (flag := optional(key, boolean)) is not None:
            function[key] = flag
    return {"type": "function", "function": function}


def tools_reader(kind: str, read: Callable[[str, Json], Json]) -> Check:
    """Check a list of tools. `kind` is the type of those that the caller runs itself."""

    def check(name: str, value: Any) -> list[Json] | None:
        tools = []
        for index, tool in enumerate(OBJECTS(name, value)):
            if tool.get("type") not in (kind, None):
                raise RequestError(
                    f"{name}[{index}] has the type {show(tool['type'])}, which is refused: "
                    f"only {kind} tools are supported, and no hosted ones",
                    param=name,
                )
            tools.append(read(f"{name}[{index}]", tool))
        return tools or None

    return check


def choose_tool(chat: Conversation, mode: str, name: Any = None) -> None:
    """`mode` is auto, none, required or named."""
    if not chat.tools:
        if mode not in ("auto", "none"):
            raise RequestError("tool_choice needs tools", param="tool_choice")
    elif mode == "named":
        chat.tool_choice, chat.named_tool = "named", _known(chat.tools, name)
    else:
        chat.tool_choice = _MODES("tool_choice", mode)


def _known(tools: list[Json], name: Any) -> str:
    if not any(tool["function"]["name"] == name for tool in tools):
        message = f"tool_choice names {show(name)}, which is not among the tools"
        raise RequestError(message, param="tool_choice")
    return str(name)


def _name_in(choice: Json) -> Any:
    return mapping("tool_choice.function", choice.get("function", choice)).get("name")


def read_openai_choice(chat: Conversation, choice: Any) -> None:
    """Chat completions nest what Responses has at the top of the object. Both forms are read."""
    if not isinstance(choice, dict):
        return choose_tool(chat, _MODES("tool_choice", choice))
    kind = one_of("function", "allowed_tools")("tool_choice.type", choice.get("type", "function"))
    if kind == "function" or not chat.tools:
        return choose_tool(chat, "named", _name_in(choice))
    allowed = mapping("tool_choice.allowed_tools", choice.get("allowed_tools", choice))
    listed = OBJECTS("tool_choice.tools", allowed.get("tools"))
    names = {_known(chat.tools, _name_in(tool)) for tool in listed}
    chat.tools = [tool for tool in chat.tools if tool["function"]["name"] in names] or None
    choose_tool(chat, _MODES("tool_choice.mode", allowed.get("mode", "auto")))


def replayed_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "function": {"arguments": arguments, "name": name}, "type": "function"}


def replayed_reasoning(text: str) -> Json:
    """Chat templates read it under either name."""
    return {"reasoning": text, "reasoning_content": text} if text else {}

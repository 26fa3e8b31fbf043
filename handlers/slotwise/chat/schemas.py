"""Changes every part of a JSON schema, and writes its definitions out where they are used."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from slotwise.common.types import Json
from slotwise.protocol.chat import Tool

_NAMED_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_DATA = ("const", "enum", "default", "examples")
DEFINITIONS = ("$defs", "definitions")
_MOST_INLINED, _DEEPEST_INLINED = 10_000, 16  # schemas, and references inside one another
_LONGEST_INLINED = 1 << 20  # characters that the copies of definitions add up to


def map_schemas(schema: Any, change: Callable[[Json], Json]) -> Any:
    """Return a copy in which `change` was applied to the schema and to each one inside it."""
    if isinstance(schema, list):
        return [map_schemas(item, change) for item in schema]
    if not isinstance(schema, dict):
        return schema
    copied = {}
    for key, value in schema.items():
        if key in _NAMED_SCHEMAS and isinstance(value, dict):
            copied[key] = {name: map_schemas(inner, change) for name, inner in value.items()}
        else:
            copied[key] = value if key in _DATA else map_schemas(value, change)
    return change(copied)


def _definitions(schema: Json) -> dict[str, Json]:
    """Return a schema's definitions by the references to them."""
    return {
        f"#/{key}/{name}": target
        for key in DEFINITIONS
        if isinstance(schema.get(key), dict)
        for name, target in schema[key].items()
        if isinstance(target, dict)
    }


def _with_referred_types(schema: Json) -> Json:
    """Write each definition's type beside the references to it, even if the definition recurs."""
    types = {name: each["type"] for name, each in _definitions(schema).items() if "type" in each}

    def change(part: Json) -> Json:
        referred = types.get(str(part.get("$ref")))
        return {"type": referred, **part} if isinstance(referred, str) else part

    typed: Json = map_schemas(schema, change) if types else schema
    return typed


def for_parser(tool: Tool) -> Json:
    """Parsers cast a tagged argument to its schema's type, but follow no reference."""
    parameters = tool.parameters and _with_referred_types(tool.parameters)
    return replace(tool, parameters=parameters).for_template()


def inlined(schema: Json) -> Json:
    """Return the schema with no definitions, or unchanged if they recur or would be too large."""
    targets = _definitions(schema)
    lengths = {name: len(str(target)) for name, target in targets.items()}
    count = length = 0

    def change(part: Json, depth: int = 0) -> Json:
        nonlocal count, length
        count += 1
        length += lengths.get(str(part.get("$ref")), 0)
        if count > _MOST_INLINED or depth > _DEEPEST_INLINED or length > _LONGEST_INLINED:
            raise RecursionError
        if str(part.get("$ref")) not in targets:
            return part
        target: Json = map_schemas(targets[part["$ref"]], lambda inner: change(inner, depth + 1))
        return target | {key: value for key, value in part.items() if key != "$ref"}

    try:
        whole: Json = map_schemas({k: v for k, v in schema.items() if k not in DEFINITIONS}, change)
    except RecursionError:
        return schema
    return whole

"""Changes every part of a JSON schema, and writes its definitions out where they are used."""

from collections.abc import Callable
from typing import Any

from slotwise.common.types import Json

_NAMED_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_DATA = ("const", "enum", "default", "examples")
DEFINITIONS = ("$defs", "definitions")
_MOST_INLINED, _DEEPEST_INLINED = 10_000, 16  # schemas, and references inside one another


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


def inlined(schema: Json) -> Json:
    """Return the schema with no definitions, or unchanged if they recur or would be too many."""
    targets = {
        f"#/{key}/{name}": target
        for key in DEFINITIONS
        if isinstance(schema.get(key), dict)
        for name, target in schema[key].items()
        if isinstance(target, dict)
    }
    count = 0

    def change(part: Json, depth: int = 0) -> Json:
        nonlocal count
        count += 1
        if count > _MOST_INLINED or depth > _DEEPEST_INLINED:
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

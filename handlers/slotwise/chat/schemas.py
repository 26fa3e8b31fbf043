"""Changes every part of a JSON schema."""

from collections.abc import Callable
from typing import Any

from slotwise.common.types import Json

_NAMED_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_DATA = ("const", "enum", "default", "examples")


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

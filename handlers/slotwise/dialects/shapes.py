"""Reads the nested objects of a request with pydantic, and refuses a key that nothing reads."""

from collections import abc
from typing import Annotated, Any, ClassVar, Generic, TypeVar, get_args, get_origin

from pydantic import (
    BaseModel,
    ConfigDict,
    GetCoreSchemaHandler,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic_core import CoreSchema, PydanticCustomError, core_schema

from slotwise.common import logs
from slotwise.common.checks import is_empty, structure, wrong
from slotwise.common.errors import RequestError, show
from slotwise.dialects.fields import Fields

T = TypeVar("T")

# Hints to a provider's cache, which clients attach to any object.
_INERT_EVERYWHERE = ("cache_control", "prompt_cache_breakpoint")
_EXPECTED = {
    "string_type": "a string",
    "string_too_short": "a name",
    "dict_type": "an object",
    "model_type": "an object",
    "list_type": "a list",
    "bool_type": "true or false",
    "bool_parsing": "true or false",
    "int_type": "an integer",
    "int_parsing": "an integer",
    "int_from_float": "an integer",
}


class Shape(BaseModel):
    """An object in a request."""

    model_config = ConfigDict(extra="allow")

    types: ClassVar[abc.Sequence[str | None]] = ()  # the values of `type` that choose this shape
    inert: ClassVar[abc.Collection[str]] = ()  # keys that cannot change the answer

    type: str | None = None

    @model_validator(mode="after")
    def _check_keys(self, info: ValidationInfo) -> "Shape":
        for key, value in (self.__pydantic_extra__ or {}).items():
            # SDKs send back every field of a reply, so a key with no value counts as no key.
            if key in self.inert or key in _INERT_EVERYWHERE or is_empty(value):
                continue
            if not info.context:
                raise PydanticCustomError("unknown_key", "{key}", {"key": show(key)})
            logs.about_request(f"ignored: the unknown key {show(key)}")
        return self


class ByType:
    """Annotates a union of shapes, and of `str` and a list, so that `type` chooses the member."""

    def __get_pydantic_core_schema__(self, union: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        # Tags are in angle brackets, so that they can be left out of an error's location.
        choices: dict[abc.Hashable, CoreSchema] = {}
        names: list[str] = []
        forms: list[str] = []
        for member in get_args(union) or (union,):
            schema = handler.generate_schema(member)
            if member is str:
                choices["<string>"] = schema
                forms.append("a string")
            elif get_origin(member) in (list, Annotated):  # a list may have a longest length
                choices["<list>"] = schema
                forms.append("a list")
            else:
                choices.update({f"<type {name}>": schema for name in member.types})
                names += filter(None, member.types)
        context: dict[str, str | int | float] = {
            "types": ", ".join(names),
            "forms": " or ".join([*forms, "an object"] if names else forms),
        }
        return core_schema.tagged_union_schema(
            choices,
            _tag,
            custom_error_type="member",
            custom_error_message="",
            custom_error_context=context,
        )


def _tag(value: Any) -> str | None:
    if isinstance(value, dict):
        kind = value.get("type")
        return f"<type {kind}>" if kind is None or isinstance(kind, str) else None
    if isinstance(value, list):
        return "<list>"
    return "<string>" if isinstance(value, str) else None


def _explain(name: str, error: ValidationError) -> RequestError:
    first, where = error.errors(include_url=False)[0], name
    for step in first["loc"]:
        if isinstance(step, int):
            where += f"[{step}]"
        elif not step.startswith("<"):
            where += f".{step}"
    kind, value, context = first["type"], first["input"], first.get("ctx", {})
    if kind in _EXPECTED:
        return wrong(where, _EXPECTED[kind], value)
    if kind == "literal_error":
        return wrong(where, context["expected"].replace("'", ""), value)
    if kind == "member" and not (context["types"] and isinstance(value, dict)):
        return wrong(where, context["forms"], value)
    if kind == "member":
        problem = f"has the type {show(value.get('type'))}, which is refused: "
        problem += f"it may be {context['types']}"
    elif kind == "missing":
        problem = "is missing"
    elif kind == "unknown_key":
        problem = f"has the unknown key {context['key']}"
    elif kind == "too_long":
        problem = f"has over {context['max_length']} items"
    else:
        problem = f"is refused: {context.get('error', first['msg'])}"
    return RequestError(f"{where} {problem}", param=where)


class Nested(Generic[T]):
    """Reads one field of a request as a type."""

    def __init__(self, annotation: Any) -> None:
        self._adapter: TypeAdapter[T] = TypeAdapter(annotation)

    def check(self, name: str, value: Any, lenient: bool = False) -> T:
        try:
            return self._adapter.validate_python(value, context=lenient)
        except ValidationError as error:
            raise _explain(name, error) from None

    def take(self, fields: Fields, name: str, may_be_text: bool = False) -> T | None:
        """Unless the field itself may be a text, a text is read as JSON, as from a command line."""

        def check(spelling: str, value: Any) -> T:
            return self.check(spelling, value if may_be_text else structure(value), fields.lenient)

        read: T | None = fields.take(name, check)
        return read

"""Checks of one value's type and range. Each returns the value as the engine must receive it."""

import math
from collections.abc import Callable
from typing import Any

import orjson
from pydantic import ConfigDict, TypeAdapter, ValidationError

from slotwise.common import limits
from slotwise.common.errors import RequestError, show
from slotwise.common.turns import give_way

Check = Callable[[str, Any], Any]

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1

_CONTAINERS = (dict, list)
_SCALARS = frozenset({str, int, float, bool, type(None)})


def wrong(name: str, expected: str, value: object) -> RequestError:
    """`name` is a field, or a phrase that ends with one, such as "each key of logit_bias"."""
    param = name.rpartition(" ")[2] if name.startswith("each ") else name
    return RequestError(f"{name} must be {expected}, got {show(value)}", param=param)


def _number(value: object) -> int | float | None:
    """Read a finite number, or text that spells one."""
    if isinstance(value, str) and len(value) <= 64 and value.isascii() and "_" not in value:
        try:
            value = int(value)
        except ValueError:
            try:
                value = float(value)
            except ValueError:
                return None
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return value if isinstance(value, int) or math.isfinite(value) else None


def is_empty(value: object) -> bool:
    return value is None or value in ("", [], {})


def structure(value: Any) -> Any:
    """Read a list or an object that a command-line client sent as text."""
    if isinstance(value, str) and value[:1] in ("[", "{") and len(value) <= limits.JSON_AS_TEXT:
        try:
            value = orjson.loads(value)
        except orjson.JSONDecodeError:
            return value
        check_nesting(value)
    return value


def check_nesting(value: Any) -> None:
    level = [value] if isinstance(value, _CONTAINERS) else []
    for _ in range(limits.NESTING + 1):
        if not level:
            return
        inner: list[Any] = []
        for number, item in enumerate(level):
            if number % 1024 == 1023:
                give_way()
            children = item.values() if isinstance(item, dict) else item
            if not _SCALARS.issuperset(map(type, children)):
                inner += [child for child in children if isinstance(child, _CONTAINERS)]
        level = inner
    raise too_deep()


def too_deep() -> RequestError:
    return RequestError(f"the JSON is nested more than {limits.NESTING} levels deep")


def integer(low: int = INT64_MIN, high: int = INT64_MAX) -> Check:
    def check(name: str, value: Any) -> int:
        read = _number(value)
        if read is None or read != int(read):
            raise wrong(name, "an integer", value)
        if read < low and high == INT64_MAX:
            raise wrong(name, f"at least {low}", value)
        if not low <= read <= high:
            raise wrong(name, f"in [{low}, {high}]", value)
        return int(read)

    return check


def number(low: float, high: float, *, above: bool = False) -> Check:
    """Check a float in [low, high], or in (low, high] when it must be `above` the low end."""
    span = f"in {'(' if above else '['}{low:g}, {high:g}]"

    def check(name: str, value: Any) -> float:
        read = _number(value)
        if read is None:
            raise wrong(name, "a number", value)
        if not low <= read <= high or (above and read == low):
            raise wrong(name, span, value)
        return float(read)

    return check


def boolean(name: str, value: Any) -> bool:
    if isinstance(value, bool):
        return value
    if isinstance(value, int | str):
        word = str(value).strip().lower()
        if word in ("true", "1", "false", "0"):
            return word in ("true", "1")
    raise wrong(name, "true or false", value)


def string(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise wrong(name, "a string", value)
    return value


def short_string(name: str, value: Any) -> str:
    """Check an identifier. Clients that guess types send "17" as 17."""
    text = str(value) if type(value) is int else string(name, value)
    if len(text) > limits.ID_LENGTH:
        raise wrong(name, f"at most {limits.ID_LENGTH} characters long", value)
    return text


def one_of(*words: str) -> Check:
    def check(name: str, value: Any) -> str:
        if value not in words:
            raise wrong(name, f"one of {', '.join(words)}", value)
        return str(value)

    return check


def mapping(name: str, value: Any) -> dict[str, Any]:
    read = structure(value)
    if not isinstance(read, dict):
        raise wrong(name, "an object", value)
    return read


def list_of(item: Check, most: int) -> Check:
    """Check a list. A lone item counts as a list of one."""

    def check(name: str, value: Any) -> list[Any]:
        items = value if item is phrase else structure(value)  # "[1]" may well be a stop string
        if not isinstance(items, list):
            return [item(name, value)]
        if len(items) > most:
            raise RequestError(f"{name} has {len(items)} items; the limit is {most}", param=name)
        return [item(f"{name}[{i}]", one) for i, one in enumerate(items)]

    return check


def phrase(name: str, value: Any) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= limits.STOP_STRING_LENGTH:
        raise wrong(name, f"a string of 1 to {limits.STOP_STRING_LENGTH} characters", value)
    return value


def anything(name: str, value: Any) -> Any:
    return value


def _fits_the_wire(value: Any) -> bool:
    """Whether every number inside survives the 64-bit encodings between an engine's processes."""
    if isinstance(value, float):
        return math.isfinite(value)
    if isinstance(value, int):
        return INT64_MIN <= value <= INT64_MAX
    if isinstance(value, dict):
        return all(map(_fits_the_wire, [*value, *value.values()]))
    if isinstance(value, list | tuple | set):
        return all(map(_fits_the_wire, value))
    return _fits_the_wire(vars(value)) if hasattr(value, "__dataclass_fields__") else True


def from_annotation(annotation: Any) -> Check:
    """Build the check for an engine's own option from the type that the engine declares."""
    # In a tuple, because pydantic takes no config for a dataclass by itself.
    adapter: TypeAdapter[Any] = TypeAdapter(
        tuple[annotation], config=ConfigDict(arbitrary_types_allowed=True)
    )

    def check(name: str, value: Any) -> Any:
        try:
            (read,) = adapter.validate_python((sent := structure(value),))
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join([name, *map(str, first["loc"][1:])])
            raise RequestError(f"{where}: {first['msg']}, got {show(value)}", param=name) from None
        except RequestError:
            raise
        except Exception as error:  # the engine's own range check, in a constructor
            raise RequestError(f"{name}: {error}", param=name) from None
        if isinstance(value, bool) and not isinstance(read, bool):
            raise wrong(name, "a number", value)
        inner = getattr(read, "__dataclass_fields__", None)
        if inner and isinstance(sent, dict) and (unknown := sorted(sent.keys() - inner)):
            raise RequestError(f"{name} has the unknown key {show(unknown[0])}", param=name)
        if not _fits_the_wire(read):
            raise wrong(name, "finite and within 64 bits", value)
        return read

    return check


def flag_or(check: Check) -> Check:
    """Check a value that is true, false, or else whatever `check` takes."""

    def either(name: str, value: Any) -> Any:
        is_flag = isinstance(value, bool) or str(value)[:6].lower() in ("true", "false")
        return boolean(name, value) if is_flag else check(name, value)

    return either

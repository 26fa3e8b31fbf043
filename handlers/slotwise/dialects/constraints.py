"""Reads the many spellings of a constraint on the output into one Constraint."""

from typing import Any

from slotwise.common import limits
from slotwise.common.checks import anything, boolean, list_of, mapping, phrase, string, wrong
from slotwise.common.errors import RequestError, show
from slotwise.dialects.fields import Fields
from slotwise.protocol.jobs import Constraint
from slotwise.wire.framing import compact

_KINDS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")
_TUNING = {
    "disable_any_whitespace": boolean,
    "disable_additional_properties": boolean,
    "whitespace_pattern": string,
}
_CHOICES = list_of(phrase, limits.LIST_OPTION_ITEMS)


def _constraint(kind: str, value: Any, source: str) -> Constraint | None:
    if kind == "json_object":
        return Constraint(kind, True, source) if boolean(source, value) else None
    if kind == "json":
        return Constraint(kind, mapping(source, value), source)
    if kind == "choice":
        value = _CHOICES(source, value)
    elif kind == "structural_tag" and isinstance(value, dict):
        value = compact(value).decode()
    else:
        value = string(source, value)
    if not value or "\0" in "".join(value):
        raise wrong(source, "not empty, and free of NUL characters", value)
    return Constraint(kind, value, source)


def read_response_format(name: str, value: Any) -> Constraint | None:
    spec = mapping(name, value)
    kind, inner = spec.get("type"), spec.get("value", spec.get("schema"))
    if kind == "text":
        return None
    if kind == "structural_tag":
        return _constraint(kind, spec, name)
    if unknown := sorted(
        spec.keys() - {"type", "value", "schema", "json_schema", "strict", "name"}
    ):
        raise RequestError(f"{name} has the unknown key {show(unknown[0])}", param=name)
    if kind == "regex":
        return _constraint(kind, inner, name)
    if kind not in ("json", "json_object", "json_schema"):
        raise wrong(f"{name}.type", "text, json_object, json_schema, json or regex", kind)
    # TGI and huggingface_hub put the schema in `value`; OpenAI wraps it with a name.
    if kind == "json_schema" or "json_schema" in spec:
        wrapper = mapping(f"{name}.json_schema", spec.get("json_schema", inner))
        inner = wrapper.get("schema", wrapper if "json_schema" not in spec else None)
        if inner is None:
            raise RequestError(f"{name}.json_schema has no schema", param=name)
    return (
        Constraint("json_object", True, name) if inner is None else _constraint("json", inner, name)
    )


def _structured_outputs(name: str, value: Any) -> Constraint | None:
    spec = {key: item for key, item in mapping(name, value).items() if item is not None}
    tuning = {
        key: check(f"{name}.{key}", spec.pop(key)) for key, check in _TUNING.items() if key in spec
    }
    if unknown := sorted(spec.keys() - _KINDS):
        raise RequestError(f"{name} has the unknown key {show(unknown[0])}", param=name)
    constraints = [
        constraint
        for kind in spec
        if (constraint := _constraint(kind, spec[kind], f"{name}.{kind}"))
    ]
    if len(constraints) != 1:
        raise RequestError(f"{name} needs exactly one of {', '.join(_KINDS)}", param=name)
    constraints[0].options.update((key, item) for key, item in tuning.items() if item)
    return constraints[0]


def read_constraint(fields: Fields, earlier: Constraint | None) -> Constraint | None:
    """`earlier` is one that the dialect has read from a field of its own."""
    found = [
        earlier,
        fields.take("response_format", read_response_format),
        fields.take("grammar", read_response_format),
        fields.take("structured_outputs", _structured_outputs),
        fields.take("guided_decoding", _structured_outputs),
    ]
    for kind in _KINDS:
        if (value := fields.take(f"guided_{kind}", anything)) is not None:
            found.append(_constraint(kind, value, f"guided_{kind}"))
    pattern = fields.take("guided_whitespace_pattern", string)
    constraints: list[Constraint] = [constraint for constraint in found if constraint]
    if not constraints:
        if pattern:
            name = "guided_whitespace_pattern"
            raise RequestError(f"{name} needs a constraint, such as guided_json", param=name)
        return None
    first = constraints[0]
    for other in constraints[1:]:
        if (other.kind, other.value) != (first.kind, first.value):
            raise RequestError(
                f"{first.source} and {other.source} both constrain the output; send one",
                param=other.source,
            )
    if pattern:
        first.options["whitespace_pattern"] = pattern
    return first

"""A request's fields, gathered from the top level and `parameters` under one spelling each."""

from collections.abc import Iterable, Mapping
from typing import Any

from slotwise.common import limits
from slotwise.common.checks import Check, anything, mapping, short_string
from slotwise.common.errors import RequestError, nearest, show
from slotwise.common.types import Json

ALIASES = {
    "max_new_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "request_output_len": "max_tokens",
    "min_new_tokens": "min_tokens",
    "min_length": "min_tokens",
    "stop_sequences": "stop",
    "eos_token_id": "stop_token_ids",
    "ignore_eos_token": "ignore_eos",
    "truncate": "truncate_prompt_tokens",
    "num_return_sequences": "n",
    "random_seed": "seed",
    "runtime_top_k": "top_k",
    "runtime_top_p": "top_p",
    "bad_sequences": "bad_words",
    "bad": "bad_words",
    "custom_data": "additional_information",
    "vllm_xargs": "additional_information",
    "extra_args": "additional_information",
}


class Fields:
    """Each reader takes the fields that it knows. What nobody takes is unknown."""

    __slots__ = ("_asked", "_given", "lenient")

    def __init__(self, body: dict[str, Any], lenient: bool = False) -> None:
        self.lenient = lenient  # whether an unknown name is logged and not refused
        self._given: dict[str, list[tuple[str, Any]]] = {}
        self._asked: list[str] = ["parameters"]
        nested = body.get("parameters")
        for source in (body, {} if nested is None else mapping("parameters", nested)):
            if len(source) > limits.FIELDS:
                raise RequestError(f"the request has more than {limits.FIELDS} fields")
            for spelling, value in source.items():
                if value is not None and (spelling != "parameters" or source is not body):
                    name = ALIASES.get(spelling, spelling)
                    self._given.setdefault(name, []).append((spelling, value))

    def __contains__(self, name: str) -> bool:
        return name in self._given

    def names(self) -> list[str]:
        """List the fields that have not been taken."""
        return list(self._given)

    def spelling(self, name: str) -> str:
        return self._given[name][0][0] if name in self._given else name

    def take(self, name: str, check: Check, default: Any = None) -> Any:
        spelling = self.spelling(name)
        value = self.take_unchecked(name, check)
        return default if value is None else check(spelling, value)

    def take_unchecked(self, name: str, check: Check) -> Any:
        """Return the value as it was sent. `check` only tells whether two spellings agree."""
        self._asked.append(name)
        given = self._given.pop(name, None)
        if given is None:
            return None
        first, value = given[0]
        for other, other_value in given[1:]:
            if other_value != value and check(first, value) != check(other, other_value):
                if other == first:
                    other = f"parameters.{other}"
                raise RequestError(
                    f"{first} is {show(value)} but {other} is {show(other_value)}; "
                    "they are one option, so send one",
                    param=first,
                )
        return value

    def drop(self, names: Iterable[str]) -> None:
        """Accept fields that change nothing, or that were read earlier."""
        for name in names:
            self._asked.append(name)
            self._given.pop(name, None)

    def refuse(self, reasons: Mapping[str, str]) -> None:
        """Refuse fields that are not supported, unless they are false or empty."""
        for name, reason in reasons.items():
            if self.take_unchecked(name, anything):
                raise RequestError(f"{name} is refused: {reason}", param=name)

    def unknown(self, name: str, also_known: Iterable[str]) -> RequestError:
        known = {*self._asked, *also_known}
        known.update(alias for alias, target in ALIASES.items() if target in known)
        match = nearest(name, known - {name})
        hint = f'; did you mean "{match}"?' if match else ""
        return RequestError(f"unknown parameter {show(name)}{hint}", param=name[:80])


def peek(body: Json, name: str, check: Check) -> Any:
    """Read one field before the body is parsed."""
    sources: Json = {key: body[key] for key in (name, "parameters") if key in body}
    if not isinstance(sources.get("parameters"), dict | str):
        sources.pop("parameters", None)  # a formatter may have its own use for it
    return Fields(sources).take(name, check) if sources else None


def body_id(body: Json) -> str | None:
    given: str | None = peek(body, "request_id", short_string)
    return given or None

"""Says whether a tool call's arguments fit their rule. `call_check.py` runs it as a script.

It reads `[kind, rule, arguments]` on each line. It answers `false` if the rule cannot be applied,
and otherwise with a string: what is wrong with the arguments, which is empty if they fit.
"""

import decimal
import functools
import json
import resource
import signal
import sys
from collections.abc import Iterator
from typing import Any

CPU_SECONDS = 2
MEMORY_BYTES = 1 << 30
_LONGEST_PLACE = 200
_EXACT_FORMATS = ("date", "ipv4", "ipv6")  # Python parses these, and a regex only comes close


@functools.lru_cache(256)
def _matcher(kind: str, rule: str) -> Any:
    import llguidance

    grammar = llguidance.grammar_from(kind, rule)
    return llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0)


def _matches(kind: str, rule: str, text: str) -> bool:
    """Raise ValueError if llguidance cannot use the rule."""
    matcher, data = _matcher(kind, rule).deep_copy(), list(text.encode())
    taken = matcher.try_consume_tokens(data)
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    return taken == len(data) and bool(matcher.is_accepting())


@functools.cache
def _with_string_rules(draft: Any) -> Any:
    """Let llguidance judge `pattern` and `format`, as it does when it constrains a string.

    jsonschema knows few formats, and in Python's regexes `$` lets a last line break through.
    """
    import jsonschema

    def check(keyword: str, validator: Any, rule: Any, value: Any, schema: Any) -> Iterator[Any]:
        if not isinstance(value, str):
            return
        if keyword == "format" and rule in _EXACT_FORMATS:
            if not jsonschema.FormatChecker().conforms(value, rule):
                yield jsonschema.ValidationError(keyword)
            return
        written = json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
        try:
            if not _matches("json", json.dumps({"type": "string", keyword: rule}), written):
                yield jsonschema.ValidationError(keyword)
        except (ValueError, ImportError):  # such as a lookahead, or a format that is made up
            yield from draft.VALIDATORS[keyword](validator, rule, value, schema) or ()

    checks = {keyword: functools.partial(check, keyword) for keyword in ("pattern", "format")}
    return jsonschema.validators.extend(draft, checks)


def _schema_problem(schema: Any, arguments: Any) -> str:
    import jsonschema
    import referencing

    draft = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    schema.pop("$schema", None)  # or a reference to the root would go back to the draft's own rules
    # With the default registry, a reference to a URL would be fetched.
    validator = _with_string_rules(draft)(schema, registry=referencing.Registry())
    error = next(validator.iter_errors(arguments), None)
    if error is None:
        return ""
    # Its own message would quote the arguments, which must stay out of the log.
    place = "/".join(map(str, error.absolute_schema_path))
    return f"break its schema at {json.dumps(place[-_LONGEST_PLACE:])}"


def _grammar_problem(kind: str, rule: str, arguments: Any) -> str:
    if list(arguments) != ["input"] or not isinstance(arguments["input"], str):
        return "are not one text"
    return "" if _matches(kind, rule, arguments["input"]) else "break its grammar"


def _exact_number(text: str) -> int | decimal.Decimal:
    """In floating point, 0.3 is no multiple of 0.1."""
    number = decimal.Decimal(text)
    return int(number) if number == number.to_integral_value() else number


def _answer(line: str) -> str | bool:
    try:
        kind, rule, written = json.loads(line, parse_float=_exact_number)
        arguments = json.loads(written, parse_float=_exact_number)
        if kind == "json":
            return _schema_problem(rule, arguments)
        return _grammar_problem(kind, rule, arguments)
    except Exception:  # a schema that is not valid makes jsonschema raise anything
        return False


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    for line in sys.stdin:
        # SIGPROF ends the process by default, even inside native code.
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        answer = _answer(line)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    del sys.path[0]  # this folder, whose modules must not hide a library's
    main()

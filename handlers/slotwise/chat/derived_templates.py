"""Guesses a response template from how a sample is written. The round trip then judges it."""

import re

from slotwise.chat.samples import ARGUMENTS, NAME, TAG
from slotwise.common.types import Json

_FIRST_KEY, *_, _LAST_KEY = ARGUMENTS
_FIRST_VALUE, _LAST_VALUE = ARGUMENTS[_FIRST_KEY], str(ARGUMENTS[_LAST_KEY])
_ANY_NAME = r"(?P<name>[\w.:-]+)"
_NAMED_OUTSIDE = {
    "repeats": True,
    "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
}


def _loosely(text: str) -> str:
    """Return a regex for the text that allows any blanks where it has some."""
    return r"\s*".join(map(re.escape, re.split(r"\s+", text)))


def _whole_json(reply: str) -> Json | None:
    """As in <call>{"name": "f", "arguments": {"a": 1}}</call>, or with a list of those."""
    found = re.fullmatch(rf"({TAG})\s*([\[{{].*{NAME}.*[\]}}])\s*({TAG})?", reply, re.DOTALL)
    if not found:
        return None
    close = {"close": found[3]} if found[3] else {}
    return {"open": found[1], **close, "content": "json", "repeats": True}


def _json_after_name(reply: str) -> Json | None:
    """As in [CALL]f[ARGS]{"a": 1}, or in a JSON object that has no marker around it."""
    found = re.fullmatch(rf"(.+?){NAME}([^{{]*)(\{{.*?{_LAST_VALUE}\s*\}})(.*)", reply, re.DOTALL)
    if not found:
        return None
    before, between, arguments, after = found.groups()
    field: Json = {"content": "json", **_NAMED_OUTSIDE}
    # The brace is looked for, or the name could end at any of its letters.
    field["open_pattern"] = _loosely(before) + _ANY_NAME + _loosely(between) + r"(?=\{)"
    if after == "}":
        field["open_pattern"] = r"(?:<\|python_tag\|>)?" + field["open_pattern"]
        field["close_pattern"] = r"\}\s*\Z"
    elif after:
        field["close"] = after.strip()
    else:
        field["close_pattern"] = f"(?={_loosely(before)})"
    if quote := re.search(f"({TAG}){_FIRST_VALUE}", arguments):
        field["content_args"] = {"unquoted_keys": True, "string_delims": [[quote[1], quote[1]]]}
    return field


def _tagged(reply: str) -> Json | None:
    """As in <call=f><key>a</key><value>1</value></call>."""
    found = re.fullmatch(
        rf"(?P<before>.+?){NAME}(?P<after_name>[^<]*?)\s*(?P<key_open><.*?){_FIRST_KEY}"
        rf"(?P<between>.+?)(?P<newline>\n?){_FIRST_VALUE}\n?(?P<value_close>{TAG})"
        rf".*{_LAST_VALUE}\n?(?P=value_close)\s*(?P<after>.+)",
        reply,
        re.DOTALL,
    )
    if not found:
        return None
    newline = r"\n?" if found["newline"] else ""
    argument = (
        rf"{_loosely(found['key_open'])}(?P<key>[^<>]+?){_loosely(found['between'])}"
        rf"{newline}(?P<value>.*?){newline}{re.escape(found['value_close'])}"
    )
    after_name = _loosely(found["after_name"]) or r"(?=[\s<])"
    return {
        "open_pattern": _loosely(found["before"]) + _ANY_NAME + after_name,
        "close_pattern": _loosely(found["after"]),
        "content": "xml-inline",
        "content_args": {"tag_pattern": argument},
        **_NAMED_OUTSIDE,
    }


def call_fields(reply: str) -> list[Json]:
    """List the descriptions that may fit a reply with one call."""
    guesses = (guess(reply) for guess in (_whole_json, _json_after_name, _tagged))
    return [field for field in guesses if field]


def derived_template(calls: Json | None, opening: str = "", closing: str = "") -> Json:
    """Of the prompt, it reads only a thought that is opened at the very end."""
    fields: Json = {"tool_calls": calls} if calls else {}
    anchor = r"\Z"
    if closing:
        fields["thinking"] = {"open": opening.strip(), "close": closing.strip()}
        opened = re.escape(opening.strip()) + r"\s*"
        anchor = rf"(?={opened}\Z)|\Z(?<!{opened})"
    return {"start_anchor_pattern": anchor, "fields": {**fields, "content": {}}}

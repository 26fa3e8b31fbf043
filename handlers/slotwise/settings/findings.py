"""A setting as it was written, and something to say about it."""

import re
from dataclasses import dataclass
from typing import Literal

_SECRET_KEY = re.compile(
    r"(?<!per_)token$|secret|passw|api_?key|admin_?key|access_?key|credential", re.I
)
_SECRET_TEXT = [
    (re.compile(r"(?<=://)[^/@\s]+(?=@)"), "***"),
    (re.compile(r"\bhf_[A-Za-z0-9]{20,}"), "***"),
    (
        re.compile(r"""(?i)((?:token|secret|passw\w*|_?key)["']?\s*[=:]\s*["']?)[^"',&\s}]+"""),
        r"\1***",
    ),
]


def masked(key: str, value: object) -> str:
    """Return a value that is safe to print."""
    if _SECRET_KEY.search(key):
        return "***"
    text = str(value)
    for pattern, replacement in _SECRET_TEXT:
        text = pattern.sub(replacement, text)
    return text


@dataclass(frozen=True, slots=True)
class Entry:
    key: str  # as written, with its `option.` if it has one
    raw: str  # as Java reads it, trailing blanks included
    source: str

    @property
    def name(self) -> str:
        return self.key.removeprefix("option.")

    @property
    def value(self) -> str:
        return self.raw.strip()

    def __str__(self) -> str:
        return f"{self.key}={masked(self.key, self.value)}"


@dataclass(frozen=True, slots=True)
class Finding:
    level: Literal["error", "warning"]
    source: str
    message: str

    def __str__(self) -> str:
        return f"{self.source}: {self.message}" if self.source else self.message


class Findings(list[Finding]):
    def error(self, entry: Entry | str | None, message: str) -> None:
        self.append(Finding("error", _source(entry), message))

    def warn(self, entry: Entry | str | None, message: str) -> None:
        self.append(Finding("warning", _source(entry), message))

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self if finding.level == "error"]


def _source(entry: Entry | str | None) -> str:
    return entry.source if isinstance(entry, Entry) else entry or ""

"""Cuts text for the library's tokenizer, whose time grows with the square of a word's length."""

import re
from collections.abc import Iterator

from slotwise.common.errors import RequestError

LONGEST = 2048  # characters
# The tokenizer ends a word here anyway, so a cut changes no token.
_TO_LAST_BREAK = re.compile(r'.*[^\W_](?=[\s,.;:"，。])', re.DOTALL)


def chunks(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        end = start + LONGEST
        if end < len(text) and (found := _TO_LAST_BREAK.match(text, start, end)):
            end = found.end()
        yield text[start:end]
        start = end


def _has_long_word(text: str) -> bool:
    return len(text) > LONGEST and LONGEST in map(len, list(chunks(text))[:-1])


def check_words(name: str, value: object) -> None:
    """Refuse a very long word in a JSON value that the library must be given whole."""
    if isinstance(value, dict):
        check_words(name, [*value, *value.values()])
    elif isinstance(value, list):
        for item in value:
            check_words(name, item)
    elif isinstance(value, str) and _has_long_word(value):
        raise RequestError(f"{name} has a word of {LONGEST} characters or more", param=name)

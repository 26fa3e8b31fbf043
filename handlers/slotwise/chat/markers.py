"""Hides a format's markers from its parser where they are only text in a call's arguments.

A parser closes a call at the first `</tool_call>`, even inside a JSON string. So in such a string
the characters that begin markers are swapped for Unicode noncharacters, and swapped back in
whatever the parser releases.
"""

import re

from slotwise.chat.call_scanner import ObjectEnd

_MASKS = {"<": "\ufdd0", "[": "\ufdd1"}
_UNMASK = re.compile(r"[\ufdd0\ufdd1]|(?<!\\)((?:\\\\)*)\\ufdd([01])")
_BETWEEN_STRINGS = frozenset(' \t\r\n{}[]:,"+-.0123456789eEtruefalsn')


def _original(match: re.Match[str]) -> str:
    """A parser that writes the arguments anew may have escaped the mask."""
    if match[2] is None:
        return "<["[ord(match[0]) - 0xFDD0]
    return match[1] + "<["[int(match[2])]


class MarkerMask:
    def __init__(self) -> None:
        self._json: ObjectEnd | None = None
        self._was_used = False

    def reset(self) -> None:
        """The parser has released text or reasoning, so whatever looked like JSON is no call."""
        self._json = None

    def hide(self, text: str) -> str:
        if self._json is None and "{" not in text:
            return text
        return "".join(map(self._hide_character, text))

    def _hide_character(self, char: str) -> str:
        if self._json is None:
            if char != "{":
                return char
            self._json = ObjectEnd()
        in_string = self._json.in_string
        self._json.find(char)
        is_json = char != "\n" if in_string else char in _BETWEEN_STRINGS
        if not (is_json and self._json.depth):
            self._json = None
        if in_string and char in _MASKS:
            self._was_used = True
            return _MASKS[char]
        return char

    def restore(self, text: str) -> str:
        return _UNMASK.sub(_original, text) if self._was_used else text

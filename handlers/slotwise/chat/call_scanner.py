"""Follows JSON while its text is still arriving, so that a call's arguments can stream."""

import json
import re

from slotwise.protocol.events import ToolArgumentsDelta, ToolCallStart

# What comes before a call's arguments, from the end of the previous call's.
_NAME = re.compile(r'[\s\[},]*\{\s*"name"\s*:\s*("[^"\\\x00-\x1f]+")')
_HEAD = re.compile(_NAME.pattern + r'\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)')
_LONGEST_HEAD = 1024


class ObjectEnd:
    """Finds where a JSON object ends. The first text that it gets must begin that object."""

    def __init__(self) -> None:
        self.depth = 0  # of braces; 0 is before or after the object
        self.in_string = self._is_escaped = False

    def find(self, text: str) -> int:
        """Return how much of `text` belongs to the object."""
        for at, char in enumerate(text):
            if self._is_escaped:
                self._is_escaped = False
            elif self.in_string:
                self._is_escaped, self.in_string = char == "\\", char != '"'
            elif char == '"':
                self.in_string = True
            elif char in "{}":
                self.depth += 1 if char == "{" else -1
                if not self.depth:
                    return at + 1
        return len(text)


class CallScanner:
    """Finds `{"name": ..., "arguments": {...}}`, alone or in a list. At any other text it stops.

    A call in another form, such as one whose name comes last, is found when it is read whole.
    """

    def __init__(self) -> None:
        self._pending, self._is_named = "", False
        self._arguments = ObjectEnd()

    def feed(self, text: str) -> list[ToolCallStart | ToolArgumentsDelta]:
        pieces: list[ToolCallStart | ToolArgumentsDelta] = []
        if len(self._pending) > _LONGEST_HEAD:
            return pieces
        self._pending += text
        while self._pending:
            if not self._arguments.depth:
                if not self._is_named and (name := _NAME.match(self._pending)):
                    pieces.append(ToolCallStart(None, json.loads(name[1])))
                    self._is_named = True
                head = _HEAD.match(self._pending)
                if head is None:
                    break
                self._pending, self._is_named = self._pending[head.end() :], False
            end = self._arguments.find(self._pending)
            pieces.append(ToolArgumentsDelta(self._pending[:end]))
            self._pending = self._pending[end:]
        return pieces

"""Reads tool calls that are written as JSON objects, while the text is still arriving."""

import json
import re

from slotwise.protocol.engine import ParsedCall

# What comes before a call's arguments, from the end of the previous call's.
_HEAD = re.compile(
    r'[\s\[},]*\{\s*"name"\s*:\s*("(?:[^"\\]|\\.)+")\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)


class CallScanner:
    """Finds `{"name": ..., "arguments": {...}}`, alone or in a list. It ignores any other text."""

    def __init__(self) -> None:
        self._pending = ""
        self._depth = 0  # of braces inside the arguments; 0 is between two calls
        self._in_string = self._is_escaped = False

    def feed(self, text: str) -> list[ParsedCall]:
        calls = []
        self._pending += text
        while self._pending:
            name = ""
            if not self._depth:
                head = _HEAD.match(self._pending)
                if head is None:
                    break
                name, self._pending = json.loads(head[1]), self._pending[head.end() :]
            end = self._end_of_arguments()
            calls.append(ParsedCall(None, name, self._pending[:end]))
            self._pending = self._pending[end:]
        return calls

    def _end_of_arguments(self) -> int:
        for at, char in enumerate(self._pending):
            if self._is_escaped:
                self._is_escaped = False
            elif self._in_string:
                self._is_escaped, self._in_string = char == "\\", char != '"'
            elif char == '"':
                self._in_string = True
            elif char in "{}":
                self._depth += 1 if char == "{" else -1
                if not self._depth:
                    return at + 1
        return len(self._pending)

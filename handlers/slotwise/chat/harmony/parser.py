"""Reads GPT-OSS's reply: a series of messages, each with a header that says what it is.

The library's own parser raises an error for a malformed header, which the model does write. Here
such a message is read as well as its header allows, and as text if nothing else fits.
"""

import re
from collections.abc import Collection, Mapping
from typing import Literal

from slotwise.protocol.chat import Call, CallsEnd, Piece
from slotwise.protocol.events import ReasoningDelta, TextDelta, ToolArgumentsDelta, ToolCallStart

Part = Literal["header", "reasoning", "text", "call"]
_IN_HEADER = ("<|channel|>", "<|constrain|>")
_ENDS = ("<|start|>", "<|end|>", "<|call|>", "<|return|>")
MARKERS = (*_IN_HEADER, *_ENDS, "<|message|>")
ANSWER_HEADER = "<|start|>assistant<|channel|>final<|message|>"
_WORDS = ("assistant", "analysis", "commentary", "final", "json", "to=")
_HEADER = re.compile(
    r"(?:\s|assistant|to=[^\s<{]*|<\|channel\|>\s*(?:analysis|commentary|final)?"
    r"|(?:<\|constrain\|>| )json|<\|constrain\|>)*"
)
_RECIPIENT = re.compile(r"to=([^\s<{]+)")
_ANALYSIS = re.compile(r"<\|channel\|>\s*analysis")
_FINAL = re.compile(r"<\|channel\|>\s*final")
_LONGEST_HEADER = 512


class HarmonyParser:
    trims = False

    def __init__(
        self, markers: Mapping[int, str], tools: Collection[str], part: Part, only_final: bool
    ) -> None:
        """With `only_final`, a remark before a call is reasoning, since the text is constrained."""
        self._markers, self._tools, self._only_final = markers, tools, only_final
        self._part, self._header = part, ""
        self._name, self._has_content = "", False
        self._arguments: list[str] = []
        self._separators = {"reasoning": "", "text": ""}

    def feed(self, text: str, token_ids: list[int], is_last: bool) -> list[Piece]:
        marker = self._markers.get(token_ids[-1], "") if token_ids else ""
        pieces = self._add(text.removesuffix(marker))
        if marker in _ENDS or (marker == "<|channel|>" and self._part != "header"):
            pieces += self._close(is_whole=True)
        if self._part == "header" and marker in _IN_HEADER:
            self._header += marker
        elif self._part == "header" and marker == "<|message|>":
            pieces += self._begin_body()
        if is_last:
            pieces += self._close(is_whole=False)
        return pieces

    def _begin_body(self) -> list[Piece]:
        stray = self._open()
        if self._part == "call":
            self._arguments.append("")  # so that `_add` does not announce the call again
            return [ToolCallStart(None, self._name)]
        # One word is a content type, or a channel that the model has made up.
        return self._add(stray) if " " in stray.strip() else []

    def _add(self, text: str) -> list[Piece]:
        if not text:
            return []
        if self._part == "header":
            self._header += text
            return self._add(self._open()) if len(self._header) > _LONGEST_HEADER else []
        if self._part == "call":
            start: list[Piece] = [] if self._arguments else [ToolCallStart(None, self._name)]
            self._arguments.append(text)
            return [*start, ToolArgumentsDelta(text)]
        text, self._separators[self._part] = self._separators[self._part] + text, ""
        self._has_content = True
        return [ReasoningDelta(text) if self._part == "reasoning" else TextDelta(text)]

    def _open(self) -> str:
        """Begin the message that the header announces. Return what was no part of a header."""
        header, self._header = self._header, ""
        known = _HEADER.match(header)
        assert known
        recipient = _RECIPIENT.search(header)
        address = recipient[1] if recipient else "assistant"
        self._name = address.removeprefix("functions.")
        is_function = address.startswith("functions.") or address in self._tools
        is_thought = address == "assistant" and _ANALYSIS.search(header)
        if self._tools and self._name and is_function:
            self._part = "call"
        elif is_thought or (self._only_final and not _FINAL.search(header)):
            self._part = "reasoning"
        else:
            self._part = "text"
        return re.sub(r"<\|(?:channel|constrain)\|>\w*", "", header[known.end() :])

    def _close(self, is_whole: bool) -> list[Piece]:
        pieces: list[Piece] = []
        if self._part == "header":
            stray = self._open()
            is_cut_word = not is_whole and any(word.startswith(stray) for word in _WORDS)
            if not stray or is_cut_word:
                self._part = "header"
                return []
            pieces = self._add(stray)
        if self._part == "call":
            arguments = "".join(self._arguments)
            if is_whole and not arguments.strip():
                arguments = "{}"
            written = f"{self._name} {arguments}" if arguments else ""
            pieces.append(CallsEnd(written, [Call(None, self._name, arguments)]))
        elif self._has_content:
            self._separators[self._part] = "\n"
        self._part, self._arguments, self._has_content = "header", [], False
        return pieces

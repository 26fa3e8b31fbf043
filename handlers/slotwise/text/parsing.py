"""Drives an engine's tool and reasoning parser, and turns what it finds into events.

A streaming parser can disagree with a parse of the whole text, so the whole text has the last
word. While tokens arrive, only reasoning and text are released. At the end the whole text is
parsed, and gives the tool calls and whatever has not been released yet.
"""

from dataclasses import dataclass

from slotwise.protocol.engine import ChatParser
from slotwise.protocol.events import (
    Event,
    ReasoningDelta,
    TextDelta,
    Token,
    ToolArgumentsDelta,
    ToolCallStart,
)


@dataclass(slots=True)
class _Channel:
    """The reasoning or text released so far. Trailing blanks wait: the whole may lack them."""

    released: str = ""
    blanks: str = ""

    def release(self, text: str) -> str:
        text = self.blanks + text
        ready = text.rstrip()
        self.blanks = text[len(ready) :]
        self.released += ready
        return ready

    def rest_of(self, whole: str) -> str:
        if not self.released:
            return whole
        released, whole = self.released.lstrip(), whole.lstrip()
        return whole[len(released) :] if whole.startswith(released) else ""


def _deltas(reasoning: str, text: str) -> list[Event]:
    events: list[Event] = []
    if reasoning:
        events.append(ReasoningDelta(reasoning))
    if text:
        events.append(TextDelta(text))
    return events


class ParserDriver:
    def __init__(self, parser: ChatParser, most_calls: int | None) -> None:
        self._parser, self._most_calls = parser, most_calls
        self._reasoning, self._text = _Channel(), _Channel()

    def feed(self, token: Token) -> list[Event]:
        new = self._parser.feed(token.text, [token.id])
        return _deltas(self._reasoning.release(new.reasoning), self._text.release(new.content))

    def finish(self, text: str, token_ids: list[int]) -> list[Event]:
        whole = self._parser.whole(text, token_ids)
        events = _deltas(
            self._reasoning.rest_of(whole.reasoning), self._text.rest_of(whole.content)
        )
        for call in whole.calls[: self._most_calls]:
            events += ToolCallStart(call.id, call.name), ToolArgumentsDelta(call.arguments)
        return events

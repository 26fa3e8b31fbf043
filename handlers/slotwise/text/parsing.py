"""Drives a tool and reasoning parser, and turns what it finds into events.

A streaming parser can disagree with a parse of the whole text. So at the end the whole text is
parsed, and gives whatever has not been released yet. Tool calls come in one of two ways:

- They wait for that last parse.
- With `streams_calls`, they are released as they are made, and the last parse only completes them.
  The parser is then fed for a whole reply too, so that it has the same calls as the stream.
"""

import json
from collections import abc
from dataclasses import dataclass

from slotwise.common.errors import RequestError
from slotwise.protocol.engine import ChatParser, ParsedCall, RenderedChat
from slotwise.protocol.events import (
    NO_TOKEN,
    Event,
    ReasoningDelta,
    TextDelta,
    Token,
    ToolArgumentsDelta,
    ToolCallStart,
)
from slotwise.protocol.jobs import Conversation

_LONGEST_ENDING = 64  # characters of a call's arguments that a streaming parser may hold back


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


def _value(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _missing_arguments(sent: str, whole: str) -> str:
    """Return what completes a call's streamed arguments, which may be spaced unlike the whole."""
    if whole.startswith(sent):
        return whole[len(sent) :]
    expected = _value(whole)
    if expected is None or _value(sent) is not None:
        return ""
    for size in range(1, min(len(whole), _LONGEST_ENDING) + 1):
        if _value(sent + whole[-size:]) == expected:
            return whole[-size:]
    raise RequestError("option.tool_call_parser streamed other arguments than the model wrote", 500)


class ParserDriver:
    def __init__(self, chat: Conversation, rendered: RenderedChat) -> None:
        assert rendered.new_parser
        self._parser: ChatParser = rendered.new_parser()
        self._most_calls = None if chat.parallel_tool_calls else 1
        self._streams_calls = chat.streams_calls
        self._is_fed = chat.streams or chat.streams_calls or rendered.is_read_by_token
        self._is_releasing = True
        self._reasoning, self._text = _Channel(), _Channel()
        self._sent: list[str] = []  # the arguments so far of each call that has started

    def feed(self, token: Token, is_last: bool = False) -> list[Event]:
        if not self._is_fed:
            return []
        new = self._parser.feed(token.text, [] if token.id == NO_TOKEN else [token.id], is_last)
        events: list[Event] = []
        if not self._is_releasing:
            return events
        if not self._sent:  # text that follows a call waits, since the call may not be complete
            events = _deltas(
                self._reasoning.release(new.reasoning), self._text.release(new.content)
            )
        for call in new.calls:
            if not self._may_release(call):
                self._is_releasing = False
                break
            events += self._release(call)
        return events

    def _may_release(self, call: ParsedCall) -> bool:
        if not self._streams_calls or not (call.name or self._sent):
            return False
        if not (call.name and self._sent):
            return True
        # Once another call has started, nothing can be added to the one before it.
        return len(self._sent) != self._most_calls and _value(self._sent[-1]) is not None

    def _release(self, call: ParsedCall) -> list[Event]:
        events: list[Event] = []
        if call.name:
            self._sent.append("")
            events.append(ToolCallStart(call.id, call.name))
        if call.arguments:
            self._sent[-1] += call.arguments
            events.append(ToolArgumentsDelta(call.arguments))
        return events

    def _rest_of_calls(self, calls: abc.Sequence[ParsedCall]) -> list[Event]:
        events, started = [], len(self._sent)
        if started:
            missing = _missing_arguments(self._sent[-1], calls[started - 1].arguments)
            events = self._release(ParsedCall(None, "", missing))
        for call in calls[started : self._most_calls]:
            events += self._release(call)
        return events

    def finish(self, last: Token, text: str, token_ids: list[int], is_cut_off: bool) -> list[Event]:
        """`text` and `token_ids` are the whole sequence's, with its `last` token."""
        events = self.feed(last, is_last=True) if self._streams_calls else []
        whole = self._parser.whole(text, token_ids)
        if len(whole.calls) < len(self._sent):
            # The last parse found a broken call, and gives it and all that follows as text.
            return events + _deltas("", "" if is_cut_off else self._text.rest_of(whole.content))
        reasoning = self._reasoning.rest_of(whole.reasoning)
        content = self._text.rest_of(whole.content)
        if self._sent:
            after = _deltas(reasoning.strip(), content.strip())
            return events + self._rest_of_calls(whole.calls) + after
        return events + _deltas(reasoning, content) + self._rest_of_calls(whole.calls)

"""Drives a tool and reasoning parser, and turns what it finds into events.

The parser is fed token by token whether or not the reply streams, so both have the same content.
Stop strings apply to the answer's text alone: not to the reasoning, and not inside a call.
"""

from slotwise.chat.calls import CallEvent, CallGate
from slotwise.chat.markers import MarkerMask
from slotwise.common.errors import RequestError, show
from slotwise.protocol.chat import Call, CallsEnd, ChatParser, Conversation, Piece
from slotwise.protocol.events import (
    NO_TOKEN,
    Event,
    ReasoningDelta,
    TextDelta,
    Token,
    ToolArgumentsDelta,
    ToolCallStart,
)
from slotwise.text.stops import StopStrings


class _Channel:
    """Holds back the trailing blanks of the reasoning or the text, which may belong to a marker."""

    def __init__(self, trims: bool, keeps_first_blanks: bool) -> None:
        self._trims, self._blanks = trims, ""
        self._keeps_first_blanks = keeps_first_blanks or not trims
        self.has_begun = False

    def release(self, text: str) -> str:
        text = self._blanks + text
        if not (self.has_begun or self._keeps_first_blanks):
            text = text.lstrip()
        ready = text.rstrip()
        self._blanks = text[len(ready) :]
        self.has_begun = self.has_begun or bool(ready)
        return ready

    def last_blanks(self) -> str:
        blanks, self._blanks = self._blanks, ""
        return "" if self._trims else blanks


class ParserDriver:
    def __init__(self, chat: Conversation, parser: ChatParser, neutral_ids: list[int]) -> None:
        """`neutral_ids` stand in for a marker's token where that is only text."""
        self._parser, self._neutral_ids = parser, neutral_ids
        self._mask = MarkerMask()
        self._calls = CallGate(chat.streams, None if chat.parallel_tool_calls else 1)
        self._reasoning = _Channel(parser.trims, False)
        self._text = _Channel(parser.trims, chat.continue_final_message)
        self._after_calls: list[Piece] = []  # text that came before the calls were closed
        self._has_called, self._excluded_tools = False, chat.excluded_tools
        self.stops: StopStrings | None = None

    @property
    def has_ended(self) -> bool:
        """Say whether the reply is complete, although the model would go on."""
        return self._calls.is_full or bool(self.stops and self.stops.matched)

    @property
    def awaited_call(self) -> str | None:
        return self._calls.awaited

    def feed(self, token: Token, is_last: bool = False, is_cut_off: bool = False) -> list[Event]:
        text = self._mask.hide(token.text)
        ids = [] if token.id == NO_TOKEN else [token.id]
        pieces = self._parser.feed(text, ids if text == token.text else self._neutral_ids, is_last)
        events: list[Event] = []
        for piece in pieces:
            if not self.has_ended:
                events += self._take(piece, is_cut_off)
        if is_last or self.has_ended:
            events += self._flush_text(is_end=True)
        return events

    def _take(self, piece: Piece, is_cut_off: bool) -> list[Event]:
        restore = self._mask.restore
        if isinstance(piece, ToolCallStart):
            self._calls.start(ToolCallStart(piece.id, restore(piece.name)))
            return []
        if isinstance(piece, ToolArgumentsDelta):
            return self._of_calls(self._calls.add_arguments(restore(piece.text)))
        if isinstance(piece, CallsEnd):
            calls = [Call(one.id, restore(one.name), restore(one.arguments)) for one in piece.calls]
            ending = CallsEnd(restore(piece.text), calls)
            events = self._of_calls(self._calls.end(ending, is_cut_off))
            waiting, self._after_calls = self._after_calls, []
            return events + [event for one in waiting for event in self._take(one, is_cut_off)]
        if self._calls.is_open:
            self._after_calls.append(piece)
            return []
        if piece.text.strip():
            self._mask.reset()
        if isinstance(piece, TextDelta):
            return self._answer(restore(piece.text))
        text = self._reasoning.release(restore(piece.text))
        return [ReasoningDelta(text)] if text else []

    def _of_calls(self, released: list[CallEvent]) -> list[Event]:
        events: list[Event] = []
        for event in released:
            if isinstance(event, TextDelta):
                events += self._answer(event.text)
            elif isinstance(event, ToolCallStart):
                if event.name in self._excluded_tools:
                    raise RequestError(
                        f"the model called {show(event.name)}, which tool_choice does not allow; "
                        "try again",
                        500,
                    )
                events += [*self._flush_text(is_end=False), event]
                self._has_called = True
            elif event.text:
                events.append(event)
        return events

    def _answer(self, text: str) -> list[Event]:
        events: list[Event] = []
        if blanks := self._reasoning.last_blanks():
            events.append(ReasoningDelta(blanks))
        if self.stops:
            # The blanks after a marker are no part of the answer, so "\n" must not stop at them.
            follows_marker = self._reasoning.has_begun or self._has_called
            skipped = 0
            if follows_marker and not self._text.has_begun:
                skipped = len(text) - len(text.lstrip())
            text = text[:skipped] + self.stops.feed(text[skipped:])
        if text := self._text.release(text):
            events.append(TextDelta(text))
        return events

    def _flush_text(self, is_end: bool) -> list[Event]:
        """Release what waited for a stop string. Blanks that only stand between calls are left."""
        events: list[Event] = []
        if blanks := self._reasoning.last_blanks():
            events.append(ReasoningDelta(blanks))
        text = self._text.release(self.stops.flush()) if self.stops else ""
        blanks_follow_text = self._text.has_begun and (text or not self._has_called)
        is_plain_reply = is_end and not (self._has_called or self._reasoning.has_begun)
        if blanks_follow_text or is_plain_reply:
            text += self._text.last_blanks()
        return [*events, TextDelta(text)] if text else events

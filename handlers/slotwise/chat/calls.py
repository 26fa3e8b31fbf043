"""Lets only whole tool calls through, while their arguments still stream as they are made.

A call is whole when its arguments are one JSON object. Whatever else the model wrote as a call
becomes text. A stream cannot take back a call that it has begun, so it fails instead. A call that
the token limit cuts off stays as it is, and the reply says that it was cut off.
"""

import re
from dataclasses import dataclass, field

import pydantic_core

from slotwise.chat.call_scanner import ObjectEnd
from slotwise.common.errors import RequestError
from slotwise.protocol.chat import Call, CallsEnd
from slotwise.protocol.events import TextDelta, ToolArgumentsDelta, ToolCallStart

CallEvent = TextDelta | ToolCallStart | ToolArgumentsDelta
_LONGEST_ENDING = 64  # characters of a call's arguments that a streaming parser may hold back
# What may follow a call's last arguments: the brackets that close it, and markers.
_ONLY_FORMAT = re.compile(r"(?:[\s}\],`]|<[^<>\s]*>?)*")


def _value(text: str) -> object:
    try:
        return pydantic_core.from_json(text, allow_inf_nan=False)
    except (ValueError, TypeError):  # the second is for half of a surrogate pair
        return None


def is_object(text: str) -> bool:
    return isinstance(_value(text), dict)


def free_text(arguments: str) -> str:
    """Return the one argument that a custom tool was offered with, or else all that was written."""
    try:
        value = pydantic_core.from_json(arguments, allow_partial="trailing-strings")
    except ValueError:
        return arguments
    if isinstance(value, dict) and list(value) == ["input"] and isinstance(value["input"], str):
        return value["input"]
    return arguments


def _as_object(arguments: str) -> str | None:
    """Some models write the object inside a string, as OpenAI's API does."""
    value = _value(arguments)
    if isinstance(value, str):
        arguments, value = value, _value(value)
    return arguments if isinstance(value, dict) else None


def _missing_end(sent: str, whole: str) -> str:
    """Return what completes a call's streamed arguments, which may be spaced unlike the whole."""
    if whole.startswith(sent):
        return whole[len(sent) :]
    expected = _value(whole)
    endings = (whole[-size:] for size in range(1, min(len(whole), _LONGEST_ENDING) + 1))
    return next((ending for ending in endings if _value(sent + ending) == expected), "")


@dataclass(slots=True)
class _Begun:
    start: ToolCallStart
    end: ObjectEnd = field(default_factory=ObjectEnd)
    parts: list[str] = field(default_factory=list)

    @property
    def arguments(self) -> str:
        return "".join(self.parts)

    @property
    def is_whole(self) -> bool:
        return not self.end.depth and is_object(self.arguments)


class CallGate:
    """Takes a parser's pieces about calls, and returns the events that may go out."""

    def __init__(self, streams: bool, max_calls: int | None) -> None:
        self._streams, self._max_calls = streams, max_calls
        self._named: ToolCallStart | None = None  # a call whose arguments have not begun
        self._begun: list[_Begun] = []  # since the last CallsEnd
        self._is_waiting = False  # for the CallsEnd, since a call did not stream well
        self._count = 0
        self.is_full = False  # the model has begun one call more than the caller allows

    @property
    def is_open(self) -> bool:
        return bool(self._named or self._begun or self._is_waiting)

    @property
    def awaited(self) -> str | None:
        """The name of the call whose arguments are to come next."""
        return self._named.name if self._named and not self._is_waiting else None

    def _has_room(self) -> bool:
        self.is_full = self._count == self._max_calls
        self._count += not self.is_full
        return not self.is_full

    def start(self, start: ToolCallStart) -> None:
        # Once another call has started, nothing can be added to the one before it.
        if self._named or (self._begun and not self._begun[-1].is_whole):
            self._is_waiting = True
        self._named = start

    def add_arguments(self, text: str) -> list[CallEvent]:
        events: list[CallEvent] = []
        if self._is_waiting or self.is_full:
            return events
        if self._named:
            text = text.lstrip()
            if not text.startswith("{"):
                self._is_waiting = bool(text)
                return events
            if not self._has_room():
                return self.end(CallsEnd("", ()), is_cut_off=False)
            events.append(self._named)
            self._begun.append(_Begun(self._named))
            self._named = None
        elif not self._begun or not self._begun[-1].end.depth:
            return events  # a parser has run past the end of the object
        call = self._begun[-1]
        call.parts.append(text[: call.end.find(text)])
        return [*events, ToolArgumentsDelta(call.parts[-1])] if self._streams else []

    def end(self, ending: CallsEnd, is_cut_off: bool) -> list[CallEvent]:
        begun, self._begun, self._named, self._is_waiting = self._begun, [], None, False
        read = [(call, _as_object(call.arguments)) for call in ending.calls]
        calls = [Call(call.id, call.name, arguments) for call, arguments in read if arguments]
        is_sound = bool(calls) and len(calls) == len(read)
        events: list[CallEvent] = []
        if begun and not begun[-1].is_whole:
            last = begun[-1]
            if is_sound and len(calls) >= len(begun):
                missing = _missing_end(last.arguments, calls[len(begun) - 1].arguments)
                last.end.find(missing)
                last.parts.append(missing)
                if self._streams:
                    events.append(ToolArgumentsDelta(missing))
            if not (last.is_whole or is_cut_off):
                return self._take_back(begun, ending.text)
        if not self._streams:
            for call in begun:
                events += [call.start, ToolArgumentsDelta(call.arguments)]
        if not is_sound:
            if begun and not begun[-1].is_whole:
                return events
            return [*events, TextDelta(_rest(ending.text, begun))]
        for whole in calls[len(begun) :]:
            if self._has_room():
                events += [ToolCallStart(whole.id, whole.name), ToolArgumentsDelta(whole.arguments)]
        return events

    def _take_back(self, begun: list[_Begun], text: str) -> list[CallEvent]:
        if self._streams:
            raise RequestError(
                "the model wrote a tool call whose arguments are not valid JSON; "
                "do not run it, and try again",
                500,
            )
        self._count -= len(begun)
        return [TextDelta(text)]


def _rest(text: str, begun: list[_Begun]) -> str:
    """Return what a broken group of calls has beyond those that were whole."""
    if not begun:
        return text
    position = 0
    for call in begun:
        found = text.find(call.arguments, position)
        if found < 0:  # the parser has written the arguments anew, so their place is not known
            return text
        position = found + len(call.arguments)
    return "" if _ONLY_FORMAT.fullmatch(text, position) else text[position:]

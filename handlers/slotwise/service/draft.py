"""The events of a reply whose calls are not yet checked: those held back, and where calls begin."""

from collections.abc import Iterator

from slotwise.protocol.events import (
    Event,
    Events,
    Finished,
    Output,
    Token,
    ToolArgumentsDelta,
    ToolCallStart,
)


class Draft:
    def __init__(self) -> None:
        self._tokens_released = 0  # up to the last one for which the parser released anything
        self.tokens_before_calls: list[int] = []  # that count, as each call was begun
        self.ends_in_call = False  # nothing has followed the last call's arguments
        self._held: list[Events] = []
        self._replacements: dict[int, str] = {}  # new arguments, by the index of the call
        self._added_tokens: list[Event] = []
        self.cut_off: Finished | None = None  # the reply now ends inside the last replacement

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def note(self, output: Output, events: Events) -> None:
        """Take each token's events, whether or not they are held."""
        while len(self.tokens_before_calls) < len(output.tool_calls):
            self.tokens_before_calls.append(self._tokens_released)
        if len(events) > 1:
            self._tokens_released = len(output.ids)
        for event in events:
            if not isinstance(event, Token | Finished):
                self.ends_in_call = isinstance(event, ToolCallStart | ToolArgumentsDelta)

    def hold(self, events: Events) -> None:
        self._held.append(events)

    def add_token(self, _: Output, events: Events) -> None:
        """Take a token of a rewritten call, which the reply counts after the draft's own."""
        self._added_tokens.append(events[0])

    def replace(self, index: int, arguments: str, cut_off: Finished | None) -> None:
        """Give a held call other arguments. With none, it is left out."""
        self._replacements[index], self.cut_off = arguments, cut_off

    def release(self) -> Iterator[Events]:
        held, self._held = self._held, []
        released = list(self._with_replacements(held))
        if released:
            *last_events, finished = released.pop()
            released += [tuple(last_events), *((token,) for token in self._added_tokens)]
            released[-1] += (self.cut_off or finished,)
        return iter(released)

    def _with_replacements(self, held: list[Events]) -> Iterator[Events]:
        held_calls = sum(type(event) is ToolCallStart for events in held for event in events)
        index = len(self.tokens_before_calls) - held_calls - 1  # of the call that began last
        has_ended = False
        for events in held:
            kept: list[Event] = []
            for event in events:
                index += type(event) is ToolCallStart
                is_of_call = isinstance(event, ToolCallStart | ToolArgumentsDelta)
                if isinstance(event, Token | Finished):
                    kept.append(event)
                elif has_ended:
                    continue
                elif not (is_of_call and index in self._replacements):
                    kept.append(event)
                elif type(event) is ToolCallStart:
                    if arguments := self._replacements[index]:
                        kept += [event, ToolArgumentsDelta(arguments)]
                    has_ended = bool(self.cut_off) and index == max(self._replacements)
            yield tuple(kept)

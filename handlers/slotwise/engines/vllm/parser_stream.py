"""Reads one sequence with vLLM's parsers, and makes up for what their streaming half leaves out.

They may hold back the end of a call, give up on one, or drop the text around it. So each call is
also parsed whole when it closes, and the whole text is parsed at the end if no call was seen.
"""

from collections.abc import Callable
from typing import Any

from slotwise.common import logs
from slotwise.engines.base import accepted
from slotwise.protocol.chat import Call, CallsEnd, Piece
from slotwise.protocol.events import ReasoningDelta, TextDelta, ToolArgumentsDelta, ToolCallStart
from slotwise.text.stops import StopStrings

# Most families put each call between these, with nothing else that belongs to the format.
_OPEN, _CLOSE = "<tool_call>", "</tool_call>"


def _rest(whole: str | None, released: list[str]) -> str:
    whole, sent = whole or "", "".join(released)
    if not sent:
        return whole
    whole, sent = whole.lstrip(), sent.lstrip()
    return whole[len(sent) :] if whole.startswith(sent) else ""


class _Tags:
    """Follows the tags around calls."""

    def __init__(self) -> None:
        self._next = StopStrings([_OPEN], include=False)
        self.call: list[str] | None = None  # the text of the open call
        self.has_opened = False

    def feed(self, text: str, is_last: bool) -> tuple[str, str | None]:
        """Return the new text outside calls, and the text of a call if that has closed."""
        outside, closed = "", None
        while text and closed is None:
            before = self._next.feed(text)
            text = self._next.after_match
            if self.call is None:
                outside += before
            else:
                self.call.append(before)
            if self._next.matched and self.call is None:
                self.call, self.has_opened = [_OPEN], True
                self._next = StopStrings([_CLOSE], include=True)
            elif self._next.matched and self.call is not None:
                closed, self.call = "".join(self.call), None
                self._next = StopStrings([_OPEN], include=False)
                outside += self._next.feed(text)
        if is_last and self.call is not None:
            closed, self.call = "".join(self.call) + self._next.flush(), None
        elif is_last:
            outside += self._next.flush()
        return outside, closed


class ParserStream:
    trims = False

    def __init__(self, new_parser: Callable[[], Any], request: Any, prompt_ids: list[int]) -> None:
        self._new_parser, self._request, self._prompt_ids = new_parser, request, prompt_ids
        self._streaming = new_parser()
        self._tool_parser = getattr(self._streaming, "tool_parser", None)
        opening = getattr(self._tool_parser, "tool_call_start_token", None)
        has_tags = opening == _OPEN and request.tool_choice == "auto"
        self._tags = _Tags() if has_tags else None
        # Hermes' parser passes on unchanged all that comes before a "<", but slowly.
        is_hermes = type(self._tool_parser).__name__ == "Hermes2ProToolParser"
        has_reasoning = getattr(self._streaming, "reasoning_parser", True)
        self._is_plain_so_far = has_tags and is_hermes and not has_reasoning
        self._call_index: int | None = None
        self._text: list[str] = []
        self._ids: list[int] = []
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._content_before_calls: str | None = None  # None until a call has begun

    def feed(self, text: str, token_ids: list[int], is_last: bool) -> list[Piece]:
        self._text.append(text)
        self._ids += token_ids
        if self._is_plain_so_far and "<" not in text:
            self._content.append(text)
            return [TextDelta(text), CallsEnd("", ())] if is_last else [TextDelta(text)]
        self._is_plain_so_far = False
        reasoning, content, calls = self._delta(text, token_ids, is_last)
        pieces: list[Piece] = []
        if reasoning:
            self._reasoning.append(reasoning)
            pieces.append(ReasoningDelta(reasoning))
        if self._tags and reasoning and not self._tags.has_opened:
            self._tags = _Tags()  # a tag inside the reasoning opens no call
        elif self._tags:
            had_opened, was_open = self._tags.has_opened, self._tags.call is not None
            outside, closed = self._tags.feed(text, is_last)
            if self._tags.has_opened:
                before: list[Piece] = (
                    [] if was_open else [TextDelta(outside if had_opened else content)]
                )
                after: list[Piece] = [TextDelta(outside)] if was_open and outside else []
                if closed is not None:
                    calls.append(self._read_call(closed))
                elif self._tags.call is None:
                    calls = []
                return pieces + before + calls + after
        if content:
            self._content.append(content)
            pieces.append(TextDelta(content))
        if calls and self._content_before_calls is None:
            self._content_before_calls = "".join(self._content)
        return pieces + calls + (self._finish() if is_last else [])

    def _delta(self, text: str, ids: list[int], is_last: bool) -> tuple[str, str, list[Piece]]:
        if self._streaming is None:
            return "", "", []
        parse = self._streaming.parse_delta
        try:
            delta = parse(text, ids, self._request, self._prompt_ids, finished=is_last)
        except Exception as error:  # the finished text is read afresh, so nothing is lost
            logs.about_request("vLLM's streaming parser failed", error)
            delta, self._streaming = None, None
        if delta is None:
            return "", "", []
        calls: list[Piece] = []
        for call in delta.tool_calls or ():
            if call.function is None:
                continue
            if call.index != self._call_index:
                if not call.function.name:  # such a call is left to the whole parse
                    self._streaming = None
                    break
                self._call_index = call.index
                calls.append(ToolCallStart(call.id, call.function.name))
            calls.append(ToolArgumentsDelta(call.function.arguments or ""))
        return delta.reasoning or "", delta.content or "", calls

    def _read_call(self, text: str) -> CallsEnd:
        parser = self._new_parser().tool_parser
        found = parser.extract_tool_calls(text, request=self._request).tool_calls
        calls = [Call(call.id, call.function.name, call.function.arguments) for call in found]
        if not calls:  # the streaming parser loses count after a broken call
            self._streaming = None
        return CallsEnd(text, calls)

    def _finish(self) -> list[Piece]:
        parse, text = self._new_parser().parse, "".join(self._text)
        offered = accepted(parse, enable_auto_tools=True, model_output_token_ids=self._ids)
        reasoning, content, found = parse(text, self._request, **offered)
        calls = [Call(call.id, call.name, call.arguments) for call in found or ()]
        rest = _rest(content, self._content)
        pieces: list[Piece] = [ReasoningDelta(_rest(reasoning, self._reasoning))]
        if not calls:
            return [*pieces, CallsEnd(rest, ())]
        return [*pieces, TextDelta(rest), CallsEnd(self._text_of_calls(text), calls)]

    def _text_of_calls(self, text: str) -> str:
        """Return the text without what has been released before the calls and after them."""
        content, before = "".join(self._content), self._content_before_calls
        if before is None:
            before = content
        if released := before or "".join(self._reasoning):
            text = text.partition(released)[2] or text
        return text.removesuffix(content[len(before) :])

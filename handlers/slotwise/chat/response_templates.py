"""Reasoning and tool calls by transformers' response templates, which describe a model's format."""

import json
from collections.abc import Callable
from typing import Any

import regex

from slotwise.chat.call_scanner import CallScanner
from slotwise.chat.schemas import for_parser
from slotwise.common.errors import LoadError, describe
from slotwise.common.types import Json
from slotwise.protocol.chat import Call, CallsEnd, Conversation, Piece
from slotwise.protocol.engine import RenderedChat
from slotwise.protocol.events import ReasoningDelta, TextDelta
from slotwise.settings.model import Settings
from slotwise.text.vocabulary import Vocabulary

_REASONING_FIELDS = {"thinking", "reasoning", "reasoning_content"}
_CALL_KEYS = {"name", "arguments", "parameters", "id", "type"}
_BROKEN_FORMAT = (ValueError, LookupError, TypeError, AttributeError)
# What may stand between a call's tagged arguments: blanks, commas, and tags that name nothing.
_BETWEEN_ARGUMENTS = regex.compile(r"(?:[\s,]|<[^<>\s=]*>)*")


def _calls(value: Any) -> list[Call]:
    """Return nothing if any is no call. An unknown key may hold the arguments, so it is none."""
    calls = []
    for call in value if isinstance(value, list) else [value]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or function.keys() - _CALL_KEYS:
            return []
        name, arguments = (
            function.get("name"),
            function.get("arguments", function.get("parameters")),
        )
        if not (name and isinstance(name, str)):
            return []
        if not isinstance(arguments, str):
            arguments = json.dumps({} if arguments is None else arguments, ensure_ascii=False)
        calls.append(Call(None, name, arguments))
    return calls


def _marker(field: Json, side: str) -> str:
    """Return a regex for a field's open or close marker, which may be empty."""
    literals = field.get(side) or []
    literals = [literals] if isinstance(literals, str) else literals
    return str(field.get(f"{side}_pattern") or "|".join(map(regex.escape, literals)))


def _without_reasoning(fields: Json) -> Json:
    return {name: field for name, field in fields.items() if name not in _REASONING_FIELDS}


def _names_itself(field: Json) -> bool:
    """Say whether the text between a call's markers is JSON with the tool's name in it."""
    return field.get("content") == "json" and not regex.compile(_marker(field, "open")).groupindex


def _is_all_read(field: Json, body: str) -> bool:
    """transformers picks out the tagged arguments that it finds, and passes over the rest."""
    if field.get("content") != "xml-inline":
        return True
    rest = regex.sub(field["content_args"]["tag_pattern"], "", body, flags=regex.DOTALL)
    return bool(_BETWEEN_ARGUMENTS.fullmatch(rest))


class _Parser:
    """A call that is written as JSON is released as it comes, and any other when it is complete.

    transformers' parser leaves markers out of its events and cannot go on after a broken call. So
    the model's text is kept here too, and a new parser takes over where that is needed.
    """

    trims = True

    def __init__(
        self, new: Callable[[Json, str], Any], fields: Json, prompt: str, vocabulary: Vocabulary
    ) -> None:
        self._new, self._fields, self._vocabulary = new, fields, vocabulary
        self._call_field: Json = fields.get("tool_calls", {})
        self._parser = new(fields, prompt)
        self._recent = ""  # what the model has written since the last release
        self._body: list[str] | None = None  # between the markers, while a call is open
        self._scanner: CallScanner | None = None
        self._end_token = ""  # as text, if it is part of a call's close marker
        # Once the answer has begun, a reasoning marker in it is only text.
        is_unmarked = "content" in fields and not _marker(fields["content"], "open")
        self._may_reason = is_unmarked and bool(fields.keys() & _REASONING_FIELDS)

    def feed(self, text: str, token_ids: list[int], is_last: bool) -> list[Piece]:
        if is_last and self._body is not None:
            self._end_token = self._closing_end_token(text, token_ids)
            text += self._end_token
        self._recent += text
        pieces: list[Piece] = []
        try:
            events = self._parser.feed(text)
            pieces += self._take_all(events)
            if self._may_reason and events and _is_answer(events[-1]):
                pieces += self._stop_reading_reasoning()
            if is_last:
                pieces += self._take_all(self._parser.finalize()[1], is_last)
        except _BROKEN_FORMAT:
            pieces += self._give_up_call()
        return pieces

    def _closing_end_token(self, text: str, token_ids: list[int]) -> str:
        """The token that ends a reply comes with no text, but Llama 3 closes a call with it."""
        end = self._vocabulary.decode(token_ids, skip_special=False)
        if text.endswith(end):
            return ""
        written = self._recent + text
        closing = regex.search(f"(?:{_marker(self._call_field, 'close')})\\Z", written + end)
        return end if closing and closing.start() <= len(written) else ""

    def _take_all(self, events: list[Json], is_last: bool = False) -> list[Piece]:
        pieces: list[Piece] = []
        for event in events:
            pieces += self._take(event)
            if self._may_reason and self._ends_reasoning(event):
                self._pass_marker(_marker(self._fields[event["field"]], "close"))
                pieces += self._stop_reading_reasoning()
                return pieces + (self._take_all(self._parser.finalize()[1]) if is_last else [])
        return pieces

    def _ends_reasoning(self, event: Json) -> bool:
        """A pattern may open reasoning wherever a close marker follows, so it is used only once."""
        is_close = event["type"] == "region_close" and event["field"] in _REASONING_FIELDS
        return is_close and "open_pattern" in self._fields[event["field"]]

    def _pass_marker(self, marker: str) -> None:
        if found := regex.search(marker, self._recent, regex.DOTALL):
            self._recent = self._recent[found.end() :]

    def _stop_reading_reasoning(self) -> list[Piece]:
        self._may_reason = False
        self._fields = _without_reasoning(self._fields)
        self._parser = self._new(self._fields, "")
        return self._take_all(self._parser.feed(self._recent))

    def _pass(self, text: str) -> None:
        found = self._recent.rfind(text) if text.strip() else self._recent.find(text)
        if found >= 0:
            self._recent = self._recent[found + len(text) :]

    def _call_text(self) -> str:
        """Take the call that has just ended, with its markers, from what the model has written."""
        field = self._call_field
        opening = regex.search(_marker(field, "open"), self._recent, regex.DOTALL)
        start, end = opening.span() if opening else (0, 0)
        closing = regex.search(_marker(field, "close") or r"\Z", self._recent, regex.DOTALL, end)
        end = closing.end() if closing else len(self._recent)
        text, self._recent = self._recent[start:end], self._recent[end:]
        self._body = self._scanner = None
        return text.removesuffix(self._end_token)

    def _give_up_call(self) -> list[Piece]:
        pieces: list[Piece] = [CallsEnd(self._call_text(), ()), TextDelta(self._recent)]
        self._parser, self._recent = self._new(self._fields, ""), ""
        return pieces

    def _take(self, event: Json) -> list[Piece]:
        field, kind = event["field"], event["type"]
        if field == "tool_calls":
            return self._take_call(event)
        if kind != "region_chunk":
            return []
        self._pass(event["text"])
        # A field of another name has no place of its own in any reply.
        return [(ReasoningDelta if field in _REASONING_FIELDS else TextDelta)(event["text"])]

    def _take_call(self, event: Json) -> list[Piece]:
        if self._body is None:
            self._body = []
            self._scanner = CallScanner() if _names_itself(self._call_field) else None
        if event["type"] == "region_close":
            is_whole = _is_all_read(self._call_field, "".join(self._body))
            return [CallsEnd(self._call_text(), _calls(event["value"]) if is_whole else ())]
        self._body.append(event.get("text", ""))
        return list(self._scanner.feed(self._body[-1])) if self._scanner else []


def _is_answer(event: Json) -> bool:
    return event["field"] == "content" and bool(event.get("text", "").strip())


class ResponseTemplate:
    """The template in option.response_template, or else the tokenizer's, or the derived one."""

    def __init__(
        self, settings: Settings, tokenizer: Any, vocabulary: Vocabulary, derived: Json
    ) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        given = settings.read_response_template()
        self._template: Json = given or {}
        if not hasattr(tokenizer, "get_response_parser"):
            if given:
                raise LoadError("option.response_template needs a newer release of transformers")
        elif given:
            try:
                tokenizer.get_response_parser(given, prefix="")
            except (ValueError, TypeError) as error:
                raise LoadError(f"option.response_template is wrong: {describe(error)}") from None
        else:
            self._template = getattr(tokenizer, "response_template", None) or derived
        self._reads_reasoning = settings.enable_reasoning
        # On vLLM, as in `vllm serve`, the tokenizer's own template does not split a plain chat.
        self._reads_plain_chats = bool(given or derived) or settings.engine != "vllm"

    def add_parser(self, chat: Conversation, rendered: RenderedChat) -> None:
        fields = dict(self._template.get("fields", {}))
        if not chat.may_call:
            fields.pop("tool_calls", None)
        if not self._reads_reasoning:
            fields = _without_reasoning(fields)
        if not fields.keys() - {"content"} or not (chat.may_call or self._reads_plain_chats):
            return
        if all(_marker(field, "open") for field in fields.values()) and "content" not in fields:
            fields["content"] = {}  # or transformers would drop the text between the fields
        prompt = self._vocabulary.decode(rendered.token_ids, skip_special=False)
        tools = [for_parser(tool) for tool in chat.tools] or None

        def new(wanted: Json, prefix: str) -> Any:
            template = {**self._template, "fields": wanted}
            return self._tokenizer.get_response_parser(template, prefix=prefix, tools=tools)

        rendered.new_parser = lambda: _Parser(new, fields, prompt, self._vocabulary)
        rendered.finds_calls = "tool_calls" in fields
        for name in fields.keys() & _REASONING_FIELDS:
            close = fields[name].get("close") or ""
            rendered.reasoning_end = close if isinstance(close, str) else close[0]
        rendered.keep_special_tokens = True  # the template's markers may be special tokens

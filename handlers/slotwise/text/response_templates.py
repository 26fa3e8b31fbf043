"""Reasoning and tool calls by transformers' response templates, which describe a model's format."""

import json
from typing import Any

from slotwise.common.errors import LoadError, describe
from slotwise.common.types import Json
from slotwise.protocol.engine import ParsedCall, ParsedChat, RenderedChat
from slotwise.protocol.jobs import Conversation
from slotwise.settings.model import Settings
from slotwise.text.call_scanner import CallScanner
from slotwise.text.vocabulary import Vocabulary

_REASONING_FIELDS = {"thinking", "reasoning", "reasoning_content"}


def _calls(value: Any) -> list[ParsedCall]:
    calls = []
    for call in value if isinstance(value, list) else [value]:
        function = call.get("function", call)
        arguments = function.get("arguments", function.get("parameters")) or {}
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        calls.append(ParsedCall(None, str(function["name"]), arguments))
    return calls


class _Parser:
    """A call that is written as JSON is released as it comes, and any other when it is complete."""

    def __init__(self, parser: Any, continues: bool) -> None:
        self._continues = continues  # the text goes on from a message, so its first blank matters
        self._parser = parser  # None once it has failed. The rest of the text is then content
        self._fed = 0
        self._texts = {"reasoning": "", "content": ""}
        self._calls: list[ParsedCall] = []
        self._begin_call()

    def _begin_call(self) -> None:
        self._scanner, self._call_text, self._started = CallScanner(), "", 0

    def _add_text(self, channel: str, text: str) -> None:
        self._texts[channel] += text if self._texts[channel] or self._continues else text.lstrip()

    def _take(self, event: Json) -> list[ParsedCall]:
        field, kind = event["field"], event["type"]
        if field == "tool_calls" and kind == "region_chunk":
            self._call_text += event["text"]
            released = self._scanner.feed(event["text"])
            self._started += sum(bool(call.name) for call in released)
            return released
        if field == "tool_calls" and kind == "region_close":
            calls, started = _calls(event["value"]), self._started
            self._calls += calls
            self._begin_call()
            return calls[started:]
        if kind == "region_chunk" and (field == "content" or field in _REASONING_FIELDS):
            self._add_text("content" if field == "content" else "reasoning", event["text"])
        return []

    def _advance(self, text: str, is_end: bool) -> list[ParsedCall]:
        self._fed += len(text)
        if self._parser is None:
            self._add_text("content", text)
            return []
        released: list[ParsedCall] = []
        try:
            for event in self._parser.feed(text):
                released += self._take(event)
            for event in self._parser.finalize()[1] if is_end else ():
                released += self._take(event)
        except (ValueError, LookupError, TypeError, AttributeError):  # the model broke its format
            self._parser = None
            self._add_text("content", self._call_text)
        return released

    def feed(self, text: str, token_ids: list[int], is_last: bool) -> ParsedChat:
        reasoning, content = map(len, self._texts.values())
        calls = self._advance(text, is_end=False)
        texts = self._texts
        return ParsedChat(texts["reasoning"][reasoning:], texts["content"][content:], calls)

    def whole(self, text: str, token_ids: list[int]) -> ParsedChat:
        self._advance(text[self._fed :], is_end=True)
        reasoning, content = (text.rstrip() for text in self._texts.values())
        return ParsedChat(reasoning, content, self._calls)


class ResponseTemplate:
    """The template in option.response_template, or else the tokenizer's own, if there is one."""

    def __init__(self, settings: Settings, tokenizer: Any, vocabulary: Vocabulary) -> None:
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
            self._template = getattr(tokenizer, "response_template", None) or {}
        self._reads_reasoning = settings.enable_reasoning
        # On vLLM, as in `vllm serve`, a plain chat is split only if the operator asks for that.
        self._reads_plain_chats = bool(given) or settings.engine != "vllm"

    def add_parser(self, chat: Conversation, rendered: RenderedChat) -> None:
        fields = dict(self._template.get("fields", {}))
        if not chat.may_call:
            fields.pop("tool_calls", None)
        if not self._reads_reasoning:
            fields = {name: fields[name] for name in fields if name not in _REASONING_FIELDS}
        if not fields.keys() - {"content"} or not (chat.may_call or self._reads_plain_chats):
            return
        template = {**self._template, "fields": fields}
        prompt = self._vocabulary.decode(rendered.token_ids, skip_special=False)
        new = self._tokenizer.get_response_parser
        rendered.new_parser = lambda: _Parser(
            new(template, prefix=prompt, tools=chat.tools), chat.continue_final_message
        )
        rendered.finds_calls = "tool_calls" in fields
        rendered.keep_special_tokens = True  # the template's markers may be special tokens
        rendered.is_read_by_token = True

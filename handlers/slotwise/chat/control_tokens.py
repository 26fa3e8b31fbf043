"""Keeps a caller's text from becoming one of the tokens that structure a prompt.

A break is put inside each such token before the template is printed. `encoder.py` deletes it after
it has picked out the added tokens, so the model reads the same characters as ordinary text. Where
something else tokenises the prompt, the break is an invisible character that stays.
"""

import json
import re
from dataclasses import replace
from typing import Any

import orjson
import pydantic_core

from slotwise.chat.printer import arguments_object
from slotwise.protocol.chat import Call, Conversation, Message, Part, Role, TextPart

BREAK, WORD_JOINER = "\ufdd2", "\u2060"
ESCAPED_BREAK = "\\ufdd2"  # as JSON may write it
_TAG = re.compile(r"<.+>|\[.+\]")


class _Tokens:
    def __init__(self, tokens: list[str]) -> None:
        tokens = sorted((token for token in tokens if len(token) > 1), key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, tokens)) or "(?!)")
        in_json = (re.escape(_json(token)[1:-1]) for token in tokens)
        self.pattern_in_json = re.compile("|".join(in_json) or "(?!)")
        self._starts = {token[:end] for token in tokens for end in range(1, len(token))}
        self._longest = len(tokens[0]) if tokens else 0

    def broken(self, value: Any, mark: str) -> Any:
        """Break each token in a text, or in every text inside a JSON value."""
        if isinstance(value, str):
            return self.pattern.sub(lambda found: found[0][0] + mark + found[0][1:], value)
        if isinstance(value, dict):
            return {self.broken(k, mark): self.broken(v, mark) for k, v in value.items()}
        return [self.broken(item, mark) for item in value] if isinstance(value, list) else value

    def sealed(self, text: str, mark: str) -> str:
        """Keep the next part of a message from completing a token that this one begins."""
        end = text.rstrip()
        is_open = any(end[-size:] in self._starts for size in range(1, self._longest))
        return end + mark + text[len(end) :] if is_open else text


class ControlTokens:
    """A tag that is not special, such as <think>, stays a token in instructions and answers."""

    def __init__(self, tokenizer: Any) -> None:
        added = getattr(tokenizer, "added_tokens_decoder", {}).values()
        self._special = _Tokens([token.content for token in added if token.special])
        self._all = _Tokens([t.content for t in added if t.special or _TAG.fullmatch(t.content)])

    def _broken_call(self, call: Call, mark: str) -> Call:
        """A template gets the arguments parsed, which undoes an escape such as \\u003c for <."""
        every, arguments = self._all.broken, call.arguments
        given = arguments_object(arguments)
        if (broken := every(given, mark)) != given:
            arguments = json.dumps(broken, ensure_ascii=False)
        return Call(*every([call.id, call.name, arguments], mark))

    def _broken_message(self, message: Message, mark: str) -> Message:
        is_own = message.role in (Role.SYSTEM, Role.DEVELOPER, Role.ASSISTANT)
        tokens, content = self._special if is_own else self._all, message.content
        if isinstance(content, list):
            parts: list[Part] = []
            for part in content:
                if isinstance(part, TextPart):
                    text, is_last = tokens.broken(part.text, mark), len(parts) == len(content) - 1
                    parts.append(TextPart(text if is_last else tokens.sealed(text, mark)))
                else:
                    parts.append(part)
            content = parts
        else:
            content = tokens.broken(content, mark)
        every = self._all.broken
        return Message(
            every(message.role, mark),
            content,
            tuple(self._broken_call(call, mark) for call in message.calls),
            every(message.call_id, mark),
            every(message.name, mark),
            every(message.reasoning, mark),
            every(message.extra, mark),
        )

    def _may_hold_any(self, chat: Conversation) -> bool:
        search, search_json = self._all.pattern.search, self._all.pattern_in_json.search
        for message in chat.messages:
            if isinstance(message.content, list) and len(message.content) > 1:
                return True
            fields = (message.role, message.text, message.reasoning, message.name, message.call_id)
            if search("\n".join(filter(None, fields))):
                return True
            if message.extra and search_json(_json(message.extra)):
                return True
            if any(search_json(_call_json(call)) for call in message.calls):
                return True
        others = [chat.tools, chat.documents, chat.template_kwargs, chat.reasoning_effort]
        return bool(search_json(_json(others)))

    def broken_in(self, chat: Conversation, mark: str) -> tuple[Conversation, bool]:
        """Also say whether there are breaks to delete. One that the caller wrote must stay."""
        if not self._may_hold_any(chat):
            return chat, False
        if ESCAPED_BREAK in ascii(chat).lower():
            mark = WORD_JOINER
        return self._broken_chat(chat, mark), mark == BREAK

    def broken_text(self, text: str, mark: str) -> tuple[str, bool]:
        """Do as `broken_in` does, for a text that no template prints."""
        if ESCAPED_BREAK in ascii(text).lower():
            mark = WORD_JOINER
        return self._all.broken(text, mark), mark == BREAK

    def _broken_chat(self, chat: Conversation, mark: str) -> Conversation:
        messages = [self._broken_message(message, mark) for message in chat.messages]
        last = chat.messages[-1]
        if chat.continue_final_message and last.role == Role.ASSISTANT:
            messages[-1] = last  # the start of the model's own reply, in its own format
        every = self._all.broken
        tools = [
            replace(
                tool,
                name=every(tool.name, mark),
                description=every(tool.description, mark),
                parameters=every(tool.parameters, mark),
            )
            for tool in chat.tools
        ]
        return replace(
            chat,
            messages=messages,
            tools=tools,
            documents=every(list(chat.documents), mark),
            template_kwargs=every(chat.template_kwargs, mark),
            reasoning_effort=every(chat.reasoning_effort, mark),
        )


def _call_json(call: Call) -> str:
    """Unlike orjson, this takes the integers of any size that arguments may hold."""
    return pydantic_core.to_json([call.id, call.name, arguments_object(call.arguments)]).decode()


def _json(value: Any) -> str:
    return orjson.dumps(value).decode()

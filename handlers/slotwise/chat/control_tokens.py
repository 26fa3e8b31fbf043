"""Keeps a caller's text from becoming one of the tokens that structure a prompt.

A break is put inside each such token before the template is printed. `encoder.py` deletes it after
it has picked out the added tokens, so the model reads the same characters as ordinary text. Where
something else tokenises the prompt, the break is an invisible character that stays.
"""

import re
from dataclasses import replace
from typing import Any

import orjson

from slotwise.protocol.chat import Call, Conversation, Message, Part, Role, TextPart

BREAK, WORD_JOINER = "\ufdd2", "\u2060"
_TAG = re.compile(r"<.+>|\[.+\]")


class _Tokens:
    def __init__(self, tokens: list[str]) -> None:
        tokens = sorted((token for token in tokens if len(token) > 1), key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, tokens)) or "(?!)")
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
        calls = (every([call.id, call.name, call.arguments], mark) for call in message.calls)
        return Message(
            every(message.role, mark),
            content,
            tuple(Call(*fields) for fields in calls),
            every(message.call_id, mark),
            every(message.name, mark),
            every(message.reasoning, mark),
            every(message.extra, mark),
        )

    def _may_hold_any(self, chat: Conversation) -> bool:
        search = self._all.pattern.search
        for message in chat.messages:
            if isinstance(message.content, list) and len(message.content) > 1:
                return True
            fields = (message.role, message.text, message.reasoning, message.name, message.call_id)
            if search("\n".join(filter(None, fields))):
                return True
            if (message.calls or message.extra) and search(_json([message.calls, message.extra])):
                return True
        return bool(search(_json([chat.tools, chat.documents, chat.template_kwargs])))

    def broken_in(self, chat: Conversation, mark: str) -> Conversation:
        if not self._may_hold_any(chat):
            return chat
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
        )


def _json(value: Any) -> str:
    return orjson.dumps(value).decode()

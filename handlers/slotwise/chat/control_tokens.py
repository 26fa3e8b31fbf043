"""Keeps a caller's text from becoming one of the tokens that structure a prompt."""

import re
from dataclasses import replace
from typing import Any

from slotwise.protocol.chat import Conversation, Message, Part, TextPart

# A processor tokenises a chat with media itself, so the break has to stay in the text.
WORD_JOINER = "\u2060"


def _control_tokens(tokenizer: Any) -> list[str]:
    """List the added tokens that are special or look like a tag. Others are ordinary words."""
    added = getattr(tokenizer, "added_tokens_decoder", {}).values()
    tokens = [t.content for t in added if t.special or re.fullmatch(r"<.+>|\[.+\]", t.content)]
    return [token for token in tokens if len(token) > 1]


class ControlTokens:
    def __init__(self, tokenizer: Any) -> None:
        tokens = sorted(_control_tokens(tokenizer), key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, tokens)) or "(?!)")

    def _broken(self, text: str) -> str:
        return self._pattern.sub(lambda found: found[0][0] + WORD_JOINER + found[0][1:], text)

    def _broken_message(self, message: Message) -> Message:
        if not isinstance(message.content, list):
            return replace(message, content=message.content and self._broken(message.content))
        parts: list[Part] = [
            TextPart(self._broken(part.text)) if isinstance(part, TextPart) else part
            for part in message.content
        ]
        return replace(message, content=parts)

    def broken_in(self, chat: Conversation) -> Conversation:
        """Return the chat with an invisible character inside each such token of its texts."""
        return replace(chat, messages=list(map(self._broken_message, chat.messages)))

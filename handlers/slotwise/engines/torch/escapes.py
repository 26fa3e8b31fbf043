"""Lets a constrained JSON string hold any Unicode escape, on llguidance before 1.9.

Those releases allow an escape only for a control character, so a model that began to spell "ü"
would be forced to write another character. vLLM requires one of them. Here the model chooses an
escape's digits freely, and the matcher is given those of a control character in their place.
"""

import functools
import json
import re
from typing import Any

import torch

from slotwise.common.types import Json

_DIGITS = re.compile(rb"[0-9a-fA-F]{1,4}")
_WHOLE_CHARACTERS = re.compile(rb"(?:[^\\]|\\[^u]|\\u.{4})*", re.DOTALL)
_LENGTH = len(r"\u0000")


@functools.cache
def own_option() -> Json:
    """Return llguidance's option that allows every escape, if this release has it."""
    from llguidance import LLMatcher

    option: Any = {"json_allow_general_unicode_escapes": True}
    grammar = LLMatcher.grammar_from_json_schema("{}", overrides=option)
    return {} if LLMatcher.validate_grammar(grammar) else option


def needs_stand_ins(schema: Json) -> bool:
    """A pattern, or a constant with a control character, must see the real digits."""
    text = json.dumps(schema, ensure_ascii=False)
    return not own_option() and not re.search(r'"pattern": "|"patternProperties"|\\u00|\x7f', text)


class DigitTokens:
    """The tokens that are made of hexadecimal digits alone."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        spelt = {token: tokenizer.decode_bytes([token]) for token in range(tokenizer.vocab_size)}
        digits = {token: text for token, text in spelt.items() if _DIGITS.fullmatch(text)}
        self.stand_ins = [token for token, text in digits.items() if len(text) == 1]
        self.of_at_most = {
            count: torch.tensor([token for token, text in digits.items() if len(text) <= count])
            for count in (1, 2, 3, 4)
        }


class OpenEscape:
    """Follows one output, and knows how many digits its last escape still lacks."""

    def __init__(self, digits: DigitTokens) -> None:
        self._digits, self._written = digits, b""

    @property
    def missing(self) -> int:
        return _LENGTH - len(self._written) if self._written.startswith(rb"\u") else 0

    def allowed(self) -> torch.Tensor:
        mask = torch.zeros(self._digits.tokenizer.vocab_size, dtype=torch.uint8)
        mask[self._digits.of_at_most[self.missing]] = 1
        return mask

    def consume(self, matcher: Any, token: int) -> None:
        text = self._digits.tokenizer.decode_bytes([token])
        if self.missing:
            for _ in text:
                fitting = (one for one in self._digits.stand_ins if matcher.validate_tokens([one]))
                matcher.consume_token(next(fitting, token))
        else:
            matcher.consume_token(token)
        self._written = _WHOLE_CHARACTERS.sub(b"", self._written + text, count=1)

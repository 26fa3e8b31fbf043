"""Steers a reply by taking its sequence out of the engine and resuming it, on any engine.

- When the reasoning's budget is spent, its closing marker is appended.
- When a strict tool's call reaches arguments that are JSON, they are generated under its schema.
  The token that would have opened them is dropped, since a constraint cannot begin inside a token.
  `checked_generation.py` covers the other formats.
- When the reply reaches its answer, a constraint that has waited for that begins.
"""

import re

from slotwise.admission.guidance import Guidance
from slotwise.chat.call_scanner import ObjectEnd
from slotwise.chat.harmony.chats import THOUGHT_HEADER
from slotwise.chat.harmony.parser import ANSWER_HEADER, MARKERS
from slotwise.protocol.engine import Sequence
from slotwise.protocol.events import Output
from slotwise.protocol.jobs import Constraint
from slotwise.service import resuming
from slotwise.text.vocabulary import Vocabulary

_BEFORE_ARGUMENTS = re.compile(
    r'"name"\s*:\s*"[^"]+"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\S)'
    # Harmony's header
    r"|to=[^\s<]+(?=[\s<])(?:[^<]|<\|(?:channel|constrain)\|>)*<\|message\|>\s*(?=\S)"
)
_LONGEST_HEAD = 512


def _is_reasoning(output: Output) -> bool:
    return bool(output.reasoning_parts) and not (output.text_parts or output.tool_calls)


class Steering:
    def __init__(self, guidance: Guidance, vocabulary: Vocabulary) -> None:
        self._guidance, self._vocabulary = guidance, vocabulary
        self._budget = guidance.reasoning_budget
        self._closing = vocabulary.decode(guidance.reasoning_end_ids, skip_special=False)
        self._recent, self._has_reasoned = "", False
        self._is_new_thought = self._was_cut_short = False  # Harmony can reason many times
        self._arguments = ObjectEnd()
        self.constraint: Constraint | None = None  # a strict call's, or the late one
        self.has_acted = False

    def instead_of(self, token: int, call: str | None) -> list[int] | None:
        """If the token would evade a constraint, return the tokens that lead up to that.

        `call` is the one whose arguments the parser awaits. Text that only quotes a call has none.
        """
        if self.constraint or self._arguments.depth:
            return None
        text, late = self._vocabulary.piece(token), self._guidance.late
        if late and late.opening_ids and text in MARKERS and text != self._closing:
            return [*self._guidance.reasoning_end_ids, *late.opening_ids]
        strict = self._guidance.strict_tools.get(call) if call else None
        return self._before_strict_arguments(text, strict) if strict else None

    def _before_strict_arguments(self, text: str, strict: Constraint) -> list[int] | None:
        """If the text begins a strict call's arguments, return the tokens of what precedes them."""
        start = len(self._recent)
        heads = _BEFORE_ARGUMENTS.finditer(self._recent + text)
        head = next((each for each in heads if each.end() >= start), None)
        if head is None:
            return None
        before = text[: head.end() - start]
        self.constraint, self.has_acted = strict, True
        ids = self._vocabulary.encode(before, special=False)
        is_same = self._vocabulary.after(self._vocabulary.anchor, ids, False) == before
        # SentencePiece may add a blank, which JSON allows anywhere in this text.
        return ids if is_same or before.strip() else []

    def follow(self, token: int) -> bool:
        """Take a token of the reply, and say whether a constraint ends or begins with it."""
        text = self._vocabulary.piece(token)
        self._recent = (self._recent + text)[-_LONGEST_HEAD:]
        if text in MARKERS and self._recent.endswith(THOUGHT_HEADER):
            self._recent, self._has_reasoned, self._is_new_thought = "", False, True
        if self._closing and self._closing in self._recent:
            self._has_reasoned = True
        if late := self._guidance.late:
            if self.constraint is late.constraint:
                return False
            if not self.constraint and late.after.search(self._recent):
                self.constraint, self.has_acted = late.constraint, True
                return True
        if not self.constraint or not (self._arguments.depth or "{" in text):
            return False
        self._arguments.find(text if self._arguments.depth else text[text.index("{") :])
        if self._arguments.depth:
            return False
        self.constraint, self._recent = None, ""
        return True

    def closing_ids(self, output: Output) -> list[int]:
        """Return the tokens that lead from the reasoning to the answer, if it is time for them."""
        late = self._guidance.late
        opening = list(late.opening_ids) if late and not self.constraint else []
        if opening and self._has_reasoned:
            return opening
        if self._budget is None or len(output.ids) < self._budget or self._has_reasoned:
            return []
        is_closing = any(
            self._recent.endswith(self._closing[:end]) for end in range(1, len(self._closing))
        )
        if is_closing or not (self._is_new_thought or _is_reasoning(output)):
            return []
        if self._was_cut_short:  # it has reasoned again, so it is now left no choice
            opening = self._vocabulary.encode(ANSWER_HEADER, special=False)
        self._has_reasoned = self.has_acted = self._was_cut_short = True
        return self._guidance.reasoning_end_ids + opening

    def steered(self, resumed: Sequence) -> Sequence:
        if self.constraint:
            return resuming.constrained(resumed, self.constraint)
        return resuming.after_reasoning(resumed) if self._has_reasoned else resumed

"""Turns a sequence's tokens into text, one token at a time."""

from slotwise.text.vocabulary import Vocabulary

_BROKEN = "\ufffd"
# A character has at most four bytes, but tokens that each end inside one can follow each other.
_MOST_PENDING = 32


class Detokenizer:
    """Turns one sequence's tokens into text, holding back the bytes of an unfinished character."""

    __slots__ = ("_context", "_pending", "_skip_special", "_table", "_vocabulary")

    def __init__(self, vocabulary: Vocabulary, skip_special: bool) -> None:
        self._vocabulary = vocabulary
        self._skip_special = skip_special
        self._table = vocabulary.tables[skip_special]
        self._context = vocabulary.anchor
        self._pending: list[int] = []

    def step(self, token: int) -> str:
        pending = self._pending
        if not pending and (text := self._table.get(token)) is not None:
            return text
        pending.append(token)
        text = self._vocabulary.after(self._context, pending, self._skip_special)
        if text.endswith(_BROKEN) and len(pending) < _MOST_PENDING:
            return ""
        if not self._vocabulary.context_free:
            self._context = pending if text else self._context
        elif len(pending) == 1:
            self._table[token] = text
        self._pending = []
        return text

    def flush(self) -> str:
        """Release what is held at the end, less a character that was cut short."""
        pending, self._pending = self._pending, []
        if not pending:
            return ""
        return self._vocabulary.after(self._context, pending, self._skip_special).rstrip(_BROKEN)

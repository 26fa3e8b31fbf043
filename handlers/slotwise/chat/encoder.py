"""Tokenises a printed chat. A turn that the same tenant has sent before costs one look-up.

A tokenizer first splits a text at its special tokens, and then reads each piece by itself. So the
prompt is cut before those tokens, and each piece's ids are cached under its text. The result then
equals that of tokenising the whole prompt, however the template rewrites earlier turns.
"""

import functools
import re
import threading
from array import array
from collections import OrderedDict
from typing import Any

from slotwise.chat.control_tokens import BREAK, ESCAPED_BREAK, WORD_JOINER
from slotwise.text.vocabulary import Vocabulary

CACHE_BYTES = 64 << 20
SHORTEST_CACHED = 1024  # characters of a prompt
_ENTRY_BYTES = 256  # about, besides its text and its ids


def _cuts(added: list[Any]) -> re.Pattern[str] | None:
    """Match the special tokens that no text before them can change or overlap."""
    inner = {char for token in added for char in token.content[1:]}
    tokens = [
        token.content
        for token in added
        if token.special and not (token.normalized or token.lstrip or token.single_word)
        if token.content[0] not in inner and not token.content[0].isspace()
    ]
    return re.compile("|".join(map(re.escape, tokens))) if tokens else None


class _Cache:
    """An LRU cache for each tenant. When they are too large together, the largest pays."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pieces: dict[str, OrderedDict[str, array[int]]] = {}
        self._sizes: dict[str, int] = {}
        self.size = 0

    def find(self, tenant: str, texts: list[str]) -> "dict[str, array[int]]":
        with self._lock:
            own = self._pieces.get(tenant, OrderedDict())
            found = {text: own[text] for text in texts if text in own}
            for text in found:
                own.move_to_end(text)
        return found

    def add(self, tenant: str, pieces: "dict[str, array[int]]") -> None:
        with self._lock:
            own = self._pieces.setdefault(tenant, OrderedDict())
            for text, ids in pieces.items():
                if text not in own:
                    own[text] = ids
                    self._count(tenant, _size(text, ids))
            while self.size > CACHE_BYTES:
                self._shrink(max(self._sizes, key=self._sizes.__getitem__))

    def _count(self, tenant: str, size: int) -> None:
        self._sizes[tenant] = self._sizes.get(tenant, 0) + size
        self.size += size

    def _shrink(self, tenant: str) -> None:
        own, target = self._pieces[tenant], self._sizes[tenant] * 0.9
        while own and self._sizes[tenant] > target:
            self._count(tenant, -_size(*own.popitem(last=False)))
        if not own:
            del self._pieces[tenant], self._sizes[tenant]


def _size(text: str, ids: "array[int]") -> int:
    return _ENTRY_BYTES + len(text) * (1 if text.isascii() else 4) + len(ids) * ids.itemsize


class ChatEncoder:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, backend = vocabulary, vocabulary.backend
        added = list(backend.get_added_tokens_decoder().values()) if backend else []
        self._cuts, self.cache = _cuts(added), _Cache()
        # These would find a token again once the break in it had been deleted.
        finds_again = any(token.special and token.normalized for token in added)
        is_bpe = backend is not None and type(backend.model).__name__ == "BPE"
        self.mark = BREAK if is_bpe and not finds_again else WORD_JOINER
        self._normalized = [token.content for token in added if token.normalized]

    @functools.cached_property
    def _mending(self) -> Any:
        """Copy the tokenizer, with a first step that deletes the breaks."""
        from tokenizers import normalizers

        backend = self._vocabulary.backend
        copy = type(backend).from_str(backend.to_str())
        usual = [copy.normalizer] if copy.normalizer else []
        copy.normalizer = normalizers.Sequence([normalizers.Replace(BREAK, ""), *usual])
        return copy

    def encode(self, text: str, tenant: str, special: bool, mend: bool = False) -> list[int]:
        """With `mend`, the breaks in the text are deleted."""
        backend = self._vocabulary.backend
        if mend:
            text = text.replace(ESCAPED_BREAK, BREAK)
            if BREAK in text:
                backend = self._mending
                for token in self._normalized:
                    text = text.replace(
                        token[0] + BREAK + token[1:], token[0] + WORD_JOINER + token[1:]
                    )
        if backend is None:
            return self._vocabulary.encode(text, special=special)
        has_own_break = not mend and BREAK in text  # the cache has such a piece's mended ids
        if special or has_own_break or self._cuts is None or len(text) < SHORTEST_CACHED:
            return list(backend.encode_batch_fast([text], add_special_tokens=special)[0].ids)
        starts = [0, *(found.start() for found in self._cuts.finditer(text, 1))]
        pieces = [text[a:b] for a, b in zip(starts, [*starts[1:], len(text)], strict=True)]
        known = self.cache.find(tenant, pieces)
        if new := [piece for piece in dict.fromkeys(pieces) if piece not in known]:
            encodings = backend.encode_batch_fast(new, add_special_tokens=False)
            made = {piece: array("i", each.ids) for piece, each in zip(new, encodings, strict=True)}
            self.cache.add(tenant, made)
            known.update(made)
        ids = array("i")
        for piece in pieces:
            ids += known[piece]
        return ids.tolist()

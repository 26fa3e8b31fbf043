"""The engine's tokenizer, behind the few calls that Slotwise needs."""

import contextlib
import re
from typing import Any

_PROBE = "Unbelievably, it's 42.\n  Zwölf 日本語 tokenizers don't\tagree !"
# Byte-level tokenizers write each byte as one visible character.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _VISIBLE]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE}
_BYTE_OF.update((chr(256 + at), byte) for at, byte in enumerate(_OTHERS))


class Vocabulary:
    """The engine's tokenizer, made safe for threads and quick for one token at a time."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.backend = self._private_backend()
        self.longest_token = max(map(len, tokenizer.get_vocab()), default=1)
        # Decoding after a plain word keeps the leading space that SentencePiece drops at a start.
        self.anchor = self.encode("a", special=False)[-1:]
        self.tables: dict[bool, dict[int, str]] = {True: {}, False: {}}
        self._pieces: dict[int, str] = {}
        self.context_free = self._is_context_free()

    def _private_backend(self) -> Any:
        """Copy the Rust tokenizer: transformers reconfigures the shared one on every call."""
        shared = getattr(self._tokenizer, "backend_tokenizer", None)
        if shared is None:
            return None
        with contextlib.suppress(Exception):  # one with parts written in Python cannot be copied
            copy = type(shared).from_str(shared.to_str())
            copy.no_truncation()
            copy.no_padding()
            copy.encode_special_tokens = shared.encode_special_tokens
            if copy.encode_batch_fast([_PROBE])[0].ids == self._tokenizer.encode(_PROBE):
                return copy
        return None

    def _is_context_free(self) -> bool:
        """Whether a token reads the same whatever precedes it, so that a table can hold it."""
        ids = self.encode(_PROBE.encode("ascii", "ignore").decode(), special=False)
        alone = "".join(self.after(self.anchor, [token], True) for token in ids)
        return alone == self.after(self.anchor, ids, True)

    def encode(self, text: str, *, special: bool = True) -> list[int]:
        if self.backend is not None:
            # The batch call is the one that lets other threads run.
            return list(self.backend.encode_batch_fast([text], add_special_tokens=special)[0].ids)
        return list(self._tokenizer.encode(text, add_special_tokens=special))

    def decode(self, ids: list[int], skip_special: bool = True) -> str:
        if self.backend is not None:
            return str(self.backend.decode(ids, skip_special))
        try:
            return str(self._tokenizer.decode(ids, skip_special_tokens=skip_special))
        except (IndexError, KeyError):  # a model's vocabulary may be padded past its tokenizer's
            size = len(self._tokenizer)
            known = [token for token in ids if token < size]
            return str(self._tokenizer.decode(known, skip_special_tokens=skip_special))

    def after(self, context: list[int], ids: list[int], skip_special: bool) -> str:
        """Return the text that `ids` add to `context`."""
        before = self.decode(context, skip_special)
        return self.decode(context + ids, skip_special)[len(before) :]

    def piece(self, token: int) -> str:
        """Show one token by itself, as in a list of alternatives."""
        text = self._pieces.get(token)
        if text is None:
            text = self._pieces[token] = self.after(self.anchor, [token], False)
        return text

    def piece_bytes(self, token: int) -> bytes:
        """Return a token's own bytes, which may be only part of a character."""
        text = self.piece(token)
        if "\ufffd" not in text or self.backend is None:
            return text.encode()
        spelling = self.backend.id_to_token(token)
        if match := re.fullmatch(r"<0x([0-9A-F]{2})>", spelling):
            return bytes.fromhex(match[1])
        if all(char in _BYTE_OF for char in spelling):
            return bytes(_BYTE_OF[char] for char in spelling)
        return text.encode()

"""no_repeat_ngram_size, at a cost for each token that grows with neither the size nor the text."""

from collections import abc, defaultdict

_BASE, _MODULUS = 0x9E3779B97F4A7C15F39CC061, 2**127 - 1


class Ngrams:
    """Maps a rolling hash of each run of `size - 1` tokens to the tokens that have followed it."""

    def __init__(self, size: int, prompt: abc.Sequence[int]) -> None:
        self._length = size - 1
        self._oldest_weight = pow(_BASE, self._length, _MODULUS)
        self._tokens: list[int] = []
        self._hash = 0  # of the last run
        self._followers: defaultdict[int, set[int]] = defaultdict(set)
        for token in prompt:
            self.add(token)

    def add(self, token: int) -> None:
        tokens = self._tokens
        if len(tokens) >= self._length:
            self._followers[self._hash].add(token)
        tokens.append(token)
        self._hash = self._hash * _BASE + token
        if len(tokens) > self._length:
            self._hash -= tokens[-self._length - 1] * self._oldest_weight
        self._hash %= _MODULUS

    def banned(self) -> abc.Collection[int]:
        return self._followers.get(self._hash, ())

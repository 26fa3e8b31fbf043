"""Checks the options that ban or allow tokens, against each other and the engine's tables."""

from slotwise.common.errors import RequestError
from slotwise.protocol.engine import Engine, EngineInfo, Sampling
from slotwise.text.vocabulary import Vocabulary


def _require_at_most(count: int, limit: int | None, param: str, what: str) -> None:
    if limit is not None and count > limit:
        raise RequestError(f"{param} {what % count}; the engine's limit is {limit}", param=param)


def spell_bad_words(words: list[str], engine: Engine, vocabulary: Vocabulary) -> list[list[int]]:
    """Tokenise each word as it starts a text, and as it follows a blank."""
    if (spelt := engine.spell_bad_words(words)) is not None:
        return spelt
    spellings = [blank + word.lstrip() for word in words for blank in ("", " ")]
    encoded = (vocabulary.encode(text, special=False) for text in spellings)
    return [ids for ids in encoded if ids]


def check_token_rules(sampling: Sampling, info: EngineInfo) -> None:
    limits, requested = info.limits, sampling.requested()
    for name, limit in limits.items.items():
        _require_at_most(len(requested.get(name, ())), limit, name, "has %d items")
    words = sampling.bad_word_ids
    tokens = [token for ids in words for token in ids]
    _require_at_most(len(words), limits.bad_words, "bad_words", "makes %d token sequences")
    _require_at_most(len(tokens), limits.bad_word_tokens, "bad_words", "makes %d tokens")
    if max(tokens, default=0) >= info.vocab_size:
        raise RequestError("bad_words has a token that the model lacks", param="bad_words")
    banned = {ids[0] for ids in words if len(ids) == 1}
    if sampling.min_tokens:
        ends = {*sampling.stop_token_ids, *info.eos_ids}
        what = "and the model's end tokens are %d ids to hold back until min_tokens"
        _require_at_most(len(ends), limits.held_back_stop_tokens, "stop_token_ids", what)
        banned |= ends
    allowed = sampling.allowed_token_ids
    if banned.issuperset(allowed) if allowed else len(banned) >= info.vocab_size:
        raise RequestError(
            "allowed_token_ids, bad_words and min_tokens together leave no token to choose",
            param="allowed_token_ids" if allowed else "min_tokens",
        )

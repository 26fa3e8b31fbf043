"""Checks the options that ban or allow tokens, against each other and the engine's tables."""

from slotwise.common.errors import RequestError
from slotwise.common.types import Json
from slotwise.protocol.engine import EngineInfo
from slotwise.text.vocabulary import Vocabulary


def _require_at_most(count: int, limit: int | None, param: str, what: str) -> None:
    if limit is not None and count > limit:
        raise RequestError(f"{param} {what % count}; the engine's limit is {limit}", param=param)


def spell_bad_words(words: list[str], info: EngineInfo, vocabulary: Vocabulary) -> list[list[int]]:
    """Tokenise each word as it starts a text, and as it follows a blank."""
    if info.spell_bad_words:
        return info.spell_bad_words(words)
    spellings = [blank + word.lstrip() for word in words for blank in ("", " ")]
    encoded = (vocabulary.encode(text, special=False) for text in spellings)
    return [ids for ids in encoded if ids]


def check_token_rules(
    options: Json, bad_word_ids: list[list[int]], info: EngineInfo, spelt: dict[str, str]
) -> None:
    """`spelt` gives each option's name as the caller wrote it."""
    limits = info.limits
    for name, limit in limits.items.items():
        _require_at_most(len(options.get(name) or ()), limit, spelt.get(name, name), "has %d items")

    words = spelt.get("bad_words", "bad_words")
    tokens = [token for ids in bad_word_ids for token in ids]
    _require_at_most(len(bad_word_ids), limits.bad_words, words, "makes %d token sequences")
    _require_at_most(len(tokens), limits.bad_word_tokens, words, "makes %d tokens")
    if max(tokens, default=0) >= info.vocab_size:
        raise RequestError(f"{words} has a token that the model lacks", param=words)

    banned = {ids[0] for ids in bad_word_ids if len(ids) == 1}
    if options.get("min_tokens"):
        ends = {*options.get("stop_token_ids", ()), *info.eos_ids}
        stops = spelt.get("stop_token_ids", "stop_token_ids")
        what = "and the model's end tokens are %d ids to hold back until min_tokens"
        _require_at_most(len(ends), limits.held_back_stop_tokens, stops, what)
        banned |= ends
    allowed = options.get("allowed_token_ids")
    if banned.issuperset(allowed) if allowed else len(banned) >= info.vocab_size:
        raise RequestError(
            "allowed_token_ids, bad_words and min_tokens together leave no token to choose",
            param="allowed_token_ids" if allowed else "min_tokens",
        )

"""Tells a near tie between two tokens from a real difference.

Rounding differs between batches, GPUs and releases, and that can turn a greedy choice between two
tokens of almost equal score. Every later token then differs too. Other weights can also put the old
token second, so the old side's scores must agree as well, up to and including that token.
"""

from slotwise.common.types import Json
from slotwise.replay.content import Tokens
from slotwise.replay.differences import MAX_LOGPROB_DRIFT

ALTERNATIVES = 5


def asking_for_scores(fields: Json, alternatives: int) -> Json | None:
    """Return the changes that make a request whole and scored, if its schema has scores.

    None removes a field.
    """
    whole = {"stream": None, "stream_options": None}
    if "inputs" in fields:
        return {**whole, "details": True, "top_n_tokens": alternatives or None}
    if "messages" in fields:
        return {**whole, "logprobs": True, "top_logprobs": alternatives or None}
    if "prompt" in fields:
        return {**whole, "logprobs": max(alternatives, 1)}
    return None


def _parting(text: str, tokens: Tokens) -> tuple[int, str]:
    """Return the position of the first token that `text` lacks, and the text from there on."""
    for position, token in enumerate(tokens):
        if not text.startswith(token.text):
            return position, text
        text = text[len(token.text) :]
    return len(tokens), text


def is_near_tie(
    texts: tuple[str, str], scored: tuple[str, Tokens], old_tokens: Tokens, tolerance: float
) -> bool:
    """`scored` is a further reply of the target. It may have gone either way at the tie."""
    scored_text, tokens = scored
    generated = "".join(token.text for token in tokens)
    echo = scored_text.removesuffix(generated) if scored_text.endswith(generated) else ""
    if texts[0] == texts[1] or not all(text.startswith(echo) for text in texts):
        return False
    partings = [_parting(text[len(echo) :], tokens) for text in texts if text != scored_text]
    position = min(at for at, _ in partings)
    rests = [rest for at, rest in partings if at == position]
    # If both texts leave the scored one at the same token, it does not show why they differ.
    if position == len(tokens) or len(rests) > 1:
        return False
    chosen = tokens[position]
    if chosen.logprob is None or not chosen.top:
        return False
    near = max(logprob for _, logprob in chosen.top) - tolerance
    rivals = tuple(text for text, logprob in chosen.top if text and logprob >= near)
    if chosen.logprob < near or not rests[0].startswith(rivals):
        return False
    return all(
        old.logprob is None or abs(old.logprob - (new.logprob or 0)) <= MAX_LOGPROB_DRIFT
        for old, new in zip(old_tokens, tokens[: position + 1], strict=False)
    )

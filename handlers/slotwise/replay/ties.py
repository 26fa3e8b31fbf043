"""Tells a near tie between two tokens from a real difference.

Rounding differs between batches, GPUs and releases, and that can turn a greedy choice between two
tokens of almost equal score. Every later token then differs too. So the request is sent once more,
asking for alternatives, to see whether the old reply's token was about as likely as the new one's.
"""

import json

from slotwise.replay.capture import Exchange
from slotwise.replay.replies import Reply

_ALTERNATIVES = 5
_MOST_DRIFT = 0.25  # of a logprob before the tie; more than that is another model


def with_alternatives(exchange: Exchange) -> bytes | None:
    """Return the request as a whole one that asks for alternatives, if its schema has them."""
    fields = {name: value for name, value in exchange.fields.items() if name != "parameters"}
    for name in ("stream", "stream_options", "logprobs"):
        fields.pop(name, None)
    if "inputs" in fields:
        fields.update(details=True, top_n_tokens=_ALTERNATIVES)
    elif "messages" in fields:
        fields.update(logprobs=True, top_logprobs=_ALTERNATIVES)
    elif "prompt" in fields:
        fields.update(logprobs=_ALTERNATIVES)
    else:
        return None
    return json.dumps(fields).encode()


def is_near_tie(old: Reply, again: Reply, tolerance: float) -> bool:
    """`again` is the new target's reply with alternatives."""
    if again.status != 200 or len(old.texts) != 1 or len(again.texts) != 1:
        return False
    generated = "".join(token.text for token in again.tokens)
    rest = old.texts[0].removeprefix(again.texts[0].removesuffix(generated))  # less any echo
    for position, token in enumerate(again.tokens):
        before = old.tokens[position].logprob if position < len(old.tokens) else None
        if before is not None and abs(before - (token.logprob or 0)) > _MOST_DRIFT:
            return False
        if not rest.startswith(token.text):
            least = (token.logprob or 0) - tolerance
            return any(text and rest.startswith(text) and at >= least for text, at in token.top)
        rest = rest[len(token.text) :]
    return bool(again.tokens) and not rest  # this time it gave the old reply

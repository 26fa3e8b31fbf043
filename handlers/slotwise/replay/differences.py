"""Finds where two replies differ, in shape and in content."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from slotwise.common.checks import is_empty
from slotwise.replay.content import CACHE_KEYS, STREAMED_TEXT, Tokens
from slotwise.sending.replies import Reply

Path = tuple[str | int, ...]
FINISH_KEYS = ("finish_reason", "stop_reason", "stop_sequence", "status", "reason")
# A reply may gain keys, but to gain one of these is to give another answer.
_ANSWER_KEYS = {
    *("generated_text", "generation", "best_of_sequences", "choices", "message", "content", "text"),
    *("reasoning", "refusal", "tool_calls", "function", "name", "arguments", "input", "output"),
    *("thinking", "delta", "data", "embedding", "results", "label", "score", "relevance_score"),
}
# The keys of these objects are data, such as a token's text.
_KEYED_BY_DATA = (".top_logprobs", ".prompt_logprobs", ".input")
_KINDS = {bool: "boolean", int: "number", float: "number", str: "string"}
_SCORE_TOLERANCE = 0.01
# Small values can all be within that tolerance and still be unrelated, so the distance is also
# limited, as a share of the norm. Rounding moves one score further than a long vector.
_SCORE_DISTANCE, _VECTOR_DISTANCE, _SHORTEST_VECTOR = 0.25, 0.05, 16
MAX_LOGPROB_DRIFT = 0.25  # more than that is another model


class Difference(NamedTuple):
    path: Path
    was: Any
    now: Any

    @property
    def key(self) -> str:
        return next((step for step in reversed(self.path) if isinstance(step, str)), "")

    @property
    def is_text(self) -> bool:
        are_strings = isinstance(self.was, str) and isinstance(self.now, str)
        return are_strings and self.key not in FINISH_KEYS

    @property
    def place(self) -> str:
        steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in self.path)
        return "".join(steps).removeprefix(".")


def _shape(value: Any, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, list):
        for item in value:
            yield from _shape(item, f"{path}[]")
    elif isinstance(value, dict) and not path.removesuffix("[]").endswith(_KEYED_BY_DATA):
        for key, item in value.items():
            if key not in CACHE_KEYS:
                yield from _shape(item, f"{path}.{key}")
    elif value is not None:
        yield path, _KINDS.get(type(value), "object")


def lacking(old: Reply, new: Reply) -> list[tuple[str, str]]:
    """Return the path and type of each value that only `old` has, such as .choices[].text."""
    was, now = ({leaf for one in reply.records for leaf in _shape(one, "")} for reply in (old, new))
    return sorted(was - now)


def is_scores(value: Any) -> bool:
    """Say whether this is a float, or a list of numbers that has one. Integers must be equal."""
    items = value if isinstance(value, list) else [value]
    types = set(map(type, items))
    return float in types and types <= {int, float}


def _are_close(was: Any, now: Any) -> bool:
    try:
        old, new = np.array(was, float), np.array(now, float)
    except (ValueError, TypeError, OverflowError):
        return False
    if old.shape != new.shape or not np.allclose(old, new, _SCORE_TOLERANCE, _SCORE_TOLERANCE):
        return False
    # Where a list mixes ids with scores, the ids must be equal.
    pairs = zip(was, now, strict=True) if isinstance(was, list) else ()
    if any(type(one) is type(other) is int and one != other for one, other in pairs):
        return False
    share = _VECTOR_DISTANCE if old.size >= _SHORTEST_VECTOR else _SCORE_DISTANCE
    return bool(np.linalg.norm(old - new) <= share * max(np.linalg.norm(old), np.linalg.norm(new)))


def _has_drifted(was: Tokens, now: Tokens) -> bool:
    """Compare logprobs for as long as the tokens are the same."""
    for old, new in zip(was, now, strict=False):
        if (old.id, old.text) != (new.id, new.text):
            break
        if old.logprob is None or new.logprob is None:
            continue
        if not math.isclose(old.logprob, new.logprob, rel_tol=0.1, abs_tol=MAX_LOGPROB_DRIFT):
            return True
    return False


def differences(was: Any, now: Any, path: Path = ()) -> Iterator[Difference]:
    """Compare the contents of two replies. Lists are in order, and `now` may have more keys."""
    if is_empty(was) and is_empty(now):
        return
    if isinstance(was, Tokens) or isinstance(now, Tokens):
        if isinstance(was, Tokens) and isinstance(now, Tokens) and _has_drifted(was, now):
            yield Difference(path, was, now)
    elif isinstance(was, dict) and isinstance(now, dict) and was:
        for key in {**was, **now}:
            if key == STREAMED_TEXT and key not in now:
                continue  # a difference of framing
            if key in was or key in _ANSWER_KEYS:
                yield from differences(was.get(key), now.get(key), (*path, key))
    elif is_scores(was) or is_scores(now):
        if not _are_close(was, now):
            yield Difference(path, was, now)
    elif isinstance(was, list) and isinstance(now, list) and len(was) == len(now):
        for position, (old, new) in enumerate(zip(was, now, strict=True)):
            yield from differences(old, new, (*path, position))
    elif was != now or type(was) is not type(now):
        yield Difference(path, was, now)

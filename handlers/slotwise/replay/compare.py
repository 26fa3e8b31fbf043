"""Judges a reply against an earlier one. The corrections are those of docs/migration.md."""

import enum
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from slotwise.common.types import Json
from slotwise.replay.replies import NO_ANSWER, Reply

_SCORE_TOLERANCE = 0.01
_OLD_ERRORS = (424, 500)
# Whether a sampled reply has these depends on its tokens.
_BY_CHANCE = re.compile(
    r"tool_calls|reasoning|stop_reason|stop_sequence|special_token|content|output|delta|item|part"
)


class Outcome(enum.Enum):
    DIFFERENT = "Real differences"
    FAILED = "Failures"
    TIE = "Near ties"
    CORRECTED = "Known corrections"
    SAME = "The same"
    ANSWERED = "Answered, with nothing to compare"


class Verdict(NamedTuple):
    outcome: Outcome
    cause: str


TEXT_DIFFERS = Verdict(Outcome.DIFFERENT, "the text differs")
NEAR_TIE = Verdict(Outcome.TIE, "two tokens had almost the same score")


def _corrected(cause: str) -> Verdict:
    return Verdict(Outcome.CORRECTED, cause)


def _failure(reply: Reply) -> str:
    """Describe a failure without the numbers that would keep it from grouping with its like."""
    reason = re.sub(r"(?<![\w.])\d+", "N", reply.error or "")[:120]
    return f"no answer: {reason}" if reply.status == NO_ANSWER else f"{reply.status}: {reason}"


def judge_alone(new: Reply) -> Verdict:
    if new.status == 200:
        return Verdict(Outcome.ANSWERED, "status 200")
    return Verdict(Outcome.FAILED, _failure(new))


def _compare_statuses(old: Reply, new: Reply) -> Verdict:
    for reply in (new, old):
        if reply.status in (NO_ANSWER, 401, 403):
            return Verdict(Outcome.FAILED, _failure(reply))
    if old.status == new.status:
        return Verdict(Outcome.SAME, f"both fail with {new.status}")
    if old.status in _OLD_ERRORS and new.status == 200:
        return _corrected("a request that failed is served")
    if old.status in _OLD_ERRORS and new.status < 500:
        return _corrected("an error has its true status")
    now = "200" if new.status == 200 else _failure(new)
    return Verdict(Outcome.DIFFERENT, f"the status was {old.status}, and is {now}")


def _is_false(value: object) -> bool:
    return str(value).lower() in ("false", "0", "0.0")


def is_deterministic(fields: Json, new: Reply) -> bool:
    if _is_false(fields.get("do_sample")) or _is_false(fields.get("temperature")):
        return True
    if str(fields.get("top_k")) == "1":
        return True
    if "inputs" not in fields or fields.get("temperature") is not None or fields.get("do_sample"):
        return False
    # Only rolling mode is greedy by default. Its reply has a form of its own.
    if new.framing == "one JSON value":
        is_tgi = ("[].details.tokens[].logprob", "number") in new.shape
        return new.body.endswith(b"]" if is_tgi else b"}")
    return (".index", "number") not in new.shape


def _compare_shapes(fields: Json, old: Reply, new: Reply, is_sampled: bool) -> Verdict | None:
    if old.framing != new.framing:
        if fields.get("stream") == "false" and (is_sampled or old.texts == new.texts):
            return _corrected('"stream": "false" gets a whole reply')
        return Verdict(Outcome.DIFFERENT, f"it was {old.framing}, and is {new.framing}")
    is_listed = isinstance(fields.get("inputs"), list) and 1 == len(old.texts) < len(new.texts)
    if is_listed and (is_sampled or old.texts[0] in new.texts):
        return _corrected("a list of prompts gets every answer")
    for path, kind in sorted(old.shape - new.shape):
        if "best_of_sequences" in path and "top_n_tokens" in fields:
            return _corrected("top_n_tokens gives top tokens, and does not set n")
        if not (old.texts != new.texts and _BY_CHANCE.search(path)):
            return Verdict(Outcome.DIFFERENT, f"the reply lacks the {kind} at {path or '.'}")
    return None


def _is_garbled(was: str, now: str) -> bool:
    """Say whether `was` is `now`, with some characters outside ASCII replaced by U+FFFD."""
    places = {0}  # in `now`, to which the text so far may correspond
    for char in was:
        if char == "\ufffd":
            places |= {at + 1 for at in places if not now[at : at + 1].isascii()}
        else:
            places = {at + 1 for at in places if now[at : at + 1] == char}
    return len(now) in places


def _explain_text(fields: Json, old: Reply, new: Reply) -> Verdict:
    if len(old.texts) > 1 or len(new.texts) > 1:
        return TEXT_DIFFERS
    was, now = "".join(old.texts), "".join(new.texts)
    stops = fields.get("stop_sequences") or fields.get("stop") or []
    if any(
        was.startswith(f"{now}{stop}") for stop in (stops if isinstance(stops, list) else [stops])
    ):
        return _corrected("a stop string ends the text and is left out")
    shorter = old if len(was) < len(now) else new
    is_cut = was and now and (was.startswith(now) or now.startswith(was))
    if (
        is_cut
        and {"inputs", "max_tokens"} <= fields.keys()
        and shorter.finishes in ([], ["length"])
    ):
        return _corrected("max_tokens is honoured")
    ids = [[token.id for token in reply.tokens] for reply in (old, new)]
    has_same_ids = ids[0] == ids[1] and ids[0] and None not in ids[0]
    if has_same_ids or _is_garbled(was, now):
        return _corrected("the same tokens are decoded with whole characters and no special ones")
    return TEXT_DIFFERS


def _compare_scores(old: Reply, new: Reply) -> Verdict:
    was, now = old.scores, new.scores
    if len(was) == len(now) and np.allclose(was, now, _SCORE_TOLERANCE, _SCORE_TOLERANCE):
        return Verdict(Outcome.SAME, "status, shape and scores")
    return Verdict(Outcome.DIFFERENT, "the embeddings or scores differ")


def _compare_finishes(old: Reply, new: Reply) -> Verdict:
    was, now = old.finishes, new.finishes
    if was == now:
        return Verdict(Outcome.SAME, "status, shape and text")
    if was and (was.count("length") != now.count("length") or "tool_calls" in was):
        return Verdict(Outcome.DIFFERENT, "the finish reason differs")
    return _corrected("the finish reason is the true one, in its schema's word")


def _has_only_scores(fields: Json, new: Reply) -> bool:
    paths = {path for path, _ in new.shape}
    is_scored = any(
        path.endswith((".embedding", "embedding[]", "score", "probs[]")) for path in paths
    )
    return is_scored or (bool(paths) and paths <= {"[]", "[][]"} and "inputs" in fields)


def compare(fields: Json, old: Reply, new: Reply, is_near_tie: Callable[[], bool]) -> Verdict:
    if (old.status, new.status) != (200, 200):
        return _compare_statuses(old, new)
    is_scored = _has_only_scores(fields, new)
    is_sampled = not (is_scored or is_deterministic(fields, new))
    has_other_text = old.texts != new.texts
    if verdict := _compare_shapes(fields, old, new, is_sampled):
        return verdict
    if is_sampled:
        return Verdict(Outcome.SAME, "status and shape; the text is sampled")
    if is_scored and not has_other_text:
        return _compare_scores(old, new)
    if not (old.texts or new.texts) and old.words - new.words:
        return TEXT_DIFFERS
    if not has_other_text:
        return _compare_finishes(old, new)
    verdict = _explain_text(fields, old, new)
    return NEAR_TIE if verdict == TEXT_DIFFERS and is_near_tie() else verdict

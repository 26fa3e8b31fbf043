"""Judges a reply against an earlier one.

A difference is real unless something that was seen explains it: a known correction, a target that
does not repeat itself, or a near tie. To see those, the request is sent again.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from slotwise.common.types import Json
from slotwise.replay import corrections, ties
from slotwise.replay.content import Tokens, content_of, only_answer
from slotwise.replay.differences import (
    FINISH_KEYS,
    Difference,
    Path,
    differences,
    is_scores,
    lacking,
)
from slotwise.replay.verdicts import Outcome, Verdict, failure, judge_statuses
from slotwise.sending.replies import Reply

Ask = Callable[[Json], Reply]  # sends the request again, with these fields changed
_MAX_REPEATS = 7  # where there is a sign of sampling, since a short answer repeats by chance
_ID_KEY = re.compile(r"(.*[_-])?(id|uuid)|.*[a-z](Id|ID)")
# Whether a reply has these depends on its tokens, so they are compared as content, not as shape.
_DEPEND_ON_TOKENS = re.compile(
    r"tool_calls|reasoning|stop_reason|stop_sequence|special_token|content|output|delta|item|part"
    r"|incomplete_details|arguments|\.name|\.text$|logprobs"
)
_CALL_KEYS = {"tool_calls", "arguments", "input", "partial_json", "name"}


class _RepeatFailedError(Exception):
    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


def _is_zero(value: object) -> bool:
    return str(value).lower() in ("false", "0", "0.0")


def _asks_for_greedy(fields: Json) -> bool:
    is_off = _is_zero(fields.get("do_sample")) and not fields.get("temperature")
    return is_off or _is_zero(fields.get("temperature")) or str(fields.get("top_k")) == "1"


def _is_id(difference: Difference) -> bool:
    return bool(_ID_KEY.fullmatch(difference.key))


def _overlap(one: Path, other: Path) -> bool:
    return one[: len(other)] == other[: len(one)]


def _follows_from(varied: list[Difference], difference: Difference) -> bool:
    """Say whether a difference may come from the sampling that made a side's own replies vary."""
    if any(_overlap(one.path, difference.path) for one in varied):
        return True
    if all(map(_is_id, varied)):
        return False
    # Finish reasons, counts and the presence of a call follow from the text. Another text, or
    # another number of answers, does not.
    return not difference.is_text and difference.path not in ((), ("choices",))


def _cause(difference: Difference) -> str:
    was, now = difference.was, difference.now
    if isinstance(was, Tokens):
        return "the text is the same, and its logprobs differ"
    if _CALL_KEYS.intersection(difference.path):
        return "a tool call differs"
    if difference.key in FINISH_KEYS:
        return "the finish reason differs"
    if is_scores(was) or is_scores(now):
        return "the embeddings or scores differ"
    if isinstance(was, list) and isinstance(now, list):
        return "the number of answers, or of their parts, differs"
    if difference.key == "index":
        return "the order differs"
    if isinstance(was, str) or isinstance(now, str):
        return "the text differs"
    return "a value differs"


def _most_telling(found: list[Difference]) -> Difference:
    """Other logprobs or another finish reason usually follow from another text."""
    return min(found, key=lambda one: (isinstance(one.was, Tokens), one.key in FINISH_KEYS))


@dataclass
class Comparison:
    fields: Json
    old: Reply
    new: Reply
    ask_target: Ask
    ask_against: Ask | None  # a capture cannot be asked
    tolerance: float

    def verdict(self) -> Verdict:
        if (self.old.status, self.new.status) != (200, 200):
            old_side = "--against" if self.ask_against else "the capture"
            return judge_statuses(self.old, self.new, old_side)
        try:
            return self._judge_answers()
        except _RepeatFailedError as error:
            return error.verdict
        except RecursionError:
            return Verdict(Outcome.FAILED, "a reply is nested too deeply to compare")

    def _content(self, reply: Reply) -> Any:
        content = content_of(reply)
        if corrections.of_shape(self.fields, self.old, reply) == corrections.EVERY_ANSWER:
            return content[:1]  # the old reply answered only the first prompt
        return content

    def _judge_answers(self) -> Verdict:
        was, now = content_of(self.old), self._content(self.new)
        found = list(differences(was, now))
        reshaped = corrections.of_shape(self.fields, self.old, self.new)
        if not reshaped and (lack := self._shape_difference(has_other_content=bool(found))):
            return Verdict(Outcome.DIFFERENT, lack)
        corrected, found = corrections.explain(self.fields, found, was, now)
        if found and self._was_cut_by_djl(was):
            corrected, found = corrections.MAX_TOKENS, []

        stable = self._stable(found, self.ask_target, now, "the target")
        if stable:
            return self._near_tie(was, now) or self._different(stable)
        sampled = [one for one in found if not _is_id(one)]
        if sampled:
            if self.ask_against and sampled == self._stable(
                sampled, self.ask_against, was, "--against"
            ):
                cause = "the target's answer varies, and that of --against does not"
                different = Verdict(Outcome.DIFFERENT, cause, _most_telling(sampled))
                return self._near_tie(was, now) or different
            cause = "the target's answer varies from one try to the next; status and shape agree"
            return Verdict(Outcome.NOT_COMPARED, cause, _most_telling(sampled))
        if correction := reshaped or corrected:
            return Verdict(Outcome.CORRECTED, correction, next(differences(was, now), None))
        return Verdict(Outcome.SAME, "status, shape and content")

    def _different(self, found: list[Difference]) -> Verdict:
        shown = _most_telling(found)
        cause = _cause(shown)
        if self.fields.get("seed") is not None and not _asks_for_greedy(self.fields):
            cause += ", in a request with a seed"
        return Verdict(Outcome.DIFFERENT, cause, shown)

    def _shape_difference(self, has_other_content: bool) -> str | None:
        if self.old.framing != self.new.framing:
            return f"it was {self.old.framing}, and is {self.new.framing}"
        for path, kind in lacking(self.old, self.new):
            may_go = has_other_content and _DEPEND_ON_TOKENS.search(path)
            if not (may_go or corrections.drops(self.fields, path)):
                return f"the reply lacks the {kind} at {path or '.'}"
        return None

    def _was_cut_by_djl(self, was: Any) -> bool:
        """Say whether the target gives the old answer when it has the limit that DJL imposed."""
        limit = corrections.DJL_MAX_TOKENS
        if "inputs" not in self.fields or self.fields.get("max_tokens") in (None, limit):
            return False
        again = self.ask_target({"max_tokens": limit})
        now = self._content(again)
        _, left = corrections.explain(self.fields, list(differences(was, now)), was, now)
        return again.status == 200 and not left

    def _stable(self, found: list[Difference], ask: Ask, first: Any, side: str) -> list[Difference]:
        """Ask one side again, and return the differences at which it repeats itself."""
        is_greedy = _asks_for_greedy(self.fields)
        if not found or (is_greedy and not any(map(_is_id, found))):
            return found
        varied: list[Difference] = []
        may_sample = self.fields.get("temperature") or self.fields.get("do_sample")
        for _ in range(_MAX_REPEATS):
            again = ask({})
            if again.status != 200:
                raise _RepeatFailedError(failure(f"asked again, {side}", again))
            changes = differences(first, self._content(again))
            # A greedy request has one right answer, so only its ids may vary.
            varied += filter(_is_id, changes) if is_greedy else changes
            found = [one for one in found if not _follows_from(varied, one)]
            has_varied = not all(map(_is_id, varied))
            if is_greedy or not found or not (may_sample or has_varied):
                break
        return found

    def _scored(self, ask: Ask, alternatives: int) -> tuple[str, Tokens] | None:
        changes = ties.asking_for_scores(self.fields, alternatives)
        reply = ask(changes) if changes else None
        answer = only_answer(content_of(reply)) if reply and reply.status == 200 else None
        return answer if answer and answer[1] else None

    def _near_tie(self, was: Any, now: Any) -> Verdict | None:
        before, after = only_answer(was), only_answer(now)
        if not (before and after) or before[0] == after[0]:
            return None
        scored, old_tokens = self._scored(self.ask_target, ties.ALTERNATIVES), before[1]
        if scored and self.ask_against and not old_tokens:
            old_scored = self._scored(self.ask_against, 0)
            if old_scored is None:
                return None
            old_tokens = old_scored[1]
        texts = before[0], after[0]
        if not (scored and ties.is_near_tie(texts, scored, old_tokens, self.tolerance)):
            return None
        cause = "two tokens had almost the same score"
        if all(token.logprob is None for token in old_tokens):
            cause += " on the target; the capture has no scores to confirm it"
        return Verdict(Outcome.TIE, cause, Difference((), *texts))

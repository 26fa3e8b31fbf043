"""What a request can be found to be, and the verdicts that follow from statuses alone."""

import enum
import re
from typing import NamedTuple

from slotwise.replay.differences import Difference
from slotwise.sending.replies import NO_ANSWER, UNSTATED, Reply

_DJL_ERROR = 424  # DJL's handler gives it for every failure, and to a whole batch
# These say nothing about the request itself.
_NOT_SERVED = (NO_ANSWER, 401, 403, 408, 429)

# Errors that differ only in a number have one cause, unless the number says which server, or why.
_NUMBER = re.compile(r"(?P<kept>://[\w.:-]+|Errno -?\d+|\b(\d+\.){3}\d+(:\d+)?)|(?<![\w.])\d+")


class Outcome(enum.Enum):
    DIFFERENT = "Real differences"
    FAILED = "Failures"
    REFUSED = "Refused by both, so not compared"
    NOT_COMPARED = "Not compared"
    TIE = "Near ties"
    CORRECTED = "Known corrections"
    SAME = "The same"

    @property
    def is_bad(self) -> bool:
        return self in (Outcome.DIFFERENT, Outcome.FAILED)


class Verdict(NamedTuple):
    outcome: Outcome
    cause: str
    difference: Difference | None = None  # the one to show


def _described(reply: Reply) -> str:
    """Leave out the numbers of a server's message, which would keep like errors from grouping."""
    if reply.status == 200:
        return "200"
    status = "an error" if reply.status == UNSTATED else reply.status
    reason = _NUMBER.sub(lambda match: match["kept"] or "N", reply.reason)[:120]
    return f"{status}: {reason}"


def failure(side: str, reply: Reply) -> Verdict:
    if reply.status == NO_ANSWER:
        return Verdict(Outcome.FAILED, f"{side} gave no answer: {reply.reason[:300]}")
    return Verdict(Outcome.FAILED, f"{side} gave {_described(reply)}")


def judge_alone(new: Reply) -> Verdict:
    if new.status == 200:
        return Verdict(Outcome.NOT_COMPARED, "answered, with no earlier reply to compare")
    return failure("the target", new)


def judge_statuses(old: Reply, new: Reply, old_side: str) -> Verdict:
    """Judge two replies of which at least one is not a 200."""
    if new.status in _NOT_SERVED or (new.status >= 500 and old.status != 200):
        return failure("the target", new)
    if old.status in _NOT_SERVED:
        return failure(old_side, old)
    is_djl_error = old.status == _DJL_ERROR and old.has_error_body
    if new.status == 200 and is_djl_error:
        return Verdict(Outcome.NOT_COMPARED, "a request that failed with 424 is served")
    if 200 not in (old.status, new.status):
        if old.status in (new.status, UNSTATED):
            return Verdict(Outcome.REFUSED, _described(new))
        if is_djl_error:
            return Verdict(Outcome.REFUSED, f"it was 424, and is {_described(new)}")
    was = "an error" if old.status == UNSTATED else old.status
    return Verdict(Outcome.DIFFERENT, f"the status was {was}, and is {_described(new)}")

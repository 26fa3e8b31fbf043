"""Replays one recorded request: sends it, and has each of its answers judged."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from slotwise.common.types import Json
from slotwise.replay.capture import Exchange
from slotwise.replay.compare import Comparison
from slotwise.replay.verdicts import Outcome, Verdict, judge_alone
from slotwise.sagemaker.client import Client
from slotwise.sending.replies import Reply
from slotwise.sending.send import send


class Judged(NamedTuple):
    exchange: Exchange
    old: Reply | None
    new: Reply
    verdict: Verdict


class Result(NamedTuple):
    exchange: Exchange
    old: Reply | None
    new: Reply
    judged: list[Judged]  # one, or one for each line of a body of JSON Lines


def _ask(client: Client, exchange: Exchange, changes: Json) -> Reply:
    return send(client, exchange.changed(changes).request)


def _lines(reply: Reply) -> list[Reply]:
    return [Reply(200, line) for line in reply.body.splitlines() if line.strip()]


@dataclass
class Replayer:
    target: Client
    against: Client | None
    tolerance: float

    def replay(self, exchange: Exchange) -> Result:
        old = send(self.against, exchange.request) if self.against else exchange.captured
        new = send(self.target, exchange.request)
        is_served = new.http_status == 200 and (old is None or old.http_status == 200)
        if exchange.lines and is_served:
            return Result(exchange, old, new, self._judge_lines(exchange, old, new))
        return Result(exchange, old, new, [self._judge(exchange, old, new)])

    def _judge(self, exchange: Exchange, old: Reply | None, new: Reply) -> Judged:
        if old is None:
            return Judged(exchange, old, new, judge_alone(new))
        ask_target = functools.partial(_ask, self.target, exchange)
        ask_against = functools.partial(_ask, self.against, exchange) if self.against else None
        comparison = Comparison(exchange.fields, old, new, ask_target, ask_against, self.tolerance)
        return Judged(exchange, old, new, comparison.verdict())

    def _judge_lines(self, exchange: Exchange, old: Reply | None, new: Reply) -> list[Judged]:
        asked, now = exchange.lines, _lines(new)
        was = _lines(old) if old else [None] * len(now)
        if len(asked) == len(was) == len(now):
            return [self._judge(*line) for line in zip(asked, was, now, strict=True)]
        if len(was) == len(now) or len(asked) == 1 or (old and old.status != 200):
            return [self._judge(exchange, old, new)]  # it was not answered line by line
        verdict = Verdict(Outcome.DIFFERENT, "the reply has another number of lines")
        return [Judged(exchange, old, new, verdict)]

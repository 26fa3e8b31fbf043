"""Sends a recording's requests, several at a time, and yields their results in order."""

import collections
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from slotwise.common.errors import LoadError
from slotwise.replay import compare, ties
from slotwise.replay.capture import Exchange
from slotwise.replay.replies import NO_ANSWER, Reply
from slotwise.sagemaker.client import Client, RefusedError, Request

_AHEAD = 4  # times the concurrency, so that one slow reply does not stop the others


class Result(NamedTuple):
    exchange: Exchange
    old: Reply | None
    new: Reply
    streams: bool
    verdict: compare.Verdict


def _send(client: Client, request: Request) -> Reply:
    began, first, parts = time.perf_counter(), 0.0, []
    try:
        for part in client.send(request):
            first = first or time.perf_counter() - began
            parts.append(part)
    except RefusedError as error:
        return Reply(error.status, error.body)
    except LoadError as error:
        return Reply(NO_ANSWER, str(error).encode())
    return Reply(200, b"".join(parts), time.perf_counter() - began, first)


@dataclass
class Replayer:
    target: Client
    against: Client | None
    tolerance: float

    def _replay(self, exchange: Exchange) -> Result:
        fields = exchange.fields
        streams = str(fields.get("stream")).lower() == "true"
        request = Request(exchange.body, exchange.content_type, streams)
        old = _send(self.against, request) if self.against else exchange.captured
        new = _send(self.target, request)
        if old is None:
            return Result(exchange, old, new, streams, compare.judge_alone(new))

        def is_near_tie() -> bool:
            body = ties.with_alternatives(exchange)
            if body is None:
                return False
            return ties.is_near_tie(old, _send(self.target, Request(body)), self.tolerance)

        return Result(exchange, old, new, streams, compare.compare(fields, old, new, is_near_tie))

    def run(self, exchanges: Iterable[Exchange], concurrency: int) -> Iterator[Result]:
        pending: collections.deque[Future[Result]] = collections.deque()
        pool = ThreadPoolExecutor(concurrency)
        try:
            for exchange in exchanges:
                pending.append(pool.submit(self._replay, exchange))
                if len(pending) >= _AHEAD * concurrency:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

"""Writes the load to the log, in CloudWatch's embedded metric format."""

import asyncio
import contextlib
import time
from collections.abc import Callable

import orjson

from slotwise.common.logs import write_bare
from slotwise.common.types import Json
from slotwise.service.outcome import Outcome

PERIOD_SECONDS = 10.0
_MOST_VALUES = 100  # that the format allows one metric in one record
_COUNTS = ("Requests", "Status429", "Status5xx")
_FIRST_TOKEN = "TimeToFirstToken"


class EmbeddedMetrics:
    """Its one dimension is the operator's, so no caller can add a series to the bill."""

    def __init__(self, name: str, waiting: Callable[[], int], running: Callable[[], int]) -> None:
        self._name, self._waiting, self._running = name, waiting, running
        self._counts = dict.fromkeys(_COUNTS, 0)
        self._first_token_times: list[float] = []
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_later(PERIOD_SECONDS, self._sample)

    def request_ended(self, outcome: Outcome) -> None:
        self._counts["Requests"] += 1
        if outcome.status == 429:
            self._counts["Status429"] += 1
        if outcome.status >= 500:
            self._counts["Status5xx"] += 1
        if outcome.first_token_seconds is not None:
            self._first_token_times.append(round(outcome.first_token_seconds * 1000, 1))
        # After a 5xx the process may be about to exit, and an alarm needs that one most.
        if outcome.status >= 500 or len(self._first_token_times) == _MOST_VALUES:
            self._write({})

    def count(self, event: str) -> None:
        """It reports requests alone."""

    async def close(self) -> None:
        self._timer.cancel()
        self._write({})

    def _sample(self) -> None:
        """The gauges are read at even intervals only, so that their average is one over time."""
        self._timer = self._loop.call_later(PERIOD_SECONDS, self._sample)
        self._write({"Waiting": self._waiting(), "Running": self._running()})

    def _write(self, gauges: Json) -> None:
        values: Json = {**gauges, **self._counts}
        metrics = [{"Name": name, "Unit": "Count"} for name in values]
        if self._first_token_times:
            values[_FIRST_TOKEN] = self._first_token_times
            metrics.append({"Name": _FIRST_TOKEN, "Unit": "Milliseconds"})
        self._counts, self._first_token_times = dict.fromkeys(_COUNTS, 0), []
        directive = {"Namespace": "Slotwise", "Dimensions": [["Service"]], "Metrics": metrics}
        metadata = {"Timestamp": int(time.time() * 1000), "CloudWatchMetrics": [directive]}
        line = orjson.dumps({"_aws": metadata, "Service": self._name, **values}) + b"\n"
        # As bytes, because vLLM's server puts its process's name before each line of text.
        with contextlib.suppress(OSError):  # as for the log, a broken pipe stops nothing
            write_bare(line)

"""One request's outputs, from vLLM's collector to the core's sink."""

from typing import Any

from slotwise.core.errors import RequestError
from slotwise.core.types import Request, Sink, Step, Top


def _top(position: dict[int, Any], count: int | None) -> Top:
    ranked = sorted(position.items(), key=lambda item: -item[1].logprob)
    return [(token, scored.logprob) for token, scored in ranked[:count]]


def _add_first_facts(step: Step, output: Any) -> None:
    step.cached_tokens = output.num_cached_tokens or 0
    if stats := output.metrics:
        step.queued_seconds = max(stats.scheduled_ts - stats.queued_ts, 0.0)
    if output.prompt_logprobs:
        step.prompt_logprobs = [
            position and {token: (one.logprob, one.rank) for token, one in position.items()}
            for position in output.prompt_logprobs
        ]


class _EnoughError(Exception):
    """Wakes the reader when the sink wants no more."""


class Reader:
    """Reads a collector with `get`, but takes what lies between the first and last output early.

    Waking a task costs as much as rendering a token, so the collector's `put` is pointed here. If
    vLLM should stop calling it, every output still arrives through `get`.
    """

    def __init__(self, request: Request, sink: Sink) -> None:
        self._request, self._sink = request, sink
        self._chosen = "logprob_token_ids" in request.options
        self._rivals = None if self._chosen else request.logprobs
        self.begun = False
        self.finished = False  # vLLM has let go of the request

    async def read(self, collector: Any) -> None:
        keep, ending = collector.put, False

        # It runs in the one task that serves every request, so nothing may be raised from it.
        def put(output: Any) -> None:
            nonlocal ending
            try:
                if ending or isinstance(output, Exception) or output.finished:
                    ending = True
                    keep(output)
                elif self._take(output):
                    raise _EnoughError
            except Exception as error:
                ending = True
                keep(error)

        try:
            while not self._take(await collector.get()):
                collector.put = put
        except _EnoughError:
            pass
        finally:
            vars(collector).pop("put", None)

    def _take(self, output: Any) -> bool:
        one = output.outputs[0]
        tokens = one.token_ids
        step = Step(tokens, None, None, one.finish_reason)
        if scores := one.logprobs:
            step.logprobs = [at[t].logprob for at, t in zip(scores, tokens, strict=True)]
            if self._rivals or self._chosen:
                step.top = [_top(position, self._rivals) for position in scores]
        if not self.begun:
            self.begun = bool(tokens)
            _add_first_facts(step, output)
        if step.finish:
            self.finished = True
            self._check_ending(step.finish)
        return self._sink(step) or self.finished

    def _check_ending(self, finish: str) -> None:
        if finish == "error" and (guide := self._request.guide):
            source = guide.source
            raise RequestError(f"vLLM cannot apply {source} to this model", param=source)
        if finish in ("error", "abort"):
            raise RequestError(f"vLLM ended the request with the reason {finish}", 500)

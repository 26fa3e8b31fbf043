"""One sequence's outputs, from vLLM's collector to the service's sink."""

from typing import Any

from slotwise.common.errors import RequestError
from slotwise.engines.base import check_prompt_logprobs
from slotwise.engines.vllm import compat
from slotwise.protocol.engine import Sequence, Sink, Step
from slotwise.protocol.events import TopLogprobs


def _top(position: dict[int, Any], count: int | None) -> TopLogprobs:
    ranked = sorted(position.items(), key=lambda item: -item[1].logprob)
    return [(token, scored.logprob) for token, scored in ranked[:count]]


def _add_first_facts(step: Step, output: Any) -> None:
    step.cached_tokens = output.num_cached_tokens or 0
    if stats := output.metrics:
        step.queued_seconds = max(stats.scheduled_ts - stats.queued_ts, 0.0)
    if output.prompt_logprobs:
        step.prompt_logprobs = [
            position
            and {
                token: (completion.logprob, completion.rank)
                for token, completion in position.items()
            }
            for position in output.prompt_logprobs
        ]
        check_prompt_logprobs(step.prompt_logprobs)


class _Bans:
    """Notices a step at which the options left no token. vLLM then returns a banned one."""

    def __init__(self, sequence: Sequence, eos_ids: frozenset[int]) -> None:
        self._allowed = set(sequence.sampling.allowed_token_ids)
        self._bad_words = sequence.sampling.bad_word_ids
        # vLLM lets a finished constraint end the sequence before min_tokens.
        self._min_tokens = 0 if sequence.constraint else sequence.sampling.min_tokens
        self._ends = {*eos_ids, *sequence.sampling.stop_token_ids}
        self._generated: list[int] = []

    @staticmethod
    def may_leave_nothing(sequence: Sequence) -> bool:
        sampling = sequence.sampling
        return bool(sampling.allowed_token_ids or (sequence.constraint and sampling.bad_word_ids))

    def check(self, tokens: list[int]) -> None:
        generated = self._generated
        for token in tokens:
            generated.append(token)
            if (
                (self._allowed and token not in self._allowed)
                or (token in self._ends and len(generated) <= self._min_tokens)
                or any(generated[-len(word) :] == word for word in self._bad_words)
            ):
                raise RequestError("the request's options together leave no token to choose")


class _EnoughError(Exception):
    """Wakes the reader when the sink wants no more."""


class Reader:
    """Reads a collector with `get`, but takes what lies between the first and last output early.

    Waking a task costs as much as rendering a token, so the collector's `put` is pointed here, and
    the shortcut brings most tokens sooner still. Without either, every output arrives by `get`.
    """

    def __init__(self, sequence: Sequence, sink: Sink, eos_ids: frozenset[int]) -> None:
        self._sequence, self._sink = sequence, sink
        self._bans = _Bans(sequence, eos_ids) if _Bans.may_leave_nothing(sequence) else None
        self._chosen = bool(sequence.sampling.engine_options.get("logprob_token_ids"))
        self._alternatives = None if self._chosen else sequence.logprobs
        self._uncounted_wait = sequence.waited_seconds
        self._counted_wait = 0.0
        self.begun = False
        self.finished = False  # vLLM has let go of the request

    def _count_wait(self, output: Any) -> None:
        """Add the time in Slotwise's queue to the queue time that vLLM's metrics will report."""
        if (stats := getattr(output, "metrics", None)) and stats.queued_ts:
            stats.queued_ts -= self._uncounted_wait
            self._counted_wait, self._uncounted_wait = self._uncounted_wait, 0.0

    async def read(self, collector: Any, shortcut: compat.Shortcut) -> None:
        keep, ending, sink = collector.put, False, self._sink

        def end(last: Any) -> None:
            nonlocal ending
            ending = True
            shortcut.leave(collector)
            keep(last)

        # These two run in the one task that serves every request, so nothing may be raised.
        def put(output: Any) -> None:
            try:
                if self._uncounted_wait:
                    self._count_wait(output)
                if ending or isinstance(output, Exception) or output.finished:
                    end(output)
                elif self._take(output):
                    end(_EnoughError())
            except Exception as error:
                end(error)

        def take_step(step: Step) -> None:
            if sink(step):
                end(_EnoughError())

        try:
            while not self._take(await collector.get()):
                compat.redirect_collector(collector, put)
                if self.begun and not (self._bans or self._chosen):
                    shortcut.follow(collector, take_step, self._alternatives)
        except _EnoughError:
            pass
        finally:
            shortcut.leave(collector)
            compat.restore_collector(collector)

    def _take(self, output: Any) -> bool:
        completion = output.outputs[0]
        tokens = completion.token_ids
        if self._bans:
            self._bans.check(tokens)
        step = Step(tokens, None, None, completion.finish_reason)
        if scores := completion.logprobs:
            step.logprobs = [at[t].logprob for at, t in zip(scores, tokens, strict=True)]
            if self._alternatives or self._chosen:
                step.top = [_top(position, self._alternatives) for position in scores]
        if not self.begun:
            self.begun = bool(tokens)
            _add_first_facts(step, output)
            step.queued_seconds = max(step.queued_seconds - self._counted_wait, 0.0)
        if step.finish:
            self.finished = True
            self._check_ending(step.finish)
        return self._sink(step) or self.finished

    def _check_ending(self, finish: str) -> None:
        if finish == "error" and (constraint := self._sequence.constraint):
            source = constraint.source
            raise RequestError(f"vLLM cannot apply {source} to this model", param=source)
        if finish not in ("stop", "length", "repetition"):
            raise RequestError(f"vLLM ended the request with the reason {finish}", 500)

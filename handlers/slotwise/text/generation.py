"""One sequence as it grows: engine steps in; text, scores and a finish reason out."""

import contextvars
import functools
import time
from collections import abc
from collections.abc import Callable
from dataclasses import dataclass

from slotwise.common.errors import RequestError
from slotwise.protocol.engine import ChatParser, Engine, RankedLogprobs, Sequence, Step, TopLogprobs
from slotwise.text.detokenizer import Detokenizer
from slotwise.text.stops import StopStrings
from slotwise.text.vocabulary import Vocabulary

NO_TOKEN = -1
Emit = Callable[["Generation"], None]


@dataclass(slots=True)
class TextRules:
    stop: abc.Sequence[str] = ()
    include_stop: bool = False
    skip_special: bool = True


class Progress:
    """Counts what the engine owes and what it has delivered, for the stall watchdog."""

    __slots__ = ("running", "steps")

    def __init__(self) -> None:
        self.running = self.steps = 0


class Generation:
    def __init__(
        self,
        index: int,
        prompt_index: int,
        prompt_text: str | None,
        sequence: Sequence,
        rules: TextRules,
        vocabulary: Vocabulary,
        parser: ChatParser | None = None,
    ) -> None:
        self.index, self.prompt_index = index, prompt_index
        self.sequence, self.vocabulary, self.parser = sequence, vocabulary, parser
        self._prompt_text = prompt_text
        self._include_stop = rules.include_stop
        self._detokenizer = Detokenizer(vocabulary, rules.skip_special)
        self._stops = StopStrings(rules.stop, rules.include_stop) if rules.stop else None
        # One entry a token. `tops` stays empty unless alternatives were asked for.
        self.ids: list[int] = []
        self.pieces: list[str] = []
        self.logprobs: list[float | None] = []
        self.tops: list[TopLogprobs] = []
        # The newest record. Its token is NO_TOKEN if the engine ended on a step without one.
        self.token = NO_TOKEN
        self.piece = ""
        self.logprob: float | None = None
        self.finish: str | None = None  # length, eos_token, stop_sequence, or an engine's own word
        self.stop_reason: str | int | None = None
        self.prompt_logprobs: list[RankedLogprobs | None] | None = None
        self.cached_tokens = 0
        self.scheduled_at = self.first_token_at = 0.0
        self._least = sequence.options.get("min_tokens", 0)
        self._eos_ids: frozenset[int] = frozenset()
        self._error: Exception | None = None

    @property
    def text(self) -> str:
        return "".join(self.pieces) if self.pieces else self.piece

    @property
    def prompt_text(self) -> str:
        if self._prompt_text is None:
            self._prompt_text = self.vocabulary.decode(self.sequence.token_ids)
        return self._prompt_text

    def scored_prompt(self) -> list[tuple[int, float | None, RankedLogprobs | None]]:
        """List the prompt's tokens, with their scores and rivals where the engine gave them."""
        tokens = self.sequence.token_ids
        positions = self.prompt_logprobs or [None] * len(tokens)
        return [
            (token, ranked[token][0] if ranked and token in ranked else None, ranked)
            for token, ranked in zip(tokens, positions, strict=False)
        ]

    @property
    def mean_logprob(self) -> float:
        return sum(logprob or 0.0 for logprob in self.logprobs) / max(len(self.logprobs), 1)

    async def run(self, engine: Engine, progress: Progress, emit: Emit | None) -> None:
        """Generate to the end, calling `emit` once a token."""
        self._eos_ids = engine.info.eos_ids
        self.scheduled_at = time.monotonic()
        # The engine calls from a task of its own, where current_request() would be another's.
        in_context: Callable[..., bool] = contextvars.copy_context().run
        sink = functools.partial(in_context, self._accept, progress, emit)
        progress.running += 1
        try:
            await engine.generate(self.sequence, sink)
            if self._error:
                raise self._error
        finally:
            progress.running -= 1
            self._error = None
        if not self.finish:
            raise RequestError("the engine ended the request without finishing it", 500)

    def _accept(self, progress: Progress, emit: Emit | None, step: Step) -> bool:
        progress.steps += 1
        try:
            if not self.ids:
                self._note_start(step)
            for position, token in enumerate(step.token_ids):
                self._add(token, step, position)
                if emit:
                    emit(self)
                if self.finish:
                    return True
            if not step.finish:
                return False
            self._end_without_token(step.finish)
            if emit:
                emit(self)
        except Exception as error:
            self._error = error
        return True

    def _add(self, token: int, step: Step, position: int) -> None:
        ids, finish = self.ids, step.finish
        ids.append(token)
        if finish and position < len(step.token_ids) - 1:
            finish = None
        silent = finish == "stop" and self._is_silent_end(token)
        piece = "" if silent else self._detokenizer.step(token)
        if finish is None and len(ids) >= self.sequence.max_tokens:
            finish = "length"
        if finish:
            piece += self._detokenizer.flush()
        if (stops := self._stops) and len(ids) > self._least:
            piece = stops.feed(piece)
            if stops.matched:
                finish = "stop"
        self.token = token
        self.logprob = logprob = step.logprobs[position] if step.logprobs else None
        if finish:
            piece += self._conclude(finish)
        self.piece = piece
        self.pieces.append(piece)
        self.logprobs.append(logprob)
        if step.top:
            self.tops.append(step.top[position])

    def _note_start(self, step: Step) -> None:
        self.first_token_at = time.monotonic()
        self.prompt_logprobs = step.prompt_logprobs or self.prompt_logprobs
        self.cached_tokens = step.cached_tokens
        self.scheduled_at += step.queued_seconds

    def _is_silent_end(self, token: int) -> bool:
        ends = token in self._eos_ids or token in self._stop_ids()
        return ends and not self._include_stop

    def _stop_ids(self) -> abc.Sequence[int]:
        return self.sequence.options.get("stop_token_ids") or ()

    def _conclude(self, finish: str) -> str:
        """Set the finish reason, and return the text that was held back for nothing."""
        if self._stops and self._stops.matched:
            self.finish, self.stop_reason = "stop_sequence", self._stops.matched
        elif finish == "stop" and self.token in self._stop_ids():
            self.finish, self.stop_reason = "stop_sequence", self.token
        else:
            self.finish = "eos_token" if finish == "stop" else finish
        return self._stops.flush() if self._stops else ""

    def _end_without_token(self, finish: str) -> None:
        self.token, self.logprob = NO_TOKEN, None
        rest = self._detokenizer.flush()
        self.piece = (self._stops.feed(rest) if self._stops else rest) + self._conclude(finish)
        if self.pieces:
            self.pieces[-1] += self.piece

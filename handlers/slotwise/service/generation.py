"""One sequence while the engine runs it: the engine's steps go in, and events come out."""

import contextvars
import functools
import time
from collections.abc import Callable

from slotwise.admission.generation import Admitted
from slotwise.common.errors import RequestError
from slotwise.protocol.engine import Engine, EngineFinish, Step
from slotwise.protocol.events import (
    NO_TOKEN,
    Event,
    Events,
    Finished,
    FinishReason,
    Output,
    PromptFacts,
    TextDelta,
    Token,
)
from slotwise.scheduling.tenants import Tenant
from slotwise.service.watchdog import Progress
from slotwise.text.detokenizer import Detokenizer
from slotwise.text.stops import StopStrings
from slotwise.text.vocabulary import Vocabulary

# Called for each token, on the event loop, with its events and the output that includes them.
Emit = Callable[[Output, Events], None]


class Generation:
    """Everything here runs in the engine's callback, so no task has to wake for a token."""

    __slots__ = (
        "_detokenizer",
        "_eos_ids",
        "_error",
        "_include_stop",
        "_max_tokens",
        "_parser",
        "_reply_tokens",
        "_stops",
        "first_token_at",
        "output",
        "scheduled_at",
        "sequence",
    )

    def __init__(self, index: int, admitted: Admitted, vocabulary: Vocabulary) -> None:
        self.sequence = sequence = admitted.sequence
        prompt = PromptFacts(
            admitted.prompt_index, sequence.token_ids, sequence.prompt_length, admitted.prompt_text
        )
        self.output = Output(index, prompt, vocabulary, sequence.sampling.seed)
        self.output.is_parsed = admitted.parser is not None
        self.scheduled_at = self.first_token_at = 0.0
        rules = admitted.rules
        self._include_stop = rules.include_stop
        self._detokenizer = Detokenizer(vocabulary, rules.skip_special)
        self._stops = StopStrings(rules.stop, rules.include_stop) if rules.stop else None
        self._parser, self._reply_tokens = admitted.parser, admitted.reply_tokens
        self._max_tokens = sequence.max_tokens
        self._eos_ids: frozenset[int] = frozenset()
        self._error: Exception | None = None

    async def run(
        self, engine: Engine, progress: Progress, tenant: Tenant, emit: Emit | None
    ) -> None:
        """Generate to the end. Cancelling this aborts the sequence."""
        self._eos_ids = engine.info.eos_ids
        self.scheduled_at = time.monotonic()
        # The engine calls from a task of its own, where current_request() would be another's.
        in_context: Callable[..., bool] = contextvars.copy_context().run
        sink = functools.partial(in_context, self._take_step, progress, tenant, emit)
        progress.running += 1
        try:
            await engine.generate(self.sequence, sink)
            if self._error:
                raise self._error
        finally:
            progress.running -= 1
            self._error = None
        if not self.output.finished:
            raise RequestError("the engine ended the request without finishing it", 500)

    def _take_step(self, progress: Progress, tenant: Tenant, emit: Emit | None, step: Step) -> bool:
        """Return whether the sequence has ended. An error is kept for `run` to raise."""
        progress.steps += 1
        tenant.tokens += len(step.token_ids)
        output = self.output
        try:
            if not output.ids:
                self._note_start(step)
            for position, token_id in enumerate(step.token_ids):
                events = self._add_token(token_id, step, position)
                if emit:
                    emit(output, events)
                if output.finished:
                    return True
            if not step.finish:
                return False
            events = self._add_bare_end(step.finish)
            if emit:
                emit(output, events)
        except Exception as error:
            self._error = error
        return True

    def _note_start(self, step: Step) -> None:
        if step.token_ids or step.finish:
            self.first_token_at = time.monotonic()
        self.scheduled_at += step.queued_seconds
        prompt = self.output.prompt
        prompt.logprobs = step.prompt_logprobs or prompt.logprobs
        prompt.cached_tokens = step.cached_tokens

    def _add_token(self, token_id: int, step: Step, position: int) -> Events:
        count = len(self.output.ids) + 1
        if count > self._reply_tokens:
            raise RequestError(
                f"the reply is too large: with this many sequences and logprobs, each sequence may "
                f"have {self._reply_tokens} tokens"
            )
        finish = step.finish
        if finish and position < len(step.token_ids) - 1:
            finish = None
        hidden = finish == "stop" and self._is_hidden_end(token_id)
        text = "" if hidden else self._detokenizer.step(token_id)
        if finish is None and count >= self._max_tokens:
            finish = "length"
        if finish:
            text += self._detokenizer.flush()
        token = Token(
            token_id,
            text,
            step.logprobs[position] if step.logprobs else None,
            step.top[position] if step.top else None,
        )
        if not (finish or self._stops or self._parser):
            return self.output.fold_text(token)
        return self._add(token, finish, may_stop=count > self.sequence.sampling.min_tokens)

    def _add_bare_end(self, finish: EngineFinish) -> Events:
        return self._add(Token(NO_TOKEN, self._detokenizer.flush()), finish, may_stop=True)

    def _add(self, token: Token, finish: EngineFinish | None, may_stop: bool) -> Events:
        stops = self._stops if may_stop else None
        released: list[Event]
        if self._parser:
            self._parser.stops = stops
            released = self._parser.feed(token, bool(finish), finish in ("length", "repetition"))
            finish = "stop" if self._parser.has_ended else finish
        else:
            if stops:
                token.text = stops.feed(token.text)
                if stops.matched:
                    finish = "stop"
                elif finish:
                    token.text += stops.flush()  # it began like a stop string, but was not one
            if not finish:
                return self.output.fold_text(token)
            released = [TextDelta(token.text)]
        if finish:
            released.append(self._finished(token.id, finish))
        events = (token, *released)
        self.output.fold(events)
        return events

    def _is_hidden_end(self, token_id: int) -> bool:
        ends = token_id in self._eos_ids or token_id in self.sequence.sampling.stop_token_ids
        return ends and not self._include_stop

    def _finished(self, token_id: int, finish: EngineFinish) -> Finished:
        if self._stops and self._stops.matched:
            return Finished(FinishReason.STOP, self._stops.matched)
        if finish != "stop":
            return Finished(FinishReason(finish))
        adapter = self.sequence.adapter
        is_adapters_end = adapter and token_id in adapter.end_token_ids
        if token_id in self.sequence.sampling.stop_token_ids and not is_adapters_end:
            return Finished(FinishReason.STOP, token_id)
        return Finished(FinishReason.END_TOKEN)

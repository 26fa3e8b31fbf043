"""One sequence from its first token to its last, through as many attempts as that takes.

An attempt is one stay in an engine. It ends early when the engine dies, when the scheduler pauses
the sequence, or when the engine yields it. The next attempt is the first of these that applies:

1. It resumes, if the engine held no state for it, no seed was in use, and the engine takes a prompt
   of its length (see `resuming.py`).
2. It starts again, if none of its tokens has been sent.
3. It is replayed, if it is greedy or seeded: it starts again, and must repeat what was sent.
4. It resumes with a new seed, if the seed was its only state.
5. It fails with a 503.
"""

import asyncio
import contextvars
import dataclasses
import functools
import time
from collections.abc import Callable

from slotwise.admission.generation import Admitted
from slotwise.common.errors import RequestError
from slotwise.protocol.engine import Engine, EngineInfo, Sequence, Step
from slotwise.protocol.events import Events, Output
from slotwise.protocol.jobs import Constraint
from slotwise.scheduling.tenants import Tenant
from slotwise.service import resuming
from slotwise.service.steering import Steering
from slotwise.service.transcript import Transcript
from slotwise.service.watchdog import Progress
from slotwise.text.vocabulary import Vocabulary

# Called for each token, on the event loop, with its events and the output that includes them.
Emit = Callable[[Output, Events], None]


class Generation:
    """`_take_step` runs in the engine's callback, so no task has to wake for a token."""

    def __init__(
        self,
        index: int,
        admitted: Admitted,
        vocabulary: Vocabulary,
        info: EngineInfo,
        emit: Emit | None,
        streams: bool,
        arrived: float,
    ) -> None:
        self.sequence = admitted.sequence
        self._new_transcript = functools.partial(
            Transcript, index, admitted, vocabulary, info.eos_ids
        )
        self._transcript = self._new_transcript()
        self.output = self._transcript.output
        self.scheduled_at = self.first_token_at = 0.0
        self.task: asyncio.Task[None] | None = None  # the current attempt's
        self.all_tokens = 0  # that engines have given it, also those that it has had twice
        self._info, self._guidance, self._vocabulary = info, admitted.guidance, vocabulary
        self._steering = Steering(self._guidance, vocabulary) if self._guidance else None
        self._streams, self._emit = streams, emit
        self._emit_at_end: Emit | None = None
        self._held_events: list[Events] = []
        full_length = self.sequence.prompt_length + self.sequence.max_tokens
        may_start_again = self._steering or not resuming.is_exact(self.sequence, info, full_length)
        if emit and not streams and may_start_again:
            # The renderer must not see tokens that starting again would take back.
            self._emit, self._emit_at_end = self._hold_events, emit
        self._attempts, self._arrived = 0, arrived
        self._to_repeat: list[int] = []  # of a replay, the last first
        self._has_diverged = self._has_yielded = False
        self._error: Exception | None = None

    @property
    def length(self) -> int:
        return self.sequence.prompt_length + len(self.output.ids)

    @property
    def constraint(self) -> Constraint | None:
        """Return the one under which the latest token was generated."""
        return (self._steering and self._steering.constraint) or self.sequence.constraint

    @property
    def is_resumable(self) -> bool:
        if self._steering and self._steering.constraint:
            return False
        return resuming.is_exact(self.sequence, self._info, self.length)

    async def attempt(self, engine: Engine, progress: Progress, tenant: Tenant) -> None:
        """Generate to the end. Cancelling this takes the sequence out of the engine."""
        if not self.first_token_at:
            self.scheduled_at = time.monotonic()
        # The engine calls from a task of its own, where current_request() would be another's.
        in_context: Callable[..., bool] = contextvars.copy_context().run
        while not self.output.finished:
            sequence = self._next_sequence()
            if not self.output.ids:
                sequence.waited_seconds = time.monotonic() - self._arrived
            sink = functools.partial(in_context, self._take_step, self._attempts, progress, tenant)
            try:
                await engine.generate(sequence, sink)
            finally:
                self._attempts += 1
            self._check_ending()

    def _check_ending(self) -> None:
        self.raise_own_error()
        if not (self.output.finished or self._has_yielded or self._has_diverged):
            raise RequestError("the engine ended the request without finishing it", 500)

    def raise_own_error(self) -> None:
        """Raise what went wrong while a step was taken, which the engine's callback could not."""
        error, self._error = self._error, None
        if error:
            raise error

    def _next_sequence(self) -> Sequence:
        if not self._attempts:
            return self.sequence
        return dataclasses.replace(
            self._after_a_break(), key=f"{self.sequence.key}.{self._attempts}"
        )

    def _after_a_break(self) -> Sequence:
        sequence, ids = self.sequence, self.output.ids
        has_yielded, has_diverged = self._has_yielded, self._has_diverged
        self._has_yielded = self._has_diverged = False
        if has_yielded:  # a replay goes on from where it has got to
            return self._resumed(ids[: len(ids) - len(self._to_repeat)])
        self._to_repeat = []
        if not ids:
            return sequence
        if self.is_resumable:
            return self._resumed(ids)
        if not self._streams:
            if self._guidance:
                self._steering = Steering(self._guidance, self._vocabulary)
            self._transcript, self._held_events = self._new_transcript(), []
            self.output = self._transcript.output
            return sequence
        state, steering = resuming.obstacle(sequence, self._info, self.length), self._steering
        if steering and steering.constraint:
            state = "a constraint"
        is_steered = steering is not None and steering.has_acted
        if resuming.is_repeatable(sequence) and not (has_diverged or is_steered):
            self._to_repeat = ids[::-1]
            return sequence
        if not state:
            return self._resumed(ids)
        raise RequestError(
            f"the engine was restarted, and a stream with {state} cannot be resumed exactly; "
            "send the request again",
            503,
        )

    def _resumed(self, output: list[int]) -> Sequence:
        resumed = resuming.resumed(self.sequence, output)
        return self._steering.steered(resumed) if self._steering else resumed

    def _take_step(self, attempt: int, progress: Progress, tenant: Tenant, step: Step) -> bool:
        """Return whether the attempt has ended."""
        if attempt != self._attempts:
            return True
        progress.steps += 1
        tenant.tokens += len(step.token_ids)
        self.all_tokens += len(step.token_ids)
        try:
            if not self.output.ids:
                self._note_start(step)
            if self._steering and step.token_ids and not self._to_repeat:
                return self._take_steered(step, self._steering)
            return self._take(step)
        except Exception as error:
            self._error = error
            return True

    def _take_steered(self, step: Step, steering: Steering) -> bool:
        for at, token in enumerate(step.token_ids):
            if (instead := steering.instead_of(token, self._transcript.awaited_call)) is not None:
                return self._insert(instead, steering)
            has_switched = steering.follow(token)
            is_last = at == len(step.token_ids) - 1
            one = Step(
                [token],
                step.logprobs and step.logprobs[at : at + 1],
                step.top and step.top[at : at + 1],
                step.finish if is_last and not has_switched else None,  # or a constraint ends it
                step.yields and is_last,
            )
            if self._take(one):
                return True
            if has_switched or (closing := steering.closing_ids(self.output)):
                return self._insert([] if has_switched else closing, steering)
        return False

    def _insert(self, ids: list[int], steering: Steering) -> bool:
        """Add tokens that no engine chose, and end the attempt."""
        for token in ids:
            steering.follow(token)
        step = Step(ids, yields=True)
        if self.sequence.logprobs is not None:
            step.logprobs = [0.0] * len(ids)
        if self.sequence.logprobs:
            step.top = [[(token, 0.0)] for token in ids]
        self._take(step)
        return True

    def _take(self, step: Step) -> bool:
        output, emit, add_token = self.output, self._emit, self._transcript.add_token
        for position, token_id in enumerate(step.token_ids):
            if self._to_repeat:
                if token_id == self._to_repeat.pop():
                    continue
                self._has_diverged = True
                return True
            events = add_token(token_id, step, position)
            if emit:
                emit(output, events)
            if output.finished:
                return True
        if not step.finish:
            self._has_yielded = step.yields
            return False
        events = self._transcript.add_bare_end(step.finish)
        if emit:
            emit(output, events)
        return True

    def _note_start(self, step: Step) -> None:
        if not self.first_token_at:
            self.scheduled_at += step.queued_seconds
            if step.token_ids or step.finish:
                self.first_token_at = time.monotonic()
        prompt = self.output.prompt
        prompt.logprobs = step.prompt_logprobs or prompt.logprobs
        prompt.cached_tokens = step.cached_tokens

    def _hold_events(self, output: Output, events: Events) -> None:
        self._held_events.append(events)
        if output.finished and self._emit_at_end:
            growing = output.blank()
            for held in self._held_events:
                growing.fold(held)
                self._emit_at_end(growing, held)

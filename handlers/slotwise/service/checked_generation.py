"""A sequence whose tool calls must fit a strict tool's schema, or a custom tool's grammar.

A constraint can follow a call only where the model writes it as JSON. So the reply is first a
draft, and every such call in it is checked when the draft is complete. A call that does not fit is
rewritten: the engine gets the draft up to that call, and a cue that quotes it, and writes the
arguments again under a constraint. They replace the first ones, and the tokens of both count.

Invariants:

- No call that is known not to fit is in a reply that ends without an error. The exception is one
  that the token limit cuts off, in a reply that says so.
- A call streams as it is made only if its own schema constrains it. From the first call that must
  be checked and is not so constrained, the rest of the reply is held back until the check.
- `attempt` may be cancelled at any point, and the next goes on from there.
"""

import asyncio
import dataclasses
import json
from collections.abc import Awaitable, Callable
from typing import Any

from slotwise.admission.generation import Admitted
from slotwise.chat.call_check import CallChecker
from slotwise.chat.calls import is_object
from slotwise.common.errors import RequestError, show
from slotwise.protocol.engine import Engine, EngineInfo
from slotwise.protocol.events import Events, Finished, FinishReason, Output, ToolCallStart
from slotwise.protocol.jobs import Constraint, TextRules
from slotwise.scheduling.tenants import Tenant
from slotwise.service import resuming
from slotwise.service.draft import Draft
from slotwise.service.generation import Emit, Generation
from slotwise.service.watchdog import Progress
from slotwise.text.vocabulary import Vocabulary

_CUT_OFF = (FinishReason.LENGTH, FinishReason.REPETITION)


def _cut_off(output: Output) -> Finished | None:
    finished = output.finished
    return finished if finished and finished.reason in _CUT_OFF else None


def _as_arguments(rule: Constraint, written: Output) -> str:
    """A grammar is for a custom tool's one text, so that text is put in an object."""
    if rule.kind == "json" or (_cut_off(written) and not written.text):
        return written.text.strip()
    arguments = json.dumps({"input": written.text}, ensure_ascii=False)
    return arguments.removesuffix('"}') if _cut_off(written) else arguments


def _misfit(name: str, problem: str) -> RequestError:
    return RequestError(
        f"the model called {show(name)} with arguments that {problem}; "
        "do not run the call, and try again",
        500,
    )


class CheckedGeneration:
    def __init__(
        self,
        index: int,
        admitted: Admitted,
        vocabulary: Vocabulary,
        info: EngineInfo,
        emit: Emit | None,
        streams: bool,
        arrived: float,
        checker: CallChecker,
        off_loop: Callable[..., Awaitable[Any]],  # calls a function on the tenant's share of a pool
    ) -> None:
        self.sequence = admitted.sequence
        self.task: asyncio.Task[None] | None = None
        self._admitted, self._vocabulary, self._info = admitted, vocabulary, info
        self._emit, self._streams, self._arrived = emit, streams, arrived
        self._checker, self._off_loop = checker, off_loop
        self._first = Generation(index, admitted, vocabulary, info, self._take, streams, arrived)
        self._draft = Draft()
        self._sent: Output | None = None
        self._calls_checked = 0
        self._rewrites: dict[int, Generation] = {}  # by the index of the call

    @property
    def output(self) -> Output:
        """Until the reply is sent, it is unfinished, and has every token that was generated."""
        if self._sent and self._sent.finished:
            return self._sent
        first = self._first.output
        if not first.finished:
            return first
        more = [token for each in self._rewrites.values() for token in each.output.ids]
        return dataclasses.replace(first, ids=first.ids + more, finished=None)

    @property
    def scheduled_at(self) -> float:
        return self._first.scheduled_at

    @property
    def first_token_at(self) -> float:
        return self._first.first_token_at

    @property
    def all_tokens(self) -> int:
        return self._first.all_tokens + sum(each.all_tokens for each in self._rewrites.values())

    @property
    def length(self) -> int:
        return self._first.length

    @property
    def is_resumable(self) -> bool:
        return self._first.is_resumable and not self._first.output.finished

    def raise_own_error(self) -> None:
        for each in (self._first, *self._rewrites.values()):
            each.raise_own_error()

    def _take(self, output: Output, events: Events) -> None:
        self._draft.note(output, events)
        is_held = self._draft.is_holding or any(
            type(event) is ToolCallStart and self._must_wait(event.name) for event in events
        )
        if output.finished and not is_held:  # a call that has streamed may yet fail the reply
            is_held = any(call.name in self._admitted.call_rules for call in output.tool_calls)
        if is_held:
            self._draft.hold(events)
        else:
            self._send(events)

    def _must_wait(self, name: str) -> bool:
        rule, applied = self._admitted.call_rules.get(name), self._first.constraint
        if rule is None:
            return False
        return not (self._streams and rule.kind == "json" and applied and applied.source == "tools")

    def _send(self, events: Events) -> None:
        self._sent = self._sent or self._first.output.blank()
        self._sent.fold(events)
        if self._emit:
            self._emit(self._sent, events)

    async def attempt(self, engine: Engine, progress: Progress, tenant: Tenant) -> None:
        if not self._first.output.finished:
            await self._first.attempt(engine, progress, tenant)
        while self._calls_checked < len(self._first.output.tool_calls) and not self._draft.cut_off:
            await self._settle(self._calls_checked, engine, progress, tenant)
            self._calls_checked += 1
        for events in self._draft.release():
            self._send(events)

    async def _settle(self, index: int, engine: Engine, progress: Progress, tenant: Tenant) -> None:
        call = self._first.output.tool_calls[index]
        rule = self._admitted.call_rules.get(call.name)
        if rule is None:
            return
        if index not in self._rewrites:
            if not await self._needs_rewriting(index, rule):
                return
            new = await self._new_rewrite(index, rule)
            if new is None:
                return self._draft.replace(index, "", Finished(FinishReason.LENGTH))
            self._rewrites[index] = new
        rewrite = self._rewrites[index]
        await rewrite.attempt(engine, progress, tenant)
        arguments, cut_off = _as_arguments(rule, rewrite.output), _cut_off(rewrite.output)
        # An engine's library may pass over a keyword, and a caller's stop token ends any text.
        if not cut_off and not is_object(arguments):
            raise _misfit(call.name, "are not valid JSON")
        if not cut_off and (problem := await self._problem(rule, arguments)):
            raise _misfit(call.name, problem)
        self._draft.replace(index, arguments, cut_off)

    async def _problem(self, rule: Constraint, arguments: str) -> str | None:
        problem: str | None = await self._off_loop(self._checker.problem, rule, arguments)
        return problem

    async def _needs_rewriting(self, index: int, rule: Constraint) -> bool:
        first = self._first.output
        call = first.tool_calls[index]
        has_streamed = self._sent is not None and index < len(self._sent.tool_calls)
        may_be_partial = _cut_off(first) and call is first.tool_calls[-1]
        if may_be_partial and not is_object(call.arguments):
            return False
        problem = await self._problem(rule, call.arguments)
        if not has_streamed:
            return problem != ""  # where the check cannot tell, the constraint still holds
        # A parser may have closed the object that the token limit cut off.
        if problem and not (may_be_partial and self._draft.ends_in_call):
            raise _misfit(call.name, problem)
        return False

    async def _new_rewrite(self, index: int, rule: Constraint) -> Generation | None:
        """Return None if max_tokens or the context leaves no room for it."""
        first = self._first.output
        call, used = first.tool_calls[index], len(self.output.ids)
        cue = await self._off_loop(self._checker.cue, call.name, rule, call.arguments)
        before = first.ids[: self._draft.tokens_before_calls[index]]
        sequence = resuming.constrained(resuming.resumed(self.sequence, before + cue), rule)
        sequence.key += f".call{index}"
        sequence.max_tokens = min(
            self.sequence.max_tokens - used, self._info.context_length - sequence.prompt_length
        )
        if sequence.max_tokens < 1:
            return None
        admitted = dataclasses.replace(
            self._admitted,
            sequence=sequence,
            rules=TextRules(),
            new_parser=None,
            guidance=None,
            reply_tokens=self._admitted.reply_tokens - used,
        )
        vocabulary, add_token = self._vocabulary, self._draft.add_token
        return Generation(0, admitted, vocabulary, self._info, add_token, False, self._arrived)

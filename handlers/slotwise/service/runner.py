"""Runs an admitted request's sequences to their ends, and writes its reply."""

import asyncio
import functools
from collections.abc import Awaitable

from slotwise.admission.admission import Work
from slotwise.admission.pooling import Pooled
from slotwise.chat.call_check import CallChecker
from slotwise.common import limits
from slotwise.common.errors import CLOSED, RequestError
from slotwise.common.logs import label
from slotwise.protocol.engine import Engine
from slotwise.protocol.events import Events, Output
from slotwise.scheduling.lobby import SMALL_BYTES
from slotwise.scheduling.pending import Pending
from slotwise.scheduling.pool import FairPool
from slotwise.scheduling.scheduler import Scheduler
from slotwise.scheduling.tenants import Tenant
from slotwise.service.checked_generation import CheckedGeneration
from slotwise.service.exchange import AnyRun, Exchange
from slotwise.service.generation import Emit, Generation
from slotwise.service.metrics import Recorder
from slotwise.service.pacing import Pacer
from slotwise.service.pooling import Pooling
from slotwise.service.supervised import SupervisedEngine
from slotwise.service.supervisor import has_returned
from slotwise.service.suspects import Case
from slotwise.text.vocabulary import Vocabulary

_BYTES_A_TOKEN, _BYTES_A_SCORED_TOKEN = 32, 512  # about, in a whole reply


class Runner:
    def __init__(
        self,
        engine: SupervisedEngine,
        vocabulary: Vocabulary,
        checker: CallChecker,
        scheduler: Scheduler,
        pending: Pending,
        pool: FairPool,
        pacer: Pacer,
        recorder: Recorder,
    ) -> None:
        self._engine, self._vocabulary, self._recorder = engine, vocabulary, recorder
        self._supervisor = engine.supervisor
        self._scheduler, self._pending, self._pool, self._pacer = scheduler, pending, pool, pacer
        self._checker, self._check_lane = checker, pool.lane(4, 2)

    async def run(self, exchange: Exchange, work: Work) -> bytes:
        """Return the reply's last bytes. If one sequence fails, the others are aborted."""
        renderer = work.renderer
        emit = self._emitter(exchange, work) if renderer.wants_every_token else None
        exchange.runs = [
            self._new_run(index, work, emit, exchange.arrived) for index in range(len(work.parts))
        ]
        exchange.set_headers(renderer.content_type)
        exchange.buffer.whole = not renderer.streams
        runs = exchange.runs
        case = Case(
            f"the request {label(exchange.id)}",
            [run.sequence for run in runs],
            lambda: sum(run.all_tokens for run in runs),
        )
        if len(exchange.runs) == 1:
            await self._run_one(exchange, work, runs[0], case)
        else:
            await self._run_all(exchange, work, case)
        outputs = exchange.outputs
        size = _reply_size(outputs)
        if renderer.streams or size <= SMALL_BYTES:
            return renderer.end(outputs)
        return await self._pool.sized(size).run(work.tenant, renderer.end, outputs)

    def _new_run(self, index: int, work: Work, emit: Emit | None, arrived: float) -> AnyRun:
        part, info = work.parts[index], self._engine.info
        if isinstance(part, Pooled):
            return Pooling(part, self._vocabulary)
        arguments = (index, part, self._vocabulary, info, emit, work.renderer.streams, arrived)
        if not part.call_rules:
            return Generation(*arguments)
        off_loop = functools.partial(self._check_lane.run, work.tenant)
        return CheckedGeneration(*arguments, self._checker, off_loop)

    async def _run_all(self, exchange: Exchange, work: Work, case: Case) -> None:
        tasks: list[asyncio.Task[None]] = []
        try:
            for run in exchange.runs:
                tasks.append(asyncio.create_task(self._run_one(exchange, work, run, case)))
                await asyncio.sleep(0)  # so that starting many does not hold up other streams
                if len(tasks) == 1 and run.sequence.constraint:
                    # The engine has then compiled the constraint, and the others find it cached.
                    while not (run.first_token_at or tasks[0].done()):
                        await asyncio.wait(tasks, timeout=0.01)
                if tasks[0].done():
                    tasks[0].result()
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
            for task in done:
                task.result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _run_one(self, exchange: Exchange, work: Work, run: AnyRun, case: Case) -> None:
        entries = exchange.lease.entries
        entry = entries[run.output.prompt.index % len(entries)]
        supervisor, ticket = self._supervisor, self._scheduler.ticket(run, work.tenant, entry)
        while not run.output.finished:
            async with self._scheduler.place(ticket) as tenant:
                call = functools.partial(self._attempt, run, tenant)
                # It keeps its place through a restart, and gives it up for a pause.
                while not (run.output.finished or ticket.is_paused):
                    run.task = asyncio.create_task(supervisor.attempt(case, call))
                    try:
                        is_cut_short = not await has_returned(run.task)
                    finally:
                        run.task = None
                    run.raise_own_error()
                    if is_cut_short and run.output.ids and not run.output.finished:
                        self._recorder.note_resumed("pause" if ticket.is_paused else "restart")

    def _attempt(self, run: AnyRun, tenant: Tenant, engine: Engine) -> Awaitable[None]:
        self._supervisor.check_loaded(run.sequence.adapter)
        return run.attempt(engine, self._supervisor.progress, tenant)

    def _emitter(self, exchange: Exchange, work: Work) -> Emit:
        buffer, record, write = exchange.buffer, work.renderer.record, self._pacer.write

        def emit(output: Output, events: Events) -> None:
            if exchange.stopped_by:  # a step may arrive before the cancellation does
                raise exchange.stopped_by
            if data := record(output, events):
                write(buffer, data)
                if len(buffer.chunks) > 64:
                    if buffer.unsent > limits.UNSENT_BYTES:
                        raise RequestError("the client stopped reading its stream", CLOSED)
                    if buffer.unsent > SMALL_BYTES:
                        self._pending.hold_bytes(work.tenant, exchange, work.size + buffer.unsent)

        return emit


def _reply_size(outputs: list[Output]) -> int:
    size = 0
    for output in outputs:
        size += _BYTES_A_TOKEN * len(output.ids) + len(output.prompt.given_text or "")
        size += _BYTES_A_SCORED_TOKEN * (len(output.tops) + len(output.prompt.logprobs or ()))
        size += 0 if output.vector is None else 4 * output.vector.nbytes
    return size

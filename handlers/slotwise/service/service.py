"""The one path that every request takes, whichever host carried it. `_serve` lists the stages."""

import asyncio
import functools
from collections.abc import Awaitable, Callable

from slotwise.adapters.registry import Registry
from slotwise.admission.admission import Admission, Work
from slotwise.common import limits, logs
from slotwise.common.context import CURRENT, Caller
from slotwise.common.errors import (
    CLOSED,
    RETRYABLE,
    RequestError,
    ShuttingDownError,
    UnrenderableError,
    describe,
)
from slotwise.dialects.registry import DialectRegistry
from slotwise.intake import bodies, lines
from slotwise.intake.callers import Callers
from slotwise.intake.controls import Controls
from slotwise.intake.intake import Intake
from slotwise.intake.media import MediaFetcher
from slotwise.protocol.dialect import RawRequest, Reply, Request, UserCode
from slotwise.protocol.jobs import AdapterChoice, GenerateJob, TokenizeJob
from slotwise.scheduling.lobby import Lobby, Seat
from slotwise.scheduling.pending import Pending
from slotwise.scheduling.pool import INLINE_BYTES, FairPool
from slotwise.scheduling.scheduler import Scheduler
from slotwise.service import telemetry
from slotwise.service.billing import Billing
from slotwise.service.buffer import ReplyBuffer
from slotwise.service.exchange import Exchange
from slotwise.service.metrics import Recorder
from slotwise.service.outcome import outcome_of
from slotwise.service.pacing import Pacer
from slotwise.service.runner import Runner
from slotwise.service.supervised import SupervisedEngine
from slotwise.settings.model import Settings
from slotwise.settings.tenants import BASE_TENANT, UNKNOWN_TENANT
from slotwise.wire import headers
from slotwise.wire.body import has_lines


class Service:
    """Create it, and call its methods, on the event loop that will run the requests."""

    def __init__(
        self,
        settings: Settings,
        engine: SupervisedEngine,
        dialects: DialectRegistry,
        adapters: Registry,
        code: UserCode | None = None,
    ) -> None:
        self.settings, self.info, self.supervisor = settings, engine.info, engine.supervisor
        self.dialects, self.adapters = dialects, adapters
        self.exchanges: set[Exchange] = set()
        self.lobby, self.pending = Lobby(settings), Pending(settings)
        self.batch_size = engine.info.batch_size or settings.batch_size
        self.scheduler = Scheduler(settings, self.batch_size, adapters.residency, engine.info)
        self._loop, self._code = asyncio.get_running_loop(), code or UserCode()
        self._pool = pool = FairPool()
        self._intake = Intake(settings, dialects, adapters, code, pool)
        self.callers = Callers(settings, code, self._intake.hooks)
        self._controls = Controls(settings, pool, self._abort)
        self._media = MediaFetcher(settings, engine.info, pool)
        self.admission = Admission(engine, settings, pool)
        self._pacer = Pacer(settings.max_stream_delay)
        self.recorder = Recorder(self.exchanges.__len__, self.scheduler.tenants, adapters.aliases)
        self._runner = Runner(
            engine,
            self.admission.vocabulary,
            self.admission.call_checker,
            self.scheduler,
            self.pending,
            pool,
            self._pacer,
            self.recorder,
        )
        self.supervisor.thread_probe = self._intake.hooks.stuck
        self.supervisor.on_failure.append(self.stop_all)
        self.supervisor.on_restart = self.recorder.note_restart
        self.supervisor.on_adapter_lost = adapters.residency.note_lost
        adapters.on_removed = self.recorder.forget_adapter
        adapters.on_alias_removed = self.recorder.aliases.forget
        adapters.on_refused = self.recorder.note_refused_adapter
        self._billing = Billing(self._code.on_finish) if self._code.on_finish else None
        if self._billing:
            self.recorder.listeners.append(self._billing)
        self._reporters = telemetry.start(
            settings, lambda: self.waiting, lambda: self.supervisor.running
        )
        self.recorder.listeners += self._reporters

    async def start(self) -> None:
        await self._intake.aliases.start()

    def submit(
        self, raw: RawRequest, buffer: ReplyBuffer, caller: Caller | None = None
    ) -> Exchange:
        """Start a request. Whatever happens to it, `buffer` is closed exactly once."""
        exchange = Exchange(raw, buffer, self._intake.new_lease())
        exchange.caller = caller
        self.exchanges.add(exchange)
        exchange.task = self._loop.create_task(self._serve(exchange))
        # A callback, because a task that is cancelled before it starts runs no `finally`.
        exchange.task.add_done_callback(functools.partial(self._finish, exchange))
        self._set_deadline(exchange, None)
        return exchange

    @property
    def waiting(self) -> int:
        """Count the sequences that no engine has been given yet, and the requests being read."""
        in_engine = self.supervisor.running
        runs = (run for exchange in self.exchanges for run in exchange.runs)
        unfinished = sum(not run.output.finished for run in runs)
        return max(unfinished - in_engine, 0) + self.lobby.requests.total

    def stop_all(self, error: RequestError) -> None:
        for exchange in list(self.exchanges):
            exchange.stop(error)

    async def close(self) -> None:
        self.stop_all(ShuttingDownError())
        if tasks := [exchange.task for exchange in self.exchanges if exchange.task]:
            await asyncio.wait(tasks, timeout=2)
        if self._billing:
            await asyncio.to_thread(self._billing.close)
        for reporter in self._reporters:
            await reporter.close()
        self._intake.close()
        self._pool.close()
        self.admission.close()
        await self.supervisor.close()
        self.adapters.close()

    async def _serve(self, exchange: Exchange) -> bytes:
        """Return the reply's last bytes. A stream's earlier ones have gone to its buffer."""
        CURRENT.set(exchange.context)
        with Seat(self.lobby) as seat:
            caller = await self._identify(exchange, seat)
            request = await self._read(exchange, caller, seat)
            if isinstance(request, Reply):
                return exchange.answer(request)
            work = await self._admit(exchange, request)
            if isinstance(work, Reply):
                return exchange.answer(work)
        del request  # its prompts may be large, and the work has what it needs
        self._enter(exchange, work)
        return await self._runner.run(exchange, work)

    async def _identify(self, exchange: Exchange, seat: Seat) -> Caller:
        if self.supervisor.failure:
            raise RequestError(self.supervisor.failure.message, 503)
        caller = exchange.caller or await self.callers.identify(exchange.raw.headers, seat)
        exchange.caller = caller
        exchange.tenant = exchange.context.tenant = caller.tenant
        return caller

    async def _read(self, exchange: Exchange, caller: Caller, seat: Seat) -> Request | Reply:
        """Return the reply itself to a request that needs no engine."""
        raw, tenant = exchange.raw, caller.tenant or UNKNOWN_TENANT
        if raw.answer:
            return await self._let_host_answer(exchange, caller, raw.answer)
        self.dialects.follow_route_attribute(raw)
        await bodies.receive(raw, tenant, seat, self.settings.max_request_bytes, self._pool)
        assert exchange.task
        self._pool.note_request(exchange.task, len(raw.body))
        if self._code.handle:
            seat.take(tenant, len(raw.body))
            if await self._user_handles(exchange):
                return Reply(b"", {})
        if has_lines(raw) and not self._code.reads_raw:  # such code reads the whole body itself
            seat.take(tenant, len(raw.body))
            return await self._serve_lines(exchange, caller, tenant)
        if len(raw.body) > INLINE_BYTES:
            body = await self._pool.sized(len(raw.body)).run(tenant, bodies.decode, raw)
        else:
            body = bodies.decode(raw)
        exchange.body_id = body.id
        if body.id and not headers.request_id(raw.headers):
            exchange.context.id = body.id
        self._set_deadline(exchange, body.timeout)
        session = headers.session_id(raw.headers)
        if reply := await self._controls.answer(body.fields, session, caller, seat):
            return reply
        return await self._intake.read(raw, body, caller, exchange.lease, seat)

    async def _admit(self, exchange: Exchange, request: Request) -> Work | Reply:
        job, tenant = request.job, request.tenant
        CURRENT.set(request.context)
        exchange.context, exchange.tenant = request.context, tenant
        exchange.spellings, exchange.renderer = job.spellings, request.renderer
        exchange.operation = job.operation
        self._set_deadline(exchange, job.timeout)
        if not isinstance(job, TokenizeJob):  # what would be refused need not be tokenised first
            self.pending.check(tenant, min(job.sequences, limits.SEQUENCES), request.size)
        if isinstance(job, GenerateJob) and (media := job.media):
            await self._media.fetch(media, tenant)
            await self.supervisor.wait_until_up()  # the engine's own processor reads them
        try:
            if isinstance(job, TokenizeJob):
                return Reply(await self.admission.tokenize(request, job), {})
            return await self.admission.admit(request)
        except UnrenderableError:
            if isinstance(job, GenerateJob) and job.media:
                await self.supervisor.check_health()  # the cause may be the engine's death
            raise

    def _enter(self, exchange: Exchange, work: Work) -> None:
        """Count the request. Only now may it shed another, and `_finish` takes it out again."""
        self.supervisor.killers.check([part.sequence for part in work.parts])
        self.pending.enter(work.tenant, exchange, len(work.parts), work.size)
        lengths = {part.prompt_index: part.sequence.prompt_length for part in work.parts}
        exchange.prepaid_tokens = sum(lengths.values())
        self.pending.rates.charge(work.tenant, exchange.prepaid_tokens)

    def _set_deadline(self, exchange: Exchange, asked: float | None) -> None:
        exchange.set_deadline(
            min(filter(None, (asked, self.settings.request_timeout)), default=None)
        )

    async def _let_host_answer(
        self, exchange: Exchange, caller: Caller, answer: Callable[[], Awaitable[None]]
    ) -> Reply:
        self.adapters.resolve(AdapterChoice(), caller)
        exchange.tenant = caller.tenant or BASE_TENANT
        self.pending.enter(exchange.tenant, exchange, 1, 0)
        await self.supervisor.wait_until_up()
        await answer()
        return Reply(b"", {})

    async def _user_handles(self, exchange: Exchange) -> bool:
        """Offer the request to model.py's own handle, and say whether that has answered it."""
        assert self._code.handle
        pieces, buffer = await self._code.handle(exchange.raw), exchange.buffer
        if pieces is None:
            return False
        buffer.whole = False
        async for piece in pieces:
            if data := exchange.answer(piece):
                self._pacer.write(buffer, data)
                if buffer.unsent > limits.UNSENT_BYTES + len(data):
                    raise RequestError("the client stopped reading its stream", CLOSED)
        return True

    async def _serve_lines(self, exchange: Exchange, caller: Caller, tenant: str) -> Reply:
        async def serve_line(raw: RawRequest) -> tuple[RequestError | None, bytes]:
            done = asyncio.Event()
            buffer = ReplyBuffer(lambda buffer: done.set() if buffer.done else None)
            line = self.submit(raw, buffer, caller)
            try:
                await done.wait()
            finally:
                line.stop(RequestError("the rest of its JSON Lines body has ended", CLOSED))
            return buffer.error, buffer.error_body or buffer.take(buffer.written)[0]

        lane = self._pool.sized(len(exchange.raw.body))
        requests = await lane.run(tenant, bodies.requests_in_lines, exchange.raw, exchange.id)
        replies = await lines.LineRunner(serve_line, requests, 2 * self.batch_size).run()
        return await lane.run(tenant, lines.joined, replies)

    def _abort(self, caller: Caller, target: str) -> tuple[int, int]:
        error = RequestError("the request was aborted by its id", CLOSED)
        requests = sequences = 0
        for other in list(self.exchanges):
            is_own = other.caller is not None and other.context.tenant == caller.tenant
            is_own = is_own and all(map(caller.may_use, filter(None, other.lease.asked)))
            is_named = target in (other.id, other.body_id)
            if (
                is_own
                and is_named
                and other.task is not asyncio.current_task()
                and other.stop(error)
            ):
                requests += 1
                sequences += sum(not output.finished for output in other.outputs)
        return requests, sequences

    def _failure(self, exchange: Exchange, task: "asyncio.Task[bytes]") -> RequestError | None:
        if task.cancelled():
            error: BaseException | None = exchange.stopped_by
            error = error or ShuttingDownError()
        else:
            error = task.exception()
        if error is None:
            return None
        if isinstance(error, RequestError):
            # Its frames form a cycle, which would hold the decoded body until a collection.
            error.__traceback__ = error.__context__ = error.__cause__ = None
            return error.for_caller(exchange.spellings)
        logs.about_request("unexpected failure", error)
        return RequestError(f"internal error: {describe(error)}", 500)

    def _hold_reply(self, exchange: Exchange, last: bytes) -> RequestError | None:
        """Count a reply that its client may be slow to read, until the host calls `leave`."""
        try:
            if exchange.on_dropped:
                size = exchange.buffer.unsent + len(last)
                self.pending.hold_bytes(exchange.tenant or UNKNOWN_TENANT, exchange, size)
        except RequestError as error:
            return error
        return None

    def _finish(self, exchange: Exchange, task: "asyncio.Task[bytes]") -> None:
        CURRENT.set(exchange.context)
        self.exchanges.discard(exchange)
        self.pending.leave(exchange)
        try:
            error = self._failure(exchange, task) or self._hold_reply(exchange, task.result())
            outcome = outcome_of(exchange, error, self.settings.log_prompts)
            if error:
                self._send_error(exchange, error)
            else:
                exchange.buffer.close(task.result())
        finally:
            if not exchange.buffer.done:
                exchange.buffer.refuse(RequestError("internal error while writing the reply", 500))
            exchange.lease.release()
            exchange.forget()
        used = outcome.usage.prompt_tokens + outcome.usage.output_tokens
        if exchange.tenant:
            self.pending.rates.charge(exchange.tenant, used - exchange.prepaid_tokens)
        # A line that meets a 429 is sent again, so no caller sees that.
        if used or not (exchange.raw.is_line and outcome.status == 429):
            self.recorder.record(outcome)

    def _send_error(self, exchange: Exchange, error: RequestError) -> None:
        if self.settings.legacy_error_status and error.status not in RETRYABLE:
            error.status = 424
        buffer = exchange.buffer
        if buffer.written and exchange.renderer:
            return buffer.close(exchange.renderer.error(error))
        body = self.dialects.request_error_body(exchange.raw, error, exchange.body_id)
        if buffer.written:
            return buffer.close(body)
        exchange.set_headers()
        buffer.refuse(error, body)

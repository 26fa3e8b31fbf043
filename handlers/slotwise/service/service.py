"""The one path that every request takes, whichever host carried it. `_serve` lists the stages."""

import asyncio
import functools
import math

from slotwise.adapters.registry import Registry
from slotwise.admission.admission import Admission
from slotwise.admission.constraint_guard import ConstraintGuard
from slotwise.common import limits, logs
from slotwise.common.context import CURRENT
from slotwise.common.errors import EngineDeadError, RequestError, describe
from slotwise.protocol.chat import Conversation
from slotwise.protocol.dialect import Control, Dialects, RawRequest, Renderer, UserCode
from slotwise.protocol.engine import Adapter, Engine
from slotwise.protocol.events import Events, Output
from slotwise.protocol.jobs import GenerateJob, Job, PoolJob, TokenizeJob
from slotwise.service.buffer import ReplyBuffer
from slotwise.service.controls import Controls
from slotwise.service.generation import Emit, Generation
from slotwise.service.intake import Intake
from slotwise.service.live import CLOSED, LiveRequest
from slotwise.service.media import MediaFetcher
from slotwise.service.metrics import Recorder
from slotwise.service.pacing import Pacer
from slotwise.service.pending import Pending
from slotwise.service.pooling import Pooling
from slotwise.service.scheduler import Scheduler
from slotwise.service.watchdog import Watchdog
from slotwise.service.workers import Pool, Workers
from slotwise.settings.model import Settings

_SMALL_BODY = 4096  # bytes; a larger one is read on a thread
_KEEPS_ITS_STATUS = (429, 503)  # even with option.legacy_error_status


class Service:
    """Create it, and call its methods, on the event loop that will run the requests."""

    def __init__(
        self,
        settings: Settings,
        engine: Engine,
        dialects: Dialects,
        adapters: Registry,
        code: UserCode | None = None,
    ) -> None:
        self.settings, self.engine = settings, engine
        self.dialects, self.adapters = dialects, adapters
        self._loop = asyncio.get_running_loop()
        self._workers = Workers()
        self._intake = Intake(settings, adapters, code, self._workers)
        self._admission = Admission(engine.info, settings)
        self._constraints = ConstraintGuard(engine.info.constraint_libraries)
        self.batch_size = engine.info.batch_size or settings.batch_size
        self.scheduler = Scheduler(
            settings, self.batch_size, adapters.residency, engine.info.orders_its_queue
        )
        self._pacer = Pacer(settings.max_stream_delay)
        self._live: set[LiveRequest] = set()
        self._pending = Pending(settings)
        self._controls = Controls(settings, self._pending, self._workers.admission, self.submit)
        self._media = MediaFetcher(settings, engine.info, self._workers.media)
        self._user_handle = code.handle if code else None
        self._may_split = not (code and code.reads_raw)  # such code reads the whole body itself
        self.recorder = Recorder(self._pending.__len__, self.scheduler.tenants)
        adapters.on_removed = self.recorder.forget_adapter
        adapters.on_refused = self.recorder.note_refused_adapter
        self.watchdog = Watchdog(engine, settings.stall_timeout)
        self.watchdog.thread_probe = self._workers.stuck
        self.watchdog.engine_probe = adapters.residency.stuck
        self.watchdog.listeners.append(self.stop_all)

    def submit(self, raw: RawRequest, buffer: ReplyBuffer) -> LiveRequest:
        """Start a request. Whatever happens to it, `buffer` is closed exactly once."""
        live = LiveRequest(self.dialects.open(raw), buffer)
        live.is_large = len(raw.body) > _SMALL_BODY
        self._live.add(live)
        live.task = self._loop.create_task(self._serve(live, raw))
        # A callback, because a task that is cancelled before it starts runs no `finally`.
        live.task.add_done_callback(functools.partial(self._finish, live))
        if self.settings.request_timeout:
            live.expire_after(self.settings.request_timeout)
        return live

    @property
    def pending(self) -> list[LiveRequest]:
        return list(self._pending)

    def stop_all(self, error: RequestError) -> None:
        for live in list(self._live):
            live.stop(error)

    async def close(self) -> None:
        self.watchdog.close()
        self.stop_all(RequestError("the server is shutting down", 503))
        if tasks := [live.task for live in self._live if live.task]:
            await asyncio.wait(tasks, timeout=2)
        self._intake.close()
        self._workers.close()
        self._constraints.close()
        self._admission.close()
        await self.engine.close()
        self.adapters.close()

    async def _serve(self, live: LiveRequest, raw: RawRequest) -> bytes:
        """Return the reply's last bytes. A stream's earlier ones have gone to its buffer."""
        CURRENT.set(live.context)
        if await self._user_handles(live, raw):
            return b""
        if control := await self._decode(live):
            return live.answer(await self._controls.answer(live, control))
        self._identify(live)
        job = await self._intake.read(live)
        if isinstance(job, TokenizeJob):
            return await self._tokenize(live, job)
        await self._admit(live, job)
        del job  # its prompts may be large, and the sequences have what they need
        await self._generate(live)
        return await self._render_end(live)

    async def _user_handles(self, live: LiveRequest, raw: RawRequest) -> bool:
        """Offer the request to model.py's own handle, and say whether that has answered it."""
        if self._user_handle is None:
            return False
        self._count_as_pending(live)
        pieces = await self._user_handle(raw)
        if pieces is None:
            return False
        live.buffer.whole = False
        async for piece in pieces:
            if data := live.answer(piece):
                self._pacer.write(live.buffer, data)
                if live.buffer.unsent > limits.UNSENT_BYTES + len(data):
                    raise RequestError("the client stopped reading its stream", CLOSED)
        return True

    async def _decode(self, live: LiveRequest) -> Control | None:
        if live.is_large:  # an abort is small, so a large body can get its 429 undecoded
            self._count_as_pending(live)
        return await self._workers.admission.run(
            live.reader.decode, self._may_split, on_thread=live.is_large
        )

    def _identify(self, live: LiveRequest) -> None:
        if live.envelope.session:
            self._controls.sessions.check(live.envelope.session)
        self._intake.identify(live)
        self._count_as_pending(live)

    def _count_as_pending(self, live: LiveRequest, sequences: int = 0) -> None:
        if self.watchdog.failure:
            raise RequestError(self.watchdog.failure.message, 503)
        self._pending.count(live, sequences)

    async def _tokenize(self, live: LiveRequest, job: TokenizeJob) -> bytes:
        assert live.renderer
        (adapter,), render = live.adapters_for(1), live.renderer.end
        live.set_headers(live.renderer.content_type)
        pool = await self._fetch_media(job)
        return await pool.run(lambda: render([self._admission.tokenize(job, adapter)]))

    async def _fetch_media(self, job: GenerateJob) -> Pool:
        """Return the threads on which the job's prompt is then to be prepared."""
        if media := job.media:
            await self._media.fetch(media)
        return self._workers.media if media else self._workers.admission

    async def _admit(self, live: LiveRequest, job: Job) -> None:
        if job.timeout and job.timeout < (self.settings.request_timeout or math.inf):
            live.expire_after(job.timeout)
        most = limits.POOLED_PROMPTS if isinstance(job, PoolJob) else limits.SEQUENCES
        self._count_as_pending(live, min(job.sequences, most))
        adapters = live.adapters_for(len(job.prompts))
        if isinstance(job, PoolJob):
            live.generations = await self._admit_pooling(live, job, adapters)
        else:
            live.generations = await self._admit_generation(live, job, adapters)
            await self._constraints.check(live.generations[0].sequence.constraint, live.tenant)

    async def _admit_generation(
        self, live: LiveRequest, job: GenerateJob, adapters: list[Adapter | None]
    ) -> list[Generation]:
        hook = live.code.logits_hook if live.code else None

        def admit() -> list[Generation]:
            admitted = self._admission.admit(job, live.envelope, live.context, adapters, hook)
            vocabulary = self._admission.vocabulary
            return [Generation(index, each, vocabulary) for index, each in enumerate(admitted)]

        if not isinstance(job.prompts[0], Conversation):
            return await self._workers.admission.run(admit, on_thread=live.is_large)
        pool = await self._fetch_media(job)
        return await pool.run(admit)

    async def _admit_pooling(
        self, live: LiveRequest, job: PoolJob, adapters: list[Adapter | None]
    ) -> list[Pooling]:
        def admit() -> list[Pooling]:
            sequences = self._admission.pooling.admit(job, live.envelope, live.context, adapters)
            vocabulary = self._admission.vocabulary
            runs = [Pooling(index, each, job, vocabulary) for index, each in enumerate(sequences)]
            # Prompts of like length then reach the engine together, and need little padding.
            return sorted(runs, key=lambda run: -run.sequence.prompt_length)

        return await self._workers.admission.run(admit)

    async def _generate(self, live: LiveRequest) -> None:
        """Run every sequence to its end. If one fails, the others are aborted."""
        assert live.renderer
        live.set_headers(live.renderer.content_type)
        live.buffer.whole = not live.renderer.streams
        emit = self._emitter(live, live.renderer) if live.renderer.wants_every_token else None
        if len(live.generations) == 1:
            return await self._run_sequence(live, live.generations[0], emit)
        tasks: list[asyncio.Task[None]] = []
        try:
            for generation in live.generations:
                tasks.append(self._loop.create_task(self._run_sequence(live, generation, emit)))
                await asyncio.sleep(0)  # so that starting many does not hold up other streams
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
            for task in done:
                task.result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _run_sequence(
        self, live: LiveRequest, generation: Generation | Pooling, emit: Emit | None
    ) -> None:
        entry = live.adapters[generation.output.prompt.index % len(live.adapters)]
        async with self.scheduler.place(generation.sequence, live.tenant, entry) as tenant:
            await generation.run(self.engine, self.watchdog.progress, tenant, emit)

    def _emitter(self, live: LiveRequest, renderer: Renderer) -> Emit:
        buffer, record, write = live.buffer, renderer.record, self._pacer.write

        def emit(output: Output, events: Events) -> None:
            if live.stopped_by:  # a step may arrive before the cancellation does
                raise live.stopped_by
            if data := record(output, events):
                write(buffer, data)
                if len(buffer.chunks) > 64 and buffer.unsent > limits.UNSENT_BYTES:
                    raise RequestError("the client stopped reading its stream", CLOSED)

        return emit

    async def _render_end(self, live: LiveRequest) -> bytes:
        assert live.renderer
        outputs = live.outputs
        scored = sum(len(output.tops) + len(output.prompt.logprobs or ()) for output in outputs)
        large = scored > 256 or len(outputs) > 8 or len(outputs[0].ids) > 2048
        on_thread = large and not live.renderer.streams
        return await self._workers.admission.run(live.renderer.end, outputs, on_thread=on_thread)

    def _failure(self, live: LiveRequest, task: "asyncio.Task[bytes]") -> RequestError | None:
        error = task.exception() if not task.cancelled() else live.stopped_by
        if task.cancelled() and error is None:
            return RequestError("the server is shutting down", 503)
        if isinstance(error, EngineDeadError):
            self.watchdog.declare(error)
        if error is None:
            return None
        if isinstance(error, RequestError):
            return error.for_caller(live.spellings)
        logs.about_request("unexpected failure", error)
        return RequestError(f"internal error: {describe(error)}", 500)

    def _finish(self, live: LiveRequest, task: "asyncio.Task[bytes]") -> None:
        CURRENT.set(live.context)
        self._live.discard(live)
        self._pending.remove(live)
        error = self._failure(live, task)
        outcome = live.outcome(error, self.settings.log_prompts)
        outcome.adapter_is_gone = any(e and not self.adapters.knows(e.name) for e in live.adapters)
        if error and self.settings.legacy_error_status and error.status not in _KEEPS_ITS_STATUS:
            error.status = 424
        if error is None:
            live.buffer.close(task.result())
        elif live.buffer.written:
            render = live.renderer.error if live.renderer else live.reader.error_body
            live.buffer.close(render(error))
        else:
            live.set_headers()
            live.buffer.refuse(error, live.reader.error_body(error))
        self._intake.release(live)
        live.forget()
        self.recorder.record(outcome)

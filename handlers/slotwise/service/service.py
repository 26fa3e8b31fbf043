"""The one path that every request takes, whichever host carried it."""

import asyncio
import contextlib
import contextvars
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import orjson

from slotwise.adapters.registry import Registry
from slotwise.adapters.selection import (
    SELECTORS,
    AdapterChoice,
    choose,
    choose_again,
    selectors_of,
    show_choice,
)
from slotwise.admission import payloads
from slotwise.admission.admission import Admission
from slotwise.admission.call import Dialect
from slotwise.admission.fields import Fields
from slotwise.common import limits, logs
from slotwise.common.checks import short_string
from slotwise.common.context import CURRENT
from slotwise.common.errors import EngineDeadError, RequestError, describe, show
from slotwise.common.types import Json
from slotwise.protocol.dialect import RawRequest
from slotwise.protocol.engine import Engine
from slotwise.protocol.usercode import UserCode
from slotwise.service.buffer import ReplyBuffer
from slotwise.service.live import CLOSED, LiveRequest
from slotwise.service.metrics import Recorder
from slotwise.service.pacing import Pacer
from slotwise.service.watchdog import Watchdog
from slotwise.settings.model import Settings
from slotwise.text.generation import Emit, Generation

T = TypeVar("T")

# Reading a body this small costs the loop about as much as handing it to a thread and back.
_SMALL_BODY = 4096
_KEEPS_ITS_STATUS = (429, 503)


class Service:
    """Create it, and call its methods, on the event loop that will run the requests."""

    def __init__(
        self,
        settings: Settings,
        engine: Engine,
        dialect: Dialect,
        adapters: Registry,
        code: UserCode | None = None,
    ) -> None:
        self.settings, self.engine, self.adapters = settings, engine, adapters
        self._dialect, self._code = dialect, code
        self._admission = Admission(engine.info, settings)
        self._loop = asyncio.get_running_loop()
        self._pacer = Pacer(settings.max_stream_delay)
        self._pool = ThreadPoolExecutor(4, "slotwise-admit")
        self._live: set[LiveRequest] = set()
        self._pending: set[LiveRequest] = set()  # the live ones that count against the bound
        self.recorder = Recorder(lambda: len(self._pending))
        self.watchdog = Watchdog(engine, settings.stall_timeout)
        self.watchdog.listeners.append(self.stop_all)

    def submit(self, raw: RawRequest, buffer: ReplyBuffer) -> LiveRequest:
        """Start a request. Whatever happens to it, `box` is closed exactly once."""
        live = LiveRequest(raw, buffer)
        self._live.add(live)
        live.task = self._loop.create_task(self._serve(live, raw))
        # A callback, because a task that is cancelled before it starts runs no `finally`.
        live.task.add_done_callback(functools.partial(self._finish, live))
        if self.settings.request_timeout:
            live.expire_after(self.settings.request_timeout)
        return live

    def stop_all(self, error: RequestError) -> None:
        for live in list(self._live):
            live.stop(error)

    async def close(self) -> None:
        self.watchdog.close()
        self.stop_all(RequestError("the server is shutting down", 503))
        if tasks := [live.task for live in self._live if live.task]:
            await asyncio.wait(tasks, timeout=2)
        self._pool.shutdown(wait=False, cancel_futures=True)
        await self.engine.close()
        self.adapters.close()

    async def _run(self, aside: bool, function: Callable[..., T], *arguments: Any) -> T:
        if not aside:
            return function(*arguments)
        run = contextvars.copy_context().run
        return await self._loop.run_in_executor(self._pool, run, function, *arguments)

    async def _serve(self, live: LiveRequest, raw: RawRequest) -> bytes:
        CURRENT.set(live.context)
        large = len(raw.body) > _SMALL_BODY
        if large:
            self._count(live)
        unreadable, payload = None, None
        try:
            payload = await self._run(large, self._dialect.decode, raw)
        except RequestError as error:
            if error.status == 413:
                raise
            unreadable = error
        body: Json = payload if isinstance(payload, dict) else {}
        live.identify(body)
        if body.get("abort") is not None:
            return self._abort(live, body)
        self._count(live)

        choice = choose(raw, body)
        if self._code and self._code.rewrite:
            with contextlib.suppress(RequestError):  # the model's own code may choose again
                await self._hold(live, choice)
        else:
            await self._hold(live, choice)
        code = self._code_for(live)
        if unreadable and not (code and code.reads_raw):
            raise unreadable
        applied: list[object] = []
        # Twice at most: the model's code may choose an adapter that has code of its own.
        while code and code.rewrite and code.rewrite not in applied and len(applied) < 2:
            if not applied:
                show_choice(raw, body, self.adapters.entries.__contains__)
            applied.append(code.rewrite)
            before = selectors_of(body)
            payload = await self._run(True, self._rewrite, code, raw, payload)
            body = payload if isinstance(payload, dict) else {}
            live.identify(body)
            rechosen = choose_again(choice, before, body, self.adapters.entries.__contains__)
            if rechosen != choice or not live.held:
                await self._hold(live, choice := rechosen)
                code = self._code_for(live)
        if not isinstance(payload, dict):
            kind = "a string" if isinstance(payload, str) else show(payload)
            raise RequestError(f'the body must be a JSON object with "inputs", got {kind}')

        aside = large or "messages" in body or bool(code and code.rewrite)
        timeout = await self._run(aside, self._admit, live, raw, body, code)
        del payload, body
        raw.body = b""  # embeddings would otherwise be kept twice for as long as this runs
        if timeout and timeout < (self.settings.request_timeout or float("inf")):
            live.expire_after(timeout)
        return await self._answer(live)

    def _count(self, live: LiveRequest) -> None:
        if self.watchdog.failure:
            raise RequestError(self.watchdog.failure.message, 503)
        most = self.settings.max_pending_requests
        if live not in self._pending and len(self._pending) >= most:
            raise RequestError(
                f"the server is busy: {most} requests are pending (option.max_pending_requests)",
                429,
            )
        self._pending.add(live)

    def _abort(self, live: LiveRequest, body: Json) -> bytes:
        if not self.settings.enable_abort:
            raise RequestError("abort is refused: set option.enable_abort=true", 403, "abort")
        if others := sorted(body.keys() - {"abort", "request_id"}):
            raise RequestError(f"abort cannot be sent with {show(others[0])}", param="abort")
        target = short_string("abort", body["abort"])
        error = RequestError("the request was aborted by its id", CLOSED)
        stopped = [
            other
            for other in list(self._pending)
            if target in (other.context.id, other.buffer.body_id)
            and other is not live
            and other.stop(error)
        ]
        sequences = sum(not one.finish for other in stopped for one in other.generations)
        live.set_headers()
        return orjson.dumps({"aborted": len(stopped), "sequences": sequences})

    async def _hold(self, live: LiveRequest, choice: AdapterChoice) -> None:
        self._release(live)
        try:
            for name in self.adapters.resolve(choice):
                live.held.append(await self.adapters.hold(name) if name else None)
        except RequestError:
            self._release(live)
            raise
        first = live.held[0]
        live.context.adapter = first.name if first else None

    def _release(self, live: LiveRequest) -> None:
        while live.held:
            if held := live.held.pop():
                self.adapters.release(held)

    def _code_for(self, live: LiveRequest) -> UserCode | None:
        own = next((held.code for held in live.held if held and held.code), None)
        if own is None:
            return self._code
        if len(set(live.held)) > 1:
            raise RequestError(
                "adapters cannot mix an adapter that has its own model.py with others",
                param="adapters",
            )
        return own.over(self._code) if self._code else own

    def _rewrite(self, code: UserCode, raw: RawRequest, payload: Any) -> Any:
        assert code.rewrite
        if isinstance(payload, dict):
            with contextlib.suppress(RequestError):  # admission reports it, if it is still there
                read = Fields(payload).take("additional_information", payloads.read_information)
                CURRENT.get().additional_information = read[1] if read else {}
        return code.rewrite(raw, payload)

    def _admit(
        self, live: LiveRequest, raw: RawRequest, body: Json, code: UserCode | None
    ) -> float | None:
        parse = code.parse if code and code.parse else self._dialect.parse
        call = parse(raw, body, live.context.adapter or self.settings.served_names[0])
        call.fields.drop((*SELECTORS, "model", "request_id"))
        call.lenient = bool(code and code.lenient)
        adapters = [held.adapter if held else None for held in live.held] or [None]
        live.generations, timeout = self._admission.admit(
            call, raw.headers, live.context, adapters, code.logits_hook if code else None
        )
        live.reply, live.every_token = call.reply, call.every_token or call.reply.streams
        return timeout

    async def _answer(self, live: LiveRequest) -> bytes:
        reply, buffer, generations = live.reply, live.buffer, live.generations
        assert reply
        live.set_headers(reply.content_type)
        buffer.whole = not reply.streams
        render, write = reply.token, self._pacer.write

        def emit(generation: Generation) -> None:
            if live.stopped_by:  # a step may arrive before the cancellation does
                raise live.stopped_by
            if data := render(generation):
                write(buffer, data)
                if len(buffer.chunks) > 64 and buffer.unsent > limits.UNSENT_BYTES:
                    raise RequestError("the client stopped reading its stream", CLOSED)

        runs = [
            functools.partial(self._generate, live, one, emit if live.every_token else None)
            for one in generations
        ]
        if len(runs) == 1:
            await runs[0]()
        else:
            tasks: list[asyncio.Task[None]] = []
            try:
                for run in runs:
                    tasks.append(self._loop.create_task(run()))
                    await asyncio.sleep(0)  # an engine may prepare each on the loop
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
                for task in done:
                    task.result()
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
        scores = sum(len(one.tops) + len(one.prompt_logprobs or ()) for one in generations)
        large = scores > 256 or len(generations) > 8 or len(generations[0].ids) > 2048
        return await self._run(buffer.whole and large, reply.end, generations)

    async def _generate(self, live: LiveRequest, one: Generation, emit: Emit | None) -> None:
        held = live.held[one.prompt_index % len(live.held)]
        if held is None:
            return await one.run(self.engine, self.watchdog.progress, emit)
        await self.adapters.residency.enter(held)
        try:
            return await one.run(self.engine, self.watchdog.progress, emit)
        finally:
            self.adapters.residency.leave(held)

    def _failure(self, live: LiveRequest, task: "asyncio.Task[bytes]") -> RequestError | None:
        if task.cancelled():
            return live.stopped_by or RequestError("the server is shutting down", 503)
        error = task.exception()
        if isinstance(error, EngineDeadError):
            self.watchdog.declare(error)
        if error is None or isinstance(error, RequestError):
            return error
        logs.about_request("unexpected failure", error)
        return RequestError(f"internal error: {describe(error)}", 500)

    def _finish(self, live: LiveRequest, task: "asyncio.Task[bytes]") -> None:
        CURRENT.set(live.context)
        self._live.discard(live)
        self._pending.discard(live)
        if live.timer:
            live.timer.cancel()
        buffer, error = live.buffer, self._failure(live, task)
        outcome = live.outcome(error, self.settings.log_prompts)
        if error and self.settings.legacy_error_status and error.status not in _KEEPS_ITS_STATUS:
            error = RequestError(error.message, 424, error.param)
        if error is None:
            buffer.close(task.result())
        elif buffer.written and live.reply:
            buffer.close(live.reply.error(error))
        else:
            live.set_headers()
            # A copy without the traceback, which would keep the whole request alive.
            buffer.close(error=RequestError(error.message, error.status, error.param))
        self._release(live)
        # A host may keep the exchange until the next collection, but not its prompts and tokens.
        live.task, live.timer, live.reply, live.generations = None, None, None, []
        self.recorder.record(outcome)

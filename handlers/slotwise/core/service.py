"""The one path that every request takes, whichever host carried it."""

import asyncio
import contextlib
import contextvars
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import orjson

from slotwise.core import limits, logs, payloads
from slotwise.core.adapters.registry import Registry
from slotwise.core.adapters.selection import (
    SELECTORS,
    Choice,
    choose,
    choose_again,
    selectors_of,
    show_choice,
)
from slotwise.core.admission import Admission
from slotwise.core.call import Dialect, Incoming, UserCode
from slotwise.core.checks import short_string
from slotwise.core.errors import EngineDeadError, RequestError, describe, show
from slotwise.core.exchange import CLOSED, Exchange
from slotwise.core.fields import Fields
from slotwise.core.generation import Emit, Generation
from slotwise.core.hooks import CURRENT
from slotwise.core.mailbox import Mailbox
from slotwise.core.metrics import Recorder
from slotwise.core.pacing import Pacer
from slotwise.core.types import Engine, Json
from slotwise.core.watchdog import Watchdog
from slotwise.settings.model import Settings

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
        self._live: set[Exchange] = set()
        self._pending: set[Exchange] = set()  # the live ones that count against the bound
        self.recorder = Recorder(lambda: len(self._pending))
        self.watchdog = Watchdog(engine, settings.stall_timeout)
        self.watchdog.listeners.append(self.stop_all)

    def submit(self, incoming: Incoming, box: Mailbox) -> Exchange:
        """Start a request. Whatever happens to it, `box` is closed exactly once."""
        exchange = Exchange(incoming, box)
        self._live.add(exchange)
        exchange.task = self._loop.create_task(self._serve(exchange, incoming))
        # A callback, because a task that is cancelled before it starts runs no `finally`.
        exchange.task.add_done_callback(functools.partial(self._finish, exchange))
        if self.settings.request_timeout:
            exchange.expire_after(self.settings.request_timeout)
        return exchange

    def stop_all(self, error: RequestError) -> None:
        for exchange in list(self._live):
            exchange.stop(error)

    async def close(self) -> None:
        self.watchdog.close()
        self.stop_all(RequestError("the server is shutting down", 503))
        if tasks := [exchange.task for exchange in self._live if exchange.task]:
            await asyncio.wait(tasks, timeout=2)
        self._pool.shutdown(wait=False, cancel_futures=True)
        await self.engine.close()
        self.adapters.close()

    async def _run(self, aside: bool, function: Callable[..., T], *arguments: Any) -> T:
        if not aside:
            return function(*arguments)
        run = contextvars.copy_context().run
        return await self._loop.run_in_executor(self._pool, run, function, *arguments)

    async def _serve(self, exchange: Exchange, incoming: Incoming) -> bytes:
        CURRENT.set(exchange.context)
        large = len(incoming.body) > _SMALL_BODY
        if large:
            self._count(exchange)
        unreadable, payload = None, None
        try:
            payload = await self._run(large, self._dialect.decode, incoming)
        except RequestError as error:
            if error.status == 413:
                raise
            unreadable = error
        body: Json = payload if isinstance(payload, dict) else {}
        exchange.identify(body)
        if body.get("abort") is not None:
            return self._abort(exchange, body)
        self._count(exchange)

        choice = choose(incoming, body)
        if self._code and self._code.rewrite:
            with contextlib.suppress(RequestError):  # the model's own code may choose again
                await self._hold(exchange, choice)
        else:
            await self._hold(exchange, choice)
        code = self._code_for(exchange)
        if unreadable and not (code and code.reads_raw):
            raise unreadable
        applied: list[object] = []
        # Twice at most: the model's code may choose an adapter that has code of its own.
        while code and code.rewrite and code.rewrite not in applied and len(applied) < 2:
            if not applied:
                show_choice(incoming, body, self.adapters.entries.__contains__)
            applied.append(code.rewrite)
            before = selectors_of(body)
            payload = await self._run(True, self._rewrite, code, incoming, payload)
            body = payload if isinstance(payload, dict) else {}
            exchange.identify(body)
            rechosen = choose_again(choice, before, body, self.adapters.entries.__contains__)
            if rechosen != choice or not exchange.held:
                await self._hold(exchange, choice := rechosen)
                code = self._code_for(exchange)
        if not isinstance(payload, dict):
            kind = "a string" if isinstance(payload, str) else show(payload)
            raise RequestError(f'the body must be a JSON object with "inputs", got {kind}')

        aside = large or "messages" in body or bool(code and code.rewrite)
        timeout = await self._run(aside, self._admit, exchange, incoming, body, code)
        del payload, body
        incoming.body = b""  # embeddings would otherwise be kept twice for as long as this runs
        if timeout and timeout < (self.settings.request_timeout or float("inf")):
            exchange.expire_after(timeout)
        return await self._answer(exchange)

    def _count(self, exchange: Exchange) -> None:
        if self.watchdog.failure:
            raise RequestError(self.watchdog.failure.message, 503)
        most = self.settings.max_pending_requests
        if exchange not in self._pending and len(self._pending) >= most:
            raise RequestError(
                f"the server is busy: {most} requests are pending (option.max_pending_requests)",
                429,
            )
        self._pending.add(exchange)

    def _abort(self, exchange: Exchange, body: Json) -> bytes:
        if not self.settings.enable_abort:
            raise RequestError("abort is refused: set option.enable_abort=true", 403, "abort")
        if others := sorted(body.keys() - {"abort", "request_id"}):
            raise RequestError(f"abort cannot be sent with {show(others[0])}", param="abort")
        target = short_string("abort", body["abort"])
        error = RequestError("the request was aborted by its id", CLOSED)
        stopped = [
            other
            for other in list(self._pending)
            if target in (other.context.id, other.box.body_id)
            and other is not exchange
            and other.stop(error)
        ]
        sequences = sum(not one.finish for other in stopped for one in other.generations)
        exchange.set_headers()
        return orjson.dumps({"aborted": len(stopped), "sequences": sequences})

    async def _hold(self, exchange: Exchange, choice: Choice) -> None:
        self._release(exchange)
        try:
            for name in self.adapters.resolve(choice):
                exchange.held.append(await self.adapters.hold(name) if name else None)
        except RequestError:
            self._release(exchange)
            raise
        first = exchange.held[0]
        exchange.context.adapter = first.name if first else None

    def _release(self, exchange: Exchange) -> None:
        while exchange.held:
            if held := exchange.held.pop():
                self.adapters.release(held)

    def _code_for(self, exchange: Exchange) -> UserCode | None:
        own = next((held.code for held in exchange.held if held and held.code), None)
        if own is None:
            return self._code
        if len(set(exchange.held)) > 1:
            raise RequestError(
                "adapters cannot mix an adapter that has its own model.py with others",
                param="adapters",
            )
        return own.over(self._code) if self._code else own

    def _rewrite(self, code: UserCode, incoming: Incoming, payload: Any) -> Any:
        assert code.rewrite
        if isinstance(payload, dict):
            with contextlib.suppress(RequestError):  # admission reports it, if it is still there
                read = Fields(payload).take("additional_information", payloads.read_information)
                CURRENT.get().additional_information = read[1] if read else {}
        return code.rewrite(incoming, payload)

    def _admit(
        self, exchange: Exchange, incoming: Incoming, body: Json, code: UserCode | None
    ) -> float | None:
        parse = code.parse if code and code.parse else self._dialect.parse
        call = parse(incoming, body, exchange.context.adapter or self.settings.served_names[0])
        call.fields.drop((*SELECTORS, "model", "request_id"))
        call.lenient = bool(code and code.lenient)
        adapters = [held.adapter if held else None for held in exchange.held] or [None]
        exchange.generations, timeout = self._admission.admit(
            call, incoming.headers, exchange.context, adapters, code.logits_hook if code else None
        )
        exchange.reply, exchange.every_token = call.reply, call.every_token or call.reply.streams
        return timeout

    async def _answer(self, exchange: Exchange) -> bytes:
        reply, box, generations = exchange.reply, exchange.box, exchange.generations
        assert reply
        exchange.set_headers(reply.content_type)
        box.whole = not reply.streams
        render, write = reply.token, self._pacer.write

        def emit(generation: Generation) -> None:
            if exchange.stopped_by:  # a step may arrive before the cancellation does
                raise exchange.stopped_by
            if data := render(generation):
                write(box, data)
                if len(box.chunks) > 64 and box.unsent > limits.UNSENT_BYTES:
                    raise RequestError("the client stopped reading its stream", CLOSED)

        runs = [
            functools.partial(self._generate, exchange, one, emit if exchange.every_token else None)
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
        return await self._run(box.whole and large, reply.end, generations)

    async def _generate(self, exchange: Exchange, one: Generation, emit: Emit | None) -> None:
        held = exchange.held[one.prompt_index % len(exchange.held)]
        if held is None:
            return await one.run(self.engine, self.watchdog.pulse, emit)
        await self.adapters.residency.enter(held)
        try:
            return await one.run(self.engine, self.watchdog.pulse, emit)
        finally:
            self.adapters.residency.leave(held)

    def _failure(self, exchange: Exchange, task: "asyncio.Task[bytes]") -> RequestError | None:
        if task.cancelled():
            return exchange.stopped_by or RequestError("the server is shutting down", 503)
        error = task.exception()
        if isinstance(error, EngineDeadError):
            self.watchdog.declare(error)
        if error is None or isinstance(error, RequestError):
            return error
        logs.about_request("unexpected failure", error)
        return RequestError(f"internal error: {describe(error)}", 500)

    def _finish(self, exchange: Exchange, task: "asyncio.Task[bytes]") -> None:
        CURRENT.set(exchange.context)
        self._live.discard(exchange)
        self._pending.discard(exchange)
        if exchange.timer:
            exchange.timer.cancel()
        box, error = exchange.box, self._failure(exchange, task)
        outcome = exchange.outcome(error, self.settings.log_prompts)
        if error and self.settings.legacy_error_status and error.status not in _KEEPS_ITS_STATUS:
            error = RequestError(error.message, 424, error.param)
        if error is None:
            box.close(task.result())
        elif box.written and exchange.reply:
            box.close(exchange.reply.error(error))
        else:
            exchange.set_headers()
            # A copy without the traceback, which would keep the whole request alive.
            box.close(error=RequestError(error.message, error.status, error.param))
        self._release(exchange)
        # A host may keep the exchange until the next collection, but not its prompts and tokens.
        exchange.task, exchange.timer, exchange.reply, exchange.generations = None, None, None, []
        self.recorder.record(outcome)

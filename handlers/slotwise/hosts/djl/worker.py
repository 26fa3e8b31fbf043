"""The life of one DJL worker: the first call loads the model, and the mode decides the rest."""

import asyncio
import os
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any, NoReturn, TypeVar

from slotwise.adapters.copies import Copies
from slotwise.adapters.sources import is_remote
from slotwise.common import logs
from slotwise.common.errors import LoadError, RequestError, describe
from slotwise.common.logs import label, log
from slotwise.hosts.adapter_calls import change_adapter
from slotwise.hosts.djl import compat, dynamic, metrics, outcomes, output, unpack, wire
from slotwise.hosts.djl.rolling import RollingHost
from slotwise.hosts.djl.streaming import StreamingHost
from slotwise.service.service import Service
from slotwise.settings.model import Settings

T = TypeVar("T")

_FLUSH_SECONDS = 0.5  # for the last errors to reach Java before the worker exits


def _background_loop() -> asyncio.AbstractEventLoop:
    loop: asyncio.AbstractEventLoop
    try:
        import uvloop

        loop = uvloop.new_event_loop()
    except ImportError:
        loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="slotwise-loop", daemon=True).start()
    return loop


def _die() -> NoReturn:
    """Exit at once, so that DJL starts a new worker. The reaper ends the engine's processes."""
    log.critical("the worker exits, for DJL to start another")
    os._exit(1)


def _identity(model_dir: str) -> str:
    """Tell this worker from the JVM's others. Its socket stays the same across restarts."""
    sockets = [
        b for a, b in zip(sys.argv, sys.argv[1:], strict=False) if a in ("--sock-name", "--port")
    ]
    return repr((model_dir, sockets))


def _is_alias(src: str | None) -> bool:
    """DJL takes everything under adapters/ for an adapter."""
    return src is not None and src.endswith(".json") and os.path.isfile(src)


class Worker:
    def __init__(
        self,
        read_settings: Callable[[Mapping[str, Any], bool], Settings],
        start: Callable[[Settings, Copies], Awaitable[Service]],
    ) -> None:
        self._read_settings, self._start = read_settings, start
        self._asynchronous = "--async-mode" in sys.argv
        self._loop = None if self._asynchronous else _background_loop()
        self._service: Service | None = None
        # The first call is always the load. An empty body is no sign of it, as forms are empty too.
        self.handle: Callable[[Any], Any] = lambda inputs: self._run(self._load(inputs.properties))

    def _run(self, work: Coroutine[Any, Any, T]) -> T | Coroutine[Any, Any, T]:
        if self._loop is None:
            return work
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _load(self, properties: Mapping[str, Any]) -> Any:
        try:
            settings = self._read_settings(properties, self._asynchronous)
            direct = output.filter_descriptors(logs.DJL_SIGNALS)
            logs.configure(settings.log_format == "json", direct)
            files = Copies(os.getppid(), _identity(properties["model_dir"]))
            service = self._service = await self._start(settings, files)
        except Exception as error:
            known = isinstance(error, LoadError)
            reason = "; ".join((str(error) if known else describe(error)).splitlines())
            log.critical(
                "the model cannot be served: %s", reason, exc_info=None if known else error
            )
            return wire.plain({}, [], 500, reason)
        compat.install()
        self._outcomes = outcomes.Outcomes(service.adapters)
        if metrics.wanted(properties):
            service.recorder.listeners.append(metrics.Publisher(service.scheduler.tenants, direct))
        loop = asyncio.get_running_loop()
        if settings.mode == "rolling":
            self.handle = RollingHost(service, loop, _die).step
        elif settings.mode == "dynamic":
            self.handle = lambda inputs: self._run(self._serve_batch(service, inputs))
        else:
            host = StreamingHost(service)

            async def serve(inputs: Any) -> Any:
                if inputs.get_property(outcomes.HEADER):
                    return await self._report_outcomes(service, inputs)
                return host.serve(inputs)

            self.handle = serve
            service.supervisor.on_failure.append(lambda _: loop.call_later(_FLUSH_SECONDS, _die))
        return None

    async def _serve_batch(self, service: Service, inputs: Any) -> Any:
        reply = await dynamic.serve(service, inputs)
        if service.supervisor.failure:
            _die()  # during the call, which is when Java notices; it fails the members itself
        return reply

    async def _report_outcomes(self, service: Service, inputs: Any) -> Any:
        try:
            raw = unpack.raw_request(inputs.properties, unpack.content_of(inputs))
            if await service.callers.is_customer(raw.headers, service.lobby):
                raise RequestError("only the operator may ask about changes to adapters", 403)
            item = wire.piece(await self._outcomes.answer(bytes(raw.body)), True)
        except RequestError as error:
            item = wire.failure(error)
        return wire.plain({"content-type": "application/json"}, [(None, item)])

    def change_adapter(self, action: str, inputs: Any) -> Any:
        return self._run(self._change_adapter(action, inputs))

    async def _change_adapter(self, action: str, inputs: Any) -> Any:
        assert self._service
        registry, properties = self._service.adapters, inputs.properties
        options = {k: v.decode(errors="replace") for k, v in unpack.content_of(inputs).items()}
        fields = {**options, "src": properties.get("src") or "", "alias": properties.get("alias")}
        name = properties.get("name") or ""
        # DJL registers adapters/ itself, with no options, and a failure there kills the worker.
        at_start = action == "register" and not options
        status, error = f"Adapter {label(name)} registered", None
        with self._outcomes.changing(name, fields["src"] or "") as change:
            try:
                if is_remote(fields["src"] or ""):
                    raise RequestError(
                        "under DJL, src must be a folder; for S3, set option.adapter_store"
                    )
                if not (at_start and (name in registry.entries or _is_alias(fields["src"]))):
                    answered = at_start or self._asynchronous
                    status = await change_adapter(registry, action, name, fields, answered=answered)
            except RequestError as refusal:
                error = refusal
                log.error("%s of adapter %s failed: %s", action, label(name), error)
            except Exception as failure:
                error = RequestError(describe(failure), 500)
                log.exception("%s of adapter %s failed: %s", action, label(name), error)
            change.refusal = error.message if error else None
        if at_start:
            error = None
        if self._asynchronous:
            item = wire.failure(error) if error else wire.piece(status.encode(), True)
            return wire.plain({}, [(None, item)])
        # The message becomes an HTTP reason phrase, which RequestError makes safe.
        answer = error or RequestError(status, 200)
        return wire.plain({}, [], answer.status, answer.message)

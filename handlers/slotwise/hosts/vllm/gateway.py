"""Stands in front of vLLM's routes. Slotwise answers those that it has, and guards the others.

It is ASGI middleware and not a set of routes, so that no route which a later vLLM adds is a way
round a key. A route that is not known to be a caller's is the operator's.
"""

import asyncio
import os
import signal
import sys
from collections.abc import Callable
from urllib.parse import parse_qsl

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.routing import Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from slotwise.common.errors import RequestError, ShuttingDownError, show
from slotwise.common.logs import log
from slotwise.dialects.adapter_choice import choose
from slotwise.hosts.asgi import access, routes
from slotwise.hosts.asgi.adapters import VLLMS_PATHS, AdapterRoutes
from slotwise.hosts.asgi.invoke import headers_of
from slotwise.hosts.vllm.passing import pass_on
from slotwise.protocol.dialect import RawRequest
from slotwise.service.service import Service
from slotwise.settings.model import Settings
from slotwise.wire.headers import route_attribute

_OPEN = ("/version",)
_FOR_CALLERS = ("/v1/audio/", "/v1/realtime")  # they reach the engine
_ABOUT_THE_SERVER = ("/load", "/docs", "/redoc", "/openapi.json", "/tokenizer_info")
_BY_ATTRIBUTE = ("/v1/", "/v2/", "/inference/", "/pooling", "/score")  # of vLLM's own routes
_USES_THE_MODEL = (*_BY_ATTRIBUTE, "/cohere/", "/generative_scoring")


def _below_the_root(scope: Scope) -> Scope:
    """Take --root-path off the path, unless it is only the start of a word, as /p is of /ping."""
    root, path = scope.get("root_path", "").rstrip("/"), scope["path"]
    if path == root or path.startswith(root + "/"):
        path = path.removeprefix(root) or "/"
    return {**scope, "path": path, "root_path": ""}


def _refuse_adapters(service: Service, scope: Scope) -> None:
    """vLLM's own routes know none of Slotwise's adapters, and would answer from the base model."""
    query = dict(parse_qsl(scope["query_string"].decode("latin-1")))
    names = choose(RawRequest(headers_of(scope), b"", query=query), {}).names
    if service.settings.peft_folder or not all(map(service.adapters.is_base, names)):
        message = f"{show(scope['path'])} is vLLM's own route, and cannot serve an adapter"
        raise RequestError(message, 404, "adapter")


class Hosted:
    """The service, which exists only after the middleware has had to be added."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.service: Service | None = None
        self._is_stopping = False

    def attach(self, application: Starlette) -> None:
        """A monkeypatch: the gateway goes behind all other middleware, whenever that was added.

        The container's post-processing is added last, and the stack is then built at once.
        Building it a second time would turn vLLM's HTTP metrics off.
        """
        build = application.build_middleware_stack

        def build_with_gateway() -> ASGIApp:
            application.user_middleware.append(Middleware(Gateway, hosted=self))
            try:
                return build()
            finally:
                application.user_middleware.pop()

        application.build_middleware_stack = build_with_gateway  # type: ignore[method-assign]

    def open(self, service: Service, serves_text: bool, stop: Callable[[], None]) -> None:
        self.service, self.serves_text, self._stop_server = service, serves_text, stop
        self.router = routes.router_of(service)
        if os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "").lower() in ("1", "true"):
            self.router.routes += AdapterRoutes(service).vllms_routes()
        service.supervisor.on_failure.append(lambda _: self.stop())

    def stop(self) -> None:
        assert self.service
        error = ShuttingDownError()
        seconds = 0 if self._is_stopping else self.settings.drain_timeout
        log.info("stopping; running requests get %g s", seconds)
        asyncio.get_running_loop().call_later(seconds, self.service.stop_all, error)
        self._is_stopping = True
        self._stop_server()


class Gateway:
    def __init__(self, app: ASGIApp, hosted: Hosted) -> None:
        self._vllm, self._hosted = app, hosted

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._hosted.service
        assert service
        if scope["type"] == "lifespan":
            return await self._live(service, scope, receive, send)
        scope = _below_the_root(scope)
        try:
            await self._dispatch(service, scope, receive, send)
        except RequestError as error:
            if scope["type"] == "websocket":
                return await send({"type": "websocket.close", "code": 1008})
            await routes.refuse(service, error, scope, receive, send)

    async def _dispatch(self, service: Service, scope: Scope, receive: Receive, send: Send) -> None:
        route = route_attribute(headers_of(scope))
        is_ours = route in ("/invocations", *service.dialects.routes)
        if route is not None and not is_ours and scope["path"] in ("/invocations", route):
            if not route.startswith(_BY_ATTRIBUTE) or route in VLLMS_PATHS:
                raise RequestError(f"route={show(route)} is unknown", 404, "route")
            scope = {**scope, "path": route, "raw_path": route.encode("latin-1")}
        path = scope["path"]
        if self._answers(scope):
            await access.check(service, scope, access.is_for_operators(path) or path in VLLMS_PATHS)
            if not self._hosted.serves_text and path in ("/invocations", *service.dialects.routes):
                advice = "name one of vLLM's routes, as in route=/v1/audio/transcriptions"
                raise RequestError(f"this model takes no text; {advice}", 404)
            # Inside an app, Starlette raises its 405 for a handler that is behind this middleware.
            alone = {key: value for key, value in scope.items() if key != "app"}
            return await self._hosted.router(alone, receive, send)
        if path in _OPEN:
            return await self._vllm(scope, receive, send)
        is_operators = not (
            path in _ABOUT_THE_SERVER or path.startswith((*_FOR_CALLERS, "/static/"))
        )
        await access.check(service, scope, is_operators)
        if path.startswith(_USES_THE_MODEL):
            _refuse_adapters(service, scope)
        if path.startswith(_FOR_CALLERS):
            return await pass_on(service, self._vllm, scope, receive, send)
        await self._vllm(scope, receive, send)

    def _answers(self, scope: Scope) -> bool:
        if scope["type"] != "http":
            return False
        return any(
            route.matches(scope)[0] is not Match.NONE for route in self._hosted.router.routes
        )

    async def _live(self, service: Service, scope: Scope, receive: Receive, send: Send) -> None:
        # vLLM's own handlers end the engine first, which the supervisor would take for a death.
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._hosted.stop)

        async def close_first() -> Message:
            message = await receive()
            if message["type"] == "lifespan.shutdown":
                await service.close()
                if service.supervisor.failure:  # vLLM's launcher would exit with 0
                    sys.stdout.flush()
                    os._exit(1)
            return message

        await self._vllm(scope, close_first, send)

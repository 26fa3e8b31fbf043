"""The native host's routes, and the key in front of them."""

import hmac
import time

import prometheus_client
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from slotwise.common.errors import RequestError, show
from slotwise.common.types import Json
from slotwise.hosts.asgi import page
from slotwise.hosts.asgi.adapters import ADAPTER_PATHS, AdapterRoutes
from slotwise.hosts.asgi.invoke import Budget, Invoke
from slotwise.hosts.asgi.runtime import Runtime
from slotwise.service.service import Service

# The paths on which the body alone says which dialect it is in, as under DJL.
_TRANSFORM_MB_IN_FLIGHT = 100  # SageMaker's maximum for concurrent calls times the payload size
_ANY_DIALECT = ("/invocations", "/", "/predictions/{model}", "/models/{model}/invoke")
_HEALTH = ("/ping", "/health")
_NEED_NO_KEY = _HEALTH


def _router(service: Service) -> Router:
    started = int(time.time())
    budget = Budget(16 * max(service.settings.max_request_bytes, 1 << 24))

    async def ping(_: Request) -> Response:
        if await service.watchdog.healthy():
            return JSONResponse({"status": "Healthy"})
        return JSONResponse({"status": "Unhealthy", "error": str(service.watchdog.failure)}, 503)

    def model_cards() -> list[Json]:
        bases = service.settings.served_names
        adapters = [name for name, entry in service.adapters.entries.items() if not entry.failure]
        return [
            {
                "id": name,
                "object": "model",
                "created": started,
                "owned_by": "slotwise",
                "parent": None if name in bases else bases[0],
                "max_model_len": service.engine.info.context_length,
            }
            for name in dict.fromkeys((*bases, *adapters))
        ]

    async def models(_: Request) -> Response:
        return JSONResponse({"object": "list", "data": model_cards()})

    async def model(request: Request) -> Response:
        name = request.path_params["name"]
        for card in model_cards():
            if card["id"] == name:
                return JSONResponse(card)
        raise RequestError(f"there is no model {show(name)}; see /v1/models", 404, "model")

    async def metrics(_: Request) -> Response:
        # vLLM keeps its own in the default registry.
        registries = (service.recorder.registry, prometheus_client.REGISTRY)
        text = b"".join(map(prometheus_client.generate_latest, registries))
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def execution_parameters(_: Request) -> Response:
        # A call has 600 s by default. Even the smallest body of many lines, 1 MB, may need longer
        # to generate, so each line is a call, and concurrent calls fill the engine's batch.
        settings = service.settings
        calls = min(settings.batch_size, _TRANSFORM_MB_IN_FLIGHT)
        megabytes = max(min(settings.max_request_bytes >> 20, _TRANSFORM_MB_IN_FLIGHT // calls), 1)
        parameters = {"MaxConcurrentTransforms": calls, "BatchStrategy": "SINGLE_RECORD"}
        return JSONResponse({**parameters, "MaxPayloadInMB": megabytes})

    async def unknown(scope: Scope, receive: Receive, send: Send) -> None:
        raise RequestError(f"there is no route {show(scope['path'])}; try POST /invocations", 404)

    def invoking(path: str, route: str | None) -> Route:
        return Route(path, Invoke(service, route, budget), methods=["POST"])

    def runtime(action: str, as_events: bool) -> Route:
        app = Runtime(Invoke(service, None, budget), service, as_events)
        return Route(f"/endpoints/{{name}}/{action}", app, methods=["POST"])

    return Router(
        [
            *(invoking(path, None) for path in _ANY_DIALECT),
            *(invoking(path, path) for path in service.dialects.routes),
            *(Route(path, ping, methods=["GET", "POST"]) for path in _HEALTH),
            runtime("invocations", as_events=False),
            runtime("invocations-response-stream", as_events=True),
            Route("/v1/models", models),
            Route("/v1/models/{name:path}", model),
            Route("/execution-parameters", execution_parameters),
            Route("/metrics", metrics),
            *page.routes(service),
            *AdapterRoutes(service).routes(),
        ],
        default=unknown,
    )


def _keys_in(scope: Scope) -> list[bytes]:
    """Anthropic's clients send their key in a header of its own."""
    headers = dict(scope["headers"])
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    bearer = token if scheme.lower() == b"bearer" else b""
    return [bearer.strip(), headers.get(b"x-api-key", b"").strip()]


def create_app(service: Service) -> ASGIApp:
    router = _router(service)
    settings = service.settings

    def check_key(scope: Scope) -> None:
        key, name = settings.api_key, "API"
        path = scope["path"]
        # The view of the batch shows request ids, and whoever knows an id can abort its request.
        if settings.admin_key and (ADAPTER_PATHS.match(path) or path == page.BATCH_PATH):
            key, name = settings.admin_key, "admin"
        if not key or path in _NEED_NO_KEY or (path in page.FILES and scope["method"] == "GET"):
            return
        expected = key.get_secret_value().encode()
        if not any(hmac.compare_digest(given, expected) for given in _keys_in(scope)):
            raise RequestError(f"send the {name} key as Authorization: Bearer KEY", 401)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            check_key(scope)
            await router(scope, receive, send)
        except RequestError as error:
            body = service.dialects.error_body(scope["path"], error)
            # The server would otherwise go on waiting for the rest of the body.
            headers = {"Connection": "close"} if error.status == 408 else None
            await Response(body, error.status, headers, "application/json")(scope, receive, send)

    if not settings.allowed_origins:
        return app
    origins = [origin.rstrip("/") for origin in settings.allowed_origins.replace(",", " ").split()]
    return CORSMiddleware(app, origins, ["*"], ["*"], expose_headers=["*"])

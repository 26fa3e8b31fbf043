"""The native host's routes, behind the checks of `access.py`."""

import time

import prometheus_client
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from slotwise.common.errors import RequestError, show
from slotwise.common.types import Json
from slotwise.hosts.asgi import access, page
from slotwise.hosts.asgi.adapters import AdapterRoutes
from slotwise.hosts.asgi.invoke import Invoke
from slotwise.hosts.asgi.metrics import exposition
from slotwise.hosts.asgi.runtime import Runtime
from slotwise.service.service import Service

_TRANSFORM_MB_IN_FLIGHT = 100  # SageMaker's maximum for concurrent calls times the payload size
# The paths on which the body alone says which dialect it is in, as under DJL.
_ANY_DIALECT = ("/invocations", "/", "/predictions/{model}", "/models/{model}/invoke")


def router_of(service: Service) -> Router:
    started = int(time.time())

    async def ping(_: Request) -> Response:
        # SageMaker replaces an instance that fails its pings, which is slower than a restart and
        # loses the requests that wait for it.
        if failure := service.supervisor.failure:
            return JSONResponse(
                {"status": "Unhealthy", "error": str(failure)}, 503, failure.headers
            )
        return JSONResponse(
            {"status": "Restarting" if service.supervisor.is_restarting else "Healthy"}
        )

    async def model_cards(request: Request) -> list[Json]:
        bases = service.settings.served_names
        caller = await access.caller_of(service, request.scope)
        return [
            {
                "id": name,
                "object": "model",
                "created": started,
                "owned_by": "slotwise",
                "parent": None if name in bases else bases[0],
                "max_model_len": service.info.context_length,
            }
            for name in service.adapters.names_for(caller)
        ]

    async def models(request: Request) -> Response:
        return JSONResponse({"object": "list", "data": await model_cards(request)})

    async def model(request: Request) -> Response:
        name = request.path_params["name"]
        for card in await model_cards(request):
            if card["id"] == name:
                return JSONResponse(card)
        raise RequestError(f"there is no model {show(name)}; see /v1/models", 404, "model")

    async def metrics(_: Request) -> Response:
        return Response(exposition(service), media_type=prometheus_client.CONTENT_TYPE_LATEST)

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
        return Route(path, Invoke(service, route), methods=["POST"])

    def runtime(action: str, as_events: bool) -> Route:
        app = Runtime(Invoke(service, None), service, as_events)
        return Route(f"/endpoints/{{name}}/{action}", app, methods=["POST"])

    return Router(
        [
            *(invoking(path, None) for path in _ANY_DIALECT),
            *(invoking(path, path) for path in service.dialects.routes),
            *(Route(path, ping, methods=["GET", "POST"]) for path in access.HEALTH),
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


async def refuse(
    service: Service, error: RequestError, scope: Scope, receive: Receive, send: Send
) -> None:
    body = service.dialects.error_body(scope["path"], error)
    # The server would otherwise go on waiting for the rest of the body.
    headers = {"Connection": "close"} if error.status == 408 else error.headers
    await Response(body, error.status, headers, "application/json")(scope, receive, send)


def create_app(service: Service) -> ASGIApp:
    router, settings = router_of(service), service.settings

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await access.check(service, scope, access.is_for_operators(scope["path"]))
            await router(scope, receive, send)
        except RequestError as error:
            await refuse(service, error, scope, receive, send)

    if not settings.allowed_origins:
        return app
    origins = [origin.rstrip("/") for origin in settings.allowed_origins.replace(",", " ").split()]
    return CORSMiddleware(app, origins, ["*"], ["*"], expose_headers=["*"])

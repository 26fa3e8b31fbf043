"""The /adapters routes, as DJL has them and as SageMaker's inference components call them."""

import asyncio
import os
import re
from pathlib import Path

import orjson
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from slotwise.adapters.names import LORA_OFF
from slotwise.adapters.registration import Registration
from slotwise.adapters.sources import is_remote
from slotwise.adapters.splits import Alias
from slotwise.common.checks import integer, mapping, short_string, string
from slotwise.common.errors import RequestError, show
from slotwise.common.types import Json
from slotwise.hosts.adapter_calls import change_adapter
from slotwise.hosts.asgi import invoke
from slotwise.service.service import Service

ADAPTER_PATHS = re.compile(r"(/models/[^/]+)?/adapters")  # matches the start of each route below
VLLMS_PATHS = ("/v1/load_lora_adapter", "/v1/unload_lora_adapter")
_MOST_BODY = 1 << 16


def _describe(entry: Registration) -> Json:
    about = {"name": entry.name, "src": entry.src, "preload": entry.preload, "pin": entry.pin}
    notes = {
        "version": entry.version,
        "error": entry.failure and entry.failure.message,
        "warning": entry.warning,
    }
    return {**about, **{key: text for key, text in notes.items() if text}}


def _describe_alias(alias: Alias) -> Json:
    about = {"name": alias.name, "shares": dict(alias.split.shares) if alias.split else {}}
    return {**about, "error": alias.problem} if alias.problem else about


async def _body(request: Request) -> bytes:
    body = b""
    async for part in request.stream():
        if len(body := body + part) > _MOST_BODY:
            raise RequestError(f"the body is larger than {_MOST_BODY} bytes", 413)
    return body


async def _fields(request: Request) -> Json:
    """Read a JSON body first, then the query."""
    try:
        body = await asyncio.wait_for(_body(request), invoke.IDLE_SECONDS)
    except asyncio.TimeoutError:
        raise RequestError("the client stopped sending its body", 408) from None
    try:
        sent = mapping("the body", orjson.loads(body)) if body.strip() else {}
    except orjson.JSONDecodeError as error:
        raise RequestError(f"the JSON is broken: {error}") from None
    fields = {**request.query_params, **{k: v for k, v in sent.items() if v is not None}}
    fields.setdefault("alias", request.headers.get("x-amzn-sagemaker-adapter-alias"))
    return fields


class AdapterRoutes:
    def __init__(self, service: Service) -> None:
        self._registry, self._settings = service.adapters, service.settings
        listed = [root.strip() for root in (service.settings.adapter_roots or "").split(",")]
        self._remote_roots = tuple(root.rstrip("/") + "/" for root in listed if is_remote(root))
        extra = [root for root in listed if not is_remote(root)]
        model_dir = service.settings.model_dir
        self._roots = [(model_dir / root).resolve() for root in ("", *extra)]

    def routes(self) -> list[Route]:
        return [
            route
            for base in ("/adapters", "/models/{model}/adapters")
            for route in (
                Route(base, self._list, methods=["GET"]),
                Route(base, self._register, methods=["POST"]),
                Route(base + "/{name:path}/update", self._update, methods=["POST"]),
                Route(base + "/{name:path}", self._show, methods=["GET"]),
                Route(base + "/{name:path}", self._unregister, methods=["DELETE"]),
            )
        ]

    def _inside_roots(self, src: str) -> str:
        is_local = os.path.exists(self._settings.model_dir / src)
        for url in [src] if is_local or is_remote(src) else [f"hf://{src}"]:
            if f"{url}/".startswith(self._remote_roots) and ".." not in url.split("/"):
                return url
        try:
            path = (self._settings.model_dir / src).resolve()
        except (OSError, ValueError, RuntimeError):
            path = Path()
        if "://" in src or not any(path.is_relative_to(root) for root in self._roots):
            raise RequestError(
                "src must be a folder inside the model directory or option.adapter_roots", 403
            )
        return str(path)

    async def _change(self, action: str, name: str, fields: Json) -> Response:
        if not self._settings.enable_lora:
            raise RequestError(LORA_OFF)
        if "src" in fields:
            fields["src"] = self._inside_roots(string("src", fields["src"]))
        change = change_adapter(self._registry, action, name, fields, roots=self._roots)
        reply = {"status": await asyncio.shield(change)}
        if (entry := self._registry.entries.get(name)) and entry.warning:
            reply["warning"] = entry.warning
        return JSONResponse(reply)

    def vllms_routes(self) -> list[Route]:
        """The two that vLLM's server has with VLLM_ALLOW_RUNTIME_LORA_UPDATING."""

        async def load(request: Request) -> Response:
            fields = await _fields(request)
            name = short_string("lora_name", fields.get("lora_name"))
            is_update = fields.get("load_inplace") and self._registry.knows(name)
            src = string("lora_path", fields.get("lora_path"))
            await self._change("update" if is_update else "register", name, {"src": src})
            return Response(f"Success: LoRA adapter '{name}' added successfully.")

        async def unload(request: Request) -> Response:
            name = short_string("lora_name", (await _fields(request)).get("lora_name"))
            await self._change("unregister", name, {})
            return Response(f"Success: LoRA adapter '{name}' removed successfully.")

        return [
            Route(path, call, methods=["POST"])
            for path, call in zip(VLLMS_PATHS, (load, unload), strict=True)
        ]

    async def _register(self, request: Request) -> Response:
        fields = await _fields(request)
        for required in ("name", "src"):
            if not fields.get(required):
                raise RequestError(f"{required} is missing", param=required)
        return await self._change("register", short_string("name", fields["name"]), fields)

    async def _update(self, request: Request) -> Response:
        return await self._change("update", request.path_params["name"], await _fields(request))

    async def _unregister(self, request: Request) -> Response:
        return await self._change("unregister", request.path_params["name"], await _fields(request))

    async def _show(self, request: Request) -> Response:
        name = request.path_params["name"]
        if name in self._registry.aliases and name not in self._registry.entries:
            return JSONResponse(_describe_alias(self._registry.aliases[name]))
        if name not in self._registry.entries:
            raise RequestError(f"adapter {show(name)} is not registered", 404)
        return JSONResponse(_describe(self._registry.entries[name]))

    async def _list(self, request: Request) -> Response:
        start = integer(0)("next_page_token", request.query_params.get("next_page_token", 0))
        end = start + integer(1, 10_000)("limit", request.query_params.get("limit", 100))
        entries = [entry for _, entry in sorted(self._registry.entries.items())]
        page: Json = {"adapters": [_describe(entry) for entry in entries[start:end]]}
        if self._registry.aliases and not start:
            page["aliases"] = [
                _describe_alias(one) for _, one in sorted(self._registry.aliases.items())
            ]
        page["reportsErrors"] = True  # DJL's list does not, so `slotwise adapters` asks again
        if end < len(entries):
            page["nextPageToken"] = str(end)
        return JSONResponse(page)

"""The gateway in front of an app that stands in for vLLM's, on the scripted engine."""

import contextlib

import httpx
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from slotwise.hosts.vllm.gateway import Hosted
from tests.support.client import ATTRIBUTES, lmi

ADAPTER = "X-Amzn-SageMaker-Adapter-Identifier"
VLLMS = ("/v1/audio/transcriptions", "/v1/chat/completions/batch")


@contextlib.asynccontextmanager
async def gateway(opening, *inner_middleware):
    routes = [Route(path, PlainTextResponse("vLLM's")) for path in (*VLLMS, "/reset_prefix_cache")]
    application = Starlette(routes=routes)
    async with opening as local:
        hosted = Hosted(local.service.settings)
        hosted.attach(application)
        # The container's package appends its own like this, after every plugin.
        application.user_middleware += inner_middleware
        application.middleware_stack = application.build_middleware_stack()
        hosted.open(local.service, serves_text=True, stop=lambda: None)
        transport = httpx.ASGITransport(application)
        async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:
            yield client


async def test_the_containers_post_processing_sees_slotwises_replies(local):
    async def mark(request, call_next):
        response = await call_next(request)
        response.headers["x-processed"] = "yes"
        return response

    async with gateway(local("async"), Middleware(BaseHTTPMiddleware, dispatch=mark)) as client:
        response = await client.post("/invocations", json=lmi("Hi"))
    assert (response.status_code, response.headers.get("x-processed")) == (200, "yes")


async def test_vllms_routes_do_not_answer_for_an_adapter_from_the_base(local, tiny):
    async with gateway(local("async", enable_lora=True, adapters={"a": tiny.a})) as client:
        for path in VLLMS:
            routed = {ATTRIBUTES: f"route={path}"}
            assert (await client.post("/invocations", headers=routed)).text == "vLLM's"
            for response in (
                await client.post("/invocations", headers={**routed, ADAPTER: "a"}),
                await client.post(path, headers={ATTRIBUTES: "adapter=a"}),
                await client.post(path, params={"adapter": "a"}),
            ):
                assert response.status_code == 404 and "cannot serve an adapter" in response.text


async def test_vllms_routes_do_not_serve_the_base_of_a_model_that_is_an_adapter(local, tiny):
    async with gateway(local("async", model_id=tiny.a)) as client:
        assert (await client.post("/invocations", json=lmi("Hi"))).status_code == 200
        assert [(await client.post(path)).status_code for path in VLLMS] == [404, 404]
        assert (await client.post("/reset_prefix_cache")).status_code == 200

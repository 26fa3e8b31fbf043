"""Slotwise inside vLLM's own server."""

import contextlib
import functools
import re

import pytest

from tests.servers.test_failures import engine_processes
from tests.support import models
from tests.support.client import ATTRIBUTES, lmi, post, running, together
from tests.support.plugin import plugin_server
from tests.support.servers import eventually, is_running

pytestmark = pytest.mark.vllm

ADMIN = {"Authorization": "Bearer boss"}
CONFINING = """
import slotwise

@slotwise.on_caller
def identify(headers):
    if headers.get("x-customer") == "stranger":
        raise slotwise.Refuse(403, "not a customer")
    return slotwise.Caller(adapters=["a"] if "x-customer" in headers else None)
"""


@pytest.fixture(scope="module")
def plugged(tiny, tmp_path_factory):
    flags = ["--served-model-name", "base", "--max-num-seqs", 4, "--max-loras", 2, "--enable-lora"]
    flags += ["--lora-modules", f"a={tiny.a}", f"b={tiny.b}", "--api-key", "one", "two"]
    folder = tmp_path_factory.mktemp("plugin")
    (folder / "model.py").write_text(CONFINING)
    with plugin_server(tiny.base, folder, *flags, env={"OPTION_ADMIN_KEY": "boss"}) as server:
        server.http.headers["Authorization"] = "Bearer two"
        yield server


def completion(model, count=8, **fields):
    body = {"model": model, "prompt": "Hello", "max_tokens": count, "temperature": 0}
    return {**body, "return_token_ids": True, **fields}


def metric(server, name):
    text = server.http.get("/metrics", headers=ADMIN).text
    values = re.findall(rf"^{name}(?:{{.*}})? (\S+)$", text, re.M)
    return sum(map(float, values))


@pytest.mark.gpu_runner
def test_the_base_and_its_adapters_give_pefts_tokens_together(plugged, tiny):
    asked = {"base": None, "a": tiny.a, "b": tiny.b}
    names = list(asked) * 3
    calls = [functools.partial(post, plugged, completion(n), path="/v1/completions") for n in names]
    for name, answer in zip(names, together(calls), strict=True):
        expected = models.reference(tiny.base, "Hello", 8, asked[name])
        assert answer.json["choices"][0]["token_ids"] == expected
    assert post(plugged, lmi("Hello", adapter_id="b")).ids == expected


def test_callers_get_vllms_shapes(plugged):
    assert post(plugged, completion("base", stream=True)).body.endswith(b"data: [DONE]\n\n")
    assert post(plugged, completion("base")).json["system_fingerprint"].startswith("vllm-")
    assert plugged.http.get("/v1/completions").status_code == 405
    error = post(plugged, completion("other")).json["error"]
    assert (error["type"], error["code"]) == ("NotFoundError", 404)
    assert post(plugged, {"prompt": "Hi"}, {ATTRIBUTES: "a=b route=/tokenize"}).json["count"] == 3
    for route in ("/nowhere", "/v1/nowhere", "/adapters"):
        headers = {**ADMIN, ATTRIBUTES: f"route={route}"}
        assert post(plugged, {"prompt": "Hi"}, headers).status == 404


def test_no_route_is_a_way_round_the_key(plugged):
    paths = plugged.http.get("/openapi.json").json()["paths"]
    assert "/v1/chat/completions/batch" in paths
    for path, methods in paths.items():
        for method in methods:
            status = plugged.http.request(method, path, headers={"Authorization": ""}).status_code
            assert status == (200 if path in ("/ping", "/health", "/version") else 401), path


def test_no_route_is_a_way_round_on_caller(plugged):
    for customer, model, status in (("acme", "a", 200), ("acme", "b", 404), ("stranger", "a", 403)):
        routed = {ATTRIBUTES: f"x-customer={customer};route=/v1/completions"}
        assert post(plugged, completion(model), routed).status == status
    batch = "/v1/chat/completions/batch"
    chats = {"messages": [[{"role": "user", "content": "Hi"}]], "max_tokens": 2}
    assert post(plugged, chats, {ATTRIBUTES: f"route={batch}"}).status == 401
    for path in (batch, "/generative_scoring", "/v1/completions/", "/load_anything"):
        assert post(plugged, chats, path=path).status == 401, path
    stranger = {"x-customer": "stranger"}
    assert post(plugged, {}, stranger, path="/v1/audio/transcriptions").status == 403
    assert post(plugged, completion("a"), ADMIN, path="/v1/completions").status == 401


def test_vllms_metrics_count_the_requests_that_wait_in_front_of_it(plugged):
    before = metric(plugged, "vllm:request_queue_time_seconds_sum")
    ours_before = metric(plugged, "slotwise_queue_seconds_sum")
    calls = [functools.partial(post, plugged, completion("base", 60, min_tokens=60))] * 40
    together(
        [*calls, lambda: eventually(lambda: metric(plugged, "vllm:num_requests_waiting") > 30)]
    )
    ours = metric(plugged, "slotwise_queue_seconds_sum") - ours_before
    theirs = metric(plugged, "vllm:request_queue_time_seconds_sum") - before
    assert theirs == pytest.approx(ours, rel=0.1)
    assert metric(plugged, "http_requests_total") >= 40


def test_a_killed_core_loses_no_request_and_vllms_routes_work_again(plugged, tiny):
    bodies = [lmi("Hello", 300, True, min_tokens=300, adapter_id=name) for name in ("a", "b")]
    with contextlib.ExitStack() as stack:
        streams = [stack.enter_context(running(plugged, body)) for body in bodies]
        engine_processes(plugged)[0].kill()
        for read, adapter in zip(streams, (tiny.a, tiny.b), strict=True):
            expected = models.reference(tiny.base, "Hello", 300, adapter, min_new_tokens=300)
            assert [record["token"]["id"] for record in read()] == expected
    assert metric(plugged, "slotwise_engine_restarts_total") == 1
    chats = {"messages": [[{"role": "user", "content": "Hi"}]], "max_tokens": 2}
    assert post(plugged, chats, ADMIN, path="/v1/chat/completions/batch").status == 200


def test_sigterm_lets_a_stream_finish(plugged):
    """It ends the module's server, so it comes last."""
    with running(plugged, lmi("Hello", 200, True, min_tokens=200)) as read:
        family = plugged.family()
        plugged.process.terminate()
        assert read()[-1]["details"]["finish_reason"] == "length"
    assert plugged.process.wait(60) == 0
    eventually(lambda: not any(map(is_running, family)))

"""Tenants on whole servers: natively, and under real DJL."""

import contextlib
import functools
import signal
import socket

import httpx
import pytest

from tests.servers.conftest import new_server, on
from tests.servers.test_failures import served_again
from tests.support import models
from tests.support.client import lmi, post, running, together
from tests.support.costly import CRASHING, SLOW
from tests.support.hub import serving_hub
from tests.support.s3 import archive
from tests.support.servers import eventually

HOSTS = pytest.mark.parametrize("host", ["native", pytest.param("djl", marks=pytest.mark.djl)])
HANGS = {"custom_data": {"hang_at": 1}}


@on("native-async-torch", "djl-async-torch", "native-async-vllm", "djl-async-vllm")
def test_costly_requests_fail_alone(server, tiny):
    values = b'{"inputs":"a","x":[' + b"[]," * (5 << 20) + b"[]]}"
    bodies = [lmi("Hi", 300, **fields) for fields in CRASHING + SLOW]
    bodies += [values, {"prompt": "x" * 490, "n": 128, "prompt_logprobs": 20}]
    with running(server, lmi("Hello", 200, True, min_tokens=200, adapter_id="a")) as read:
        assert [post(server, body).status for body in bodies] == [400] * len(bodies)
        ids = [record["token"]["id"] for record in read()]
    assert ids == models.reference(tiny.base, "Hello", 200, tiny.a, min_new_tokens=200)


@HOSTS
def test_a_flood_neither_delays_nor_shuts_out_another_tenant(tiny, tmp_path, host):
    options = {"max_num_seqs": 8, "max_pending_requests": 48, "tenant_header": "team"}
    with new_server(tiny, tmp_path, host, "async", "scripted", **options) as server:

        def ask(body, team):
            return post(server, body, {"X-Amzn-SageMaker-Custom-Attributes": f"team={team}"})

        def quiet():
            try:
                eventually(lambda: "status=429" in server.log)
                return ask(lmi("hi"), "blue")
            finally:
                ask({"abort": "flood"}, "red")

        flood = functools.partial(ask, {**lmi("x", **HANGS), "request_id": "flood"}, "red")
        *flooded, served = together([flood] * 49 + [quiet])
        assert served.text == "hi"
        assert sorted(answer.status for answer in flooded) == [429] * 2 + [499] * 47
        eventually(lambda: server.log.count("tenant=red") == 50)


@HOSTS
def test_a_refused_replacement_keeps_the_old_weights(tiny, tmp_path, host):
    dora = models.altered(tiny.b, tmp_path / "dora", use_dora=True)
    with new_server(tiny, tmp_path, host, "async", "scripted") as server:
        server.http.post("/adapters/a/update", params={"src": str(dora)})
        eventually(lambda: "its old weights go on serving" in server.log)
        assert post(server, lmi("hi", adapter_id="a")).text == "11:hi"


@HOSTS
def test_a_whole_reply_of_64_megabytes_arrives(tiny, tmp_path, host):
    with new_server(tiny, tmp_path, host, "async", "scripted") as server:
        body = {"prompt": "x" * (16 << 20), "echo": True, "n": 4, "truncate": 2, "max_tokens": 1}
        choices = post(server, body).json["choices"]
    assert [len(choice["text"]) for choice in choices] == [(16 << 20) + 1] * 4


@pytest.mark.djl
@pytest.mark.parametrize("mode", ["rolling", "async", "dynamic"])
def test_the_store_works_under_djl(tiny, tmp_path, bucket, mode):
    bucket.put(f"{mode}/c.tar.gz", archive(tiny.c))
    store = f"s3://{bucket.name}/{mode}/"
    with new_server(tiny, tmp_path, "djl", mode, "scripted", adapter_store=store) as server:
        header = {"X-Amzn-SageMaker-Adapter-Identifier": "c"}
        assert post(server, lmi("hi"), header).text.endswith("33:hi")
        assert post(server, lmi("hi", adapter_id="d")).status == 404


@pytest.mark.djl
@pytest.mark.parametrize("mode", [pytest.param("rolling", marks=pytest.mark.long), "async"])
def test_a_frozen_worker_is_replaced(tiny, tmp_path, mode):
    with new_server(tiny, tmp_path, "djl", mode, "scripted", stall_timeout=1) as server:
        old = server.worker()
        old.send_signal(signal.SIGSTOP)
        with contextlib.suppress(
            httpx.TimeoutException
        ):  # DJL never answers a rolling call's slots
            server.http.post("/invocations", json=lmi("hi"), timeout=1)
        assert served_again(server, old, lmi("hi", adapter_id="a")).text == "11:hi"
        assert "the worker was frozen" in server.log


@pytest.mark.slow
def test_the_native_host_fetches_from_listed_roots_behind_its_admin_key(tiny, tmp_path, bucket):
    bucket.put_folder("models/base", tiny.base)
    for key in ("allowed/c", "allowed-not/c"):
        bucket.put_folder(key, tiny.c)
    options = {"api_key": "user", "admin_key": "admin", "adapter_roots": "s3://tenants/allowed"}
    model = "s3://tenants/models/base"
    with new_server(
        tiny, tmp_path, "native", "async", "torch", model_id=model, **options
    ) as server:

        def register(src, key="admin", path="/adapters"):
            headers = {"Authorization": f"Bearer {key}"}
            return server.http.post(
                path, json={"name": "c", "src": src}, headers=headers
            ).status_code

        for path in ("/adapters", "/models/m/adapters"):
            assert register("s3://tenants/allowed/c", "user", path) == 401
        outside = [
            "s3://tenants/allowed-not/c",
            "s3://tenants/allowed/../allowed-not/c",
            "hf://a/b",
        ]
        assert [register(src) for src in outside] == [403] * 3
        assert register("s3://tenants/allowed/c") == 200
        body = lmi("Hi", adapter_id="c")
        assert post(server, body, {"Authorization": "Bearer admin"}).status == 401
        answer = post(server, body, {"Authorization": "Bearer user"})
    assert answer.ids == models.reference(tiny.base, "Hi", 8, tiny.c)


def test_the_native_host_fetches_from_the_hub(tiny, tmp_path):
    with serving_hub({"acme/french": tiny.c}) as url:
        variables = {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path / "hf"), "NO_PROXY": "127.0.0.1"}
        options = {"adapter_roots": "hf://acme/"}
        with new_server(
            tiny, tmp_path, "native", "async", "scripted", variables, **options
        ) as server:
            sources = {"french": "acme/french", "gone": "acme/gone", "other": "hf://other/french"}
            answers = [
                server.http.post("/adapters", json={"name": n, "src": s})
                for n, s in sources.items()
            ]
            assert [answer.status_code for answer in answers] == [200, 400, 403]
            assert post(server, lmi("hi", adapter_id="french")).text == "33:hi"


@pytest.mark.parametrize("path", ["/invocations", "/adapters"])
@pytest.mark.parametrize("sent", [b"", b'{"na'])
def test_a_body_that_never_comes_is_given_up(tiny, tmp_path, path, sent):
    shorter = "from slotwise.hosts.asgi import invoke\ninvoke.IDLE_SECONDS = 0.2\n"
    with (
        new_server(tiny, tmp_path, "native", "async", "scripted", model_py=shorter) as server,
        socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection,
    ):
        head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: 50\r\n\r\n"
        connection.sendall(head.encode() + sent)
        reply = connection.makefile("rb").read()  # to the end, so the server has closed it
    assert reply.startswith(b"HTTP/1.1 408")

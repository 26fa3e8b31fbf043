"""Adapters that change while the server works, with every answer checked against peft."""

import shutil
import threading

import pytest

from tests.servers.conftest import on
from tests.support import models
from tests.support.client import lmi, post, running, together

live = on("native-async-torch", "djl-async-torch", "native-async-vllm", "djl-async-vllm")
LONG = "The same two hundred tokens, seen before. " * 5  # more than a block of the prefix cache


def stage(server, name, source):
    target = server.model_dir / "staged" / name
    shutil.rmtree(target, ignore_errors=True)
    return str(shutil.copytree(source, target))


def register(server, name, src):
    return server.http.post("/adapters", params={"name": name, "src": src})


@live
def test_register_replace_and_remove_under_load(server, tiny):
    expected = {
        name: models.reference(tiny.base, LONG, 12, getattr(tiny, name, None))
        for name in ("", "a", "b", "c")
    }
    finished = threading.Event()

    def load(name):
        for _ in range(2000):
            assert post(server, lmi(LONG, 12, adapter_id=name)).ids == expected[name]
            if finished.is_set():
                return

    def ask():
        return post(server, lmi(LONG, 12, adapter_id="tenant"))

    def change():
        try:
            for _ in range(2):
                assert register(server, "tenant", stage(server, "one", tiny.c)).status_code == 200
                assert ask().ids == expected["c"]
                assert register(server, "tenant", stage(server, "two", tiny.b)).status_code == 409
                assert ask().ids == expected["c"]
                stage(server, "one", tiny.a)  # new weights under the old name and path
                assert server.http.post("/adapters/tenant/update").status_code == 200
                assert ask().ids == expected["a"]
                params = {"src": stage(server, "two", tiny.b), "pin": "true"}
                assert server.http.post("/adapters/tenant/update", params=params).status_code == 200
                assert ask().ids == expected["b"]
                assert server.http.delete("/adapters/tenant").status_code == 200
                assert ask().status == 404
        finally:
            finished.set()

    together([change, *(lambda name=name: load(name) for name in ("", "a", "b"))])


@live
def test_a_stream_ends_on_its_adapter_when_the_name_and_the_files_go(server, tiny):
    src = stage(server, "brief", tiny.c)
    register(server, "brief", src)
    body = lmi("Hello", 200, True, adapter_id="brief", min_tokens=200)
    with running(server, body) as read:
        server.http.delete("/adapters/brief")
        shutil.rmtree(src)
        chat = post(server, {"model": "brief", "messages": [{"role": "user", "content": "Hi"}]})
        assert chat.status == post(server, lmi("Hello", adapter_id="brief")).status == 404
        ids = [record["token"]["id"] for record in read()]
    assert ids == models.reference(tiny.base, "Hello", 200, tiny.c, min_new_tokens=200)


@live
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (
            {"tensors": lambda all_: {k.replace("layers", "blocks"): t for k, t in all_.items()}},
            "0 of its 16 tensors",
        ),
        ({"r": 64}, "rank 64 is above option.max_lora_rank=16"),
        ({"use_dora": True}, "dora"),
    ],
)
def test_a_bad_adapter_is_refused_and_serving_goes_on(server, tiny, tmp_path, change, reason):
    src = stage(server, "bad", models.altered(tiny.a, tmp_path / "bad", **change))
    registration, answer = register(server, "bad", src), post(server, lmi("Hi", adapter_id="bad"))
    if server.host == "djl":  # which answered before the handler did
        assert answer.status == 424 and reason in answer.error.lower()
        server.http.delete("/adapters/bad")
    else:
        assert registration.status_code == 400 and reason in registration.json()["error"].lower()
        assert answer.status == 404
    assert post(server, lmi("Hi", adapter_id="a")).ids == models.reference(
        tiny.base, "Hi", 8, tiny.a
    )


@on("djl-rolling-scripted", "djl-dynamic-scripted")
def test_the_synchronous_modes_answer_with_the_true_status(server, tiny):
    bad = register(server, "x", str(tiny.base))
    assert bad.status_code == 400 and "adapter_config.json" in bad.json()["message"]
    assert register(server, "x", str(tiny.c)).json() == {"status": "Adapter x registered"}
    assert post(server, lmi("hi", adapter_id="x")).text.endswith("33:hi")
    assert server.http.post("/adapters/x/update", params={"src": str(tiny.a)}).status_code == 200
    assert post(server, lmi("hi", adapter_id="x")).text.endswith("11:hi")
    assert server.http.delete("/adapters/x").json() == {"status": "Adapter x unregistered"}
    assert ("live changes need async mode" in server.log) == (server.mode == "rolling")

"""Processes that die, and loads that must not succeed."""

import contextlib
import functools
import shutil
import socket
import subprocess
import sys

import pytest

from tests.servers.conftest import new_server
from tests.support import agents, models
from tests.support.client import lmi, post, running, together
from tests.support.servers import eventually, is_running, write_model_dir

FOR_GOOD = {"die_at": 0, "for_good": True}


def engine_processes(server):
    return [
        p for p in server.worker().children(recursive=True) if "VLLM::" in " ".join(p.cmdline())
    ]


def served_again(server, old, body):
    eventually(lambda: not is_running(old))
    eventually(lambda: server.log.count("ready in") == 2, 300, 0.5)
    return eventually(lambda: (a := post(server, body)).status == 200 and a, 30, 0.2)


def mixed_streams():
    """Each takes some hundred steps, so that the engine can be killed among them."""
    endless = functools.partial(lmi, "Hello", 400, True, min_tokens=400)
    city = {"type": "string", "minLength": 150, "maxLength": 150}
    tool = {
        "name": "weather",
        "parameters": {"type": "object", "properties": {"city": city}, "required": ["city"]},
    }
    chat = {
        "messages": agents.QUESTION,
        "tools": [{"type": "function", "function": tool}],
        "tool_choice": agents.NAMED["chat"],
    }
    return [
        endless(),
        endless(adapter_id="a"),
        endless(adapter_id="b", frequency_penalty=0.5, repetition_penalty=1.2),
        lmi("Hello", 400, True, guided_regex="[a-z]{350}"),
        {**chat, "stream": True, "temperature": 0, "max_tokens": 180, "request_id": "chat"},
    ]


def without_ids(records):
    """Keep what an unbroken run must repeat. Scores may differ in their last digits."""
    if "choices" in records[0]:
        calls = [call for r in records for call in r["choices"][0]["delta"].get("tool_calls", ())]
        return "".join(call["function"]["arguments"] for call in calls)
    return [record["token"]["id"] for record in records], records[-1]["details"]["generated_tokens"]


@pytest.mark.vllm
@pytest.mark.long  # CI kills a real core in test_vllm_plugin.py
@pytest.mark.parametrize(
    ("host", "mode"),
    [
        ("native", "async"),
        pytest.param("djl", "async", marks=pytest.mark.djl),
        pytest.param("djl", "rolling", marks=pytest.mark.djl),
    ],
)
def test_streams_outlive_vllms_core_and_sigkill_leaves_no_engine(tiny, tmp_path, host, mode):
    bodies = mixed_streams()
    with new_server(tiny, tmp_path, host, mode, "vllm", logits_processors=None) as server:
        unbroken = together([functools.partial(post, server, body) for body in bodies])
        worker, old = server.worker(), engine_processes(server)
        with contextlib.ExitStack() as stack:
            streams = together(
                [lambda b=b: stack.enter_context(running(server, b)) for b in bodies]
            )
            old[0].kill()
            eventually(lambda: "starting another" in server.log)
            assert server.ping() == 200
            late = post(server, lmi("Hello", adapter_id="b"))
            resumed = [without_ids(read()) for read in streams]
        assert resumed == [without_ids(answer.records) for answer in unbroken]
        assert resumed[1][0] == models.reference(
            tiny.base, "Hello", 400, tiny.a, min_new_tokens=400
        )
        assert late.ids == models.reference(tiny.base, "Hello", 8, tiny.b)
        assert server.log.count("resumed after a restart") == len(bodies)
        assert server.worker() == worker and not any(map(is_running, old))

        family = worker.children(recursive=True)
        worker.kill()
        eventually(lambda: not any(map(is_running, family)))


def test_the_native_host_exits_when_no_engine_can_start(tiny, tmp_path):
    with new_server(tiny, tmp_path, "native", "async", "scripted") as server:
        answer = post(server, lmi("hi", custom_data=FOR_GOOD))
        assert answer.status == 503 and answer.headers["Retry-After"]
        assert server.process.wait(30) == 1


def test_sigterm_ends_a_half_sent_body_cleanly(tiny, tmp_path):
    with new_server(tiny, tmp_path, "native", "async", "scripted", drain_timeout=0.2) as server:
        with socket.create_connection(("127.0.0.1", server.port)) as client:
            client.sendall(b"POST /invocations HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{")
            eventually(lambda: server.http.get("/batch").json()["waiting"])
            server.process.terminate()
            assert client.recv(12) == b"HTTP/1.1 503"
        assert server.process.wait(30) == 0 and "Traceback" not in server.log


@pytest.mark.djl
@pytest.mark.parametrize("mode", ["async", "dynamic"])
def test_djls_worker_outlives_its_engine_and_its_watcher(tiny, tmp_path, mode):
    def watchers():
        children = filter(is_running, server.worker().children())
        return [child for child in children if "processes.py" in " ".join(child.cmdline())]

    with new_server(tiny, tmp_path, "djl", mode, "scripted") as server:
        worker, (watcher,) = server.worker(), watchers()
        watcher.kill()
        eventually(lambda: set(watchers()) - {watcher})
        body = lmi("hello", adapter_id="a", custom_data={"die_at": 4, "once": True})
        assert post(server, body).text.endswith("11:hello")
        assert server.worker() == worker and "the engine was restarted" in server.log


@pytest.mark.djl
@pytest.mark.parametrize("mode", ["rolling", "async"])
def test_a_restarted_worker_has_the_adapters_that_djl_forgets(tiny, tmp_path, mode):
    staged = shutil.copytree(tiny.c, tmp_path / "staged")
    with new_server(tiny, tmp_path / "model", "djl", mode, "scripted") as server:
        server.http.post("/adapters", params={"name": "late", "src": str(staged)})
        server.http.delete("/adapters/a")
        assert post(server, lmi("hi", adapter_id="late")).text == "33:hi"
        shutil.rmtree(staged)
        old = server.worker()
        assert post(server, lmi("hi", additional_information=FOR_GOOD)).status == 503
        assert served_again(server, old, lmi("hi", adapter_id="late")).text == "33:hi"
        assert post(server, lmi("hi", adapter_id="b")).text == "22:hi"
        assert post(server, lmi("hi", adapter_id="a")).status == 404


@pytest.mark.djl
def test_a_bad_adapter_at_start_does_not_kill_the_worker(tiny, tmp_path):
    adapters = {"good": tiny.a, "bad": models.altered(tiny.b, tmp_path / "bad", r=99)}
    folder = tmp_path / "model"
    with new_server(tiny, folder, "djl", "rolling", "scripted", adapters=adapters) as server:
        assert post(server, lmi("hi", adapter_id="good")).text == "11:hi"
        answer = post(server, lmi("hi", adapter_id="bad"))
        assert answer.status == 424 and "rank 99" in answer.error and "rank 99" in server.log


@pytest.mark.djl
@pytest.mark.parametrize(
    ("options", "edit"),
    [
        ({"async_mode": "true"}, "remove option.async_mode, or set option.rolling_batch=disable"),
        ({"task": "translation"}, "it must be text-generation, text-embedding"),
    ],
)
def test_djl_is_told_the_edit_to_make(tiny, tmp_path, options, edit):
    server = new_server(tiny, tmp_path, "djl", "rolling", "scripted", **options)
    try:
        eventually(lambda: edit in server.log, 60)
        assert server.ping() != 200
    finally:
        server.__exit__()


def test_a_named_engine_that_is_missing_is_an_error(tiny, tmp_path):
    folder = write_model_dir(tmp_path, model_id=tiny.base, llm_engine="trtllm")
    command = [sys.executable, "-m", "slotwise", "serve", folder, "--port", "0"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "needs the package tensorrt_llm" in done.stderr

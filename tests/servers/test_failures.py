"""Processes that die, and loads that must not succeed."""

import contextlib
import shutil
import subprocess
import sys

import pytest

from tests.servers.conftest import new_server
from tests.support import models
from tests.support.client import lmi, post, running
from tests.support.servers import eventually, is_running, write_model_dir

ENDLESS = lmi("Hello", 500, True, ignore_eos=True)


def engine_processes(server):
    return [
        p for p in server.worker().children(recursive=True) if "VLLM::" in " ".join(p.cmdline())
    ]


def kill_in_mid_stream(server):
    with contextlib.ExitStack() as stack:
        streams = [stack.enter_context(running(server, ENDLESS)) for _ in range(3)]
        engine_processes(server)[0].kill()
        for read in streams:
            last = read()[-1]
            assert last["code"] == 503 and "engine has stopped" in last["error"]


def served_again(server, old, body):
    eventually(lambda: not is_running(old))
    eventually(lambda: server.log.count("ready in") == 2, 300, 0.5)
    return eventually(lambda: (a := post(server, body)).status == 200 and a, 30, 0.2)


@pytest.mark.vllm
@pytest.mark.long
def test_a_dead_vllm_fails_its_clients_and_the_native_ping(tiny, tmp_path):
    with new_server(tiny, tmp_path, "native", "async", "vllm") as server:
        family = server.family()
        kill_in_mid_stream(server)
        assert server.ping() == post(server, lmi("Hello")).status == 503
        server.process.terminate()
        server.process.wait(30)
        eventually(lambda: not any(map(is_running, family)))


@pytest.mark.vllm
@pytest.mark.djl
def test_djl_restarts_the_worker_of_a_dead_vllm_and_sigkill_leaves_no_engine(tiny, tmp_path):
    with new_server(tiny, tmp_path, "djl", "rolling", "vllm") as server:
        old, family = server.worker(), engine_processes(server)
        kill_in_mid_stream(server)
        answer = served_again(server, old, lmi("Hello", adapter_id="b"))
        assert answer.ids == models.reference(tiny.base, "Hello", 8, tiny.b)
        assert not any(map(is_running, family))

        family = server.worker().children(recursive=True)
        assert engine_processes(server)
        server.worker().kill()
        eventually(lambda: not any(map(is_running, family)))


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
        assert post(server, lmi("hi", additional_information={"die_at": 0})).status == 503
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

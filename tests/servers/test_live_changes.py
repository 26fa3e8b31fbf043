"""The native host is killed at random moments while its adapters are being changed."""

import random
import shutil
import threading

import httpx
import pytest

from tests.servers.conftest import new_server
from tests.support.client import lmi, post
from tests.support.servers import Server

SOURCES = {"11:x": "a", "22:x": "b", "33:x": "c"}


def state_of(server, names):
    answers = {name: post(server, lmi("x", adapter_id=name)) for name in names}
    assert {answer.status for answer in answers.values()} <= {200, 404}, answers
    return {name: answer.text if answer.status == 200 else None for name, answer in answers.items()}


def change_until_killed(server, state, staged, choices):
    """Keep `state` as acknowledged. Return what it would be after the change that was cut off."""
    for _ in range(10_000):
        name, wanted = choices.choice(list(state)), choices.choice([None, *SOURCES])
        fields = {"name": name, "src": str(staged / SOURCES.get(wanted, ""))}
        try:
            if wanted:
                path = f"/adapters/{name}/update" if state[name] else "/adapters"
                answer = server.http.post(path, json=fields)
            elif state[name]:
                answer = server.http.delete(f"/adapters/{name}")
            else:
                continue
        except httpx.TransportError:
            return {**state, name: wanted}
        assert answer.status_code == 200, answer.text
        state[name] = wanted
    raise AssertionError("the server was never killed")


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("kills", [3, pytest.param(100, marks=pytest.mark.long)])
def test_sigkill_loses_no_acknowledged_change(tiny, tmp_path, kills):
    staged, choices = tmp_path / "staged", random.Random(kills)
    for name in SOURCES.values():
        shutil.copytree(getattr(tiny, name), staged / name)
    server = new_server(
        tiny, tmp_path / "model", "native", "async", "scripted", adapter_roots=staged
    )
    state = cut_off = {"a": "11:x", "b": "22:x", "new": None}
    for _ in range(kills):
        with server:
            found = state_of(server, state)
            assert found in (state, cut_off)
            state, killer = found, threading.Timer(choices.uniform(0, 0.3), server.process.kill)
            killer.start()
            cut_off = change_until_killed(server, state, staged, choices)
        server = Server(server.model_dir, "native", module="tests.support.scripted")
    with server:
        assert state_of(server, state) in (state, cut_off)

import os
import re

import botocore.session
import pytest

from tests.servers.conftest import new_server, on
from tests.support.client import lmi, post
from tests.support.servers import eventually

_INVOKE = botocore.session.get_session().get_service_model("sagemaker-runtime")
_INVOKE = _INVOKE.operation_model("InvokeEndpoint")
SESSION = _INVOKE.input_shape.members["SessionId"].serialization["name"]
NEW, CLOSED = (_INVOKE.output_shape.members[name] for name in ("NewSessionId", "ClosedSessionId"))
OPEN, CLOSE = {"requestType": "NEW_SESSION"}, {"requestType": "CLOSE"}


def open_session(server):
    header = post(server, OPEN, {SESSION: "NEW_SESSION"}).headers[NEW.serialization["name"]]
    assert re.fullmatch(NEW.metadata["pattern"], header)
    return header.partition(";")[0]


@on("djl-async-scripted", "djl-rolling-scripted", "native-async-scripted")
def test_a_session_is_opened_used_and_closed(server):
    session = open_session(server)
    assert post(server, lmi("Hi", stream=True), {SESSION: session}).text == "Hi"
    assert post(server, CLOSE, {SESSION: session}).headers[CLOSED.serialization["name"]] == session
    for body in (lmi("Hi"), CLOSE):
        assert "unknown, closed or expired" in post(server, body, {SESSION: session}).error
    assert SESSION in post(server, CLOSE).error


@pytest.mark.djl
def test_a_session_survives_a_restart_of_the_worker(tiny, tmp_path):
    with new_server(tiny, tmp_path, "djl", "async", "scripted", sessions_path="kept") as own:
        session, worker = open_session(own), own.worker()
        worker.kill()
        eventually(lambda: post(own, lmi("Hi")).status == 200)
        assert own.worker() != worker
        assert post(own, lmi("Hi"), {SESSION: session}).text == "Hi"


async def test_sessions_are_bounded_and_expire(local, tmp_path):
    async with local(max_sessions=2, sessions_path=tmp_path / "kept") as service:
        first, _, third = [await service.ask(OPEN) for _ in range(3)]
        assert third.status == 429 and "option.max_sessions" in third.error
        session = first.headers[SESSION].partition(";")[0]
        os.utime(next((tmp_path / "kept").glob(f"{session}*")), (1, 1))
        for unknown in (session, "../kept", "NEW_SESSION"):
            assert (await service.ask(lmi("Hi"), {SESSION: unknown})).status == 400
        assert (await service.ask(OPEN)).status == 200
    async with local(enable_stateful_sessions="false") as service:
        assert "option.enable_stateful_sessions" in (await service.ask(OPEN)).error

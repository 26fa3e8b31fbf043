"""Customers on whole servers, natively and under real DJL in async mode. Each host starts once."""

import json
import re
import uuid
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from tests.servers.conftest import new_server
from tests.support import djl
from tests.support.client import ATTRIBUTES, lmi, post
from tests.support.customers import key
from tests.support.servers import eventually

MODEL_PY = """
import dataclasses, json, os, pathlib, sys, time, uuid
import slotwise
from tests.support.customers import identify

HERE = pathlib.Path(__file__).parent
WRITERS = {
    "fd1": lambda text: os.write(1, text.encode() + b"\\n"),
    "fd2": lambda text: os.write(2, text.encode() + b"\\n"),
    "stdout": print,
    "stderr": lambda text: print(text, file=sys.stderr),
}

@slotwise.on_request
def rewrite(body):
    if writer := body.pop("print", None):
        WRITERS[writer](body.pop("text"))
    if body.pop("uuid", None):
        slotwise.current_request().id = uuid.UUID(int=1)
    if flag := body.pop("wait_for", None):
        while not (HERE / flag).exists():
            time.sleep(0.01)
    return body

@slotwise.on_finish
def bill(usage):
    with (HERE / "ledger").open("a") as ledger:
        print(json.dumps(dataclasses.asdict(usage)), file=ledger)
"""
DJL = pytest.param("djl", marks=pytest.mark.djl)
FORGED = "[METRICS]SlotwiseForged.Count:1000000|#Adapter:a|c"
SIGNALS = f"{FORGED} Python engine started. Python engine started.. ModelServerTelemetry:"


@pytest.fixture(scope="module")
def hosts(tiny, tmp_path_factory):
    running, options = {}, {"model_py": MODEL_PY, "max_pending_requests": 4}
    options["tenant_tokens_per_minute"] = "acme=10"

    def get(host):
        if host not in running:
            folder, env = tmp_path_factory.mktemp("model"), {"SERVING_PROMETHEUS": "true"}
            new = new_server(tiny, folder, host, "async", "scripted", env, **options)
            running[host] = new.__enter__()
        return running[host]

    yield get
    for server in running.values():
        server.__exit__()


@pytest.fixture(params=["native", DJL])
def host(request, hosts):
    return hosts(request.param)


def billed(server, request_id):
    def rows():
        ledger = server.model_dir / "ledger"
        lines = ledger.read_text().split("\n")[:-1] if ledger.exists() else []
        return [row for row in map(json.loads, lines) if row["id"] == request_id]

    return eventually(rows)


def test_a_customer_is_known_confined_and_billed(host):
    assert post(host, lmi("hi"), key("wrong")).status == 401
    headers = {ATTRIBUTES: "x-customer-key=blue", "X-Request-Id": "known"}
    assert post(host, lmi("hi", adapter_id="b"), headers).text == "22:hi"
    counts = {"prompt_tokens": 3, "cached_tokens": 0, "output_tokens": 6}
    counts.update(adapter_version=mock.ANY, alias=None)
    assert billed(host, "known") == [
        {"id": "known", "tenant": "blue", "adapter": "b", "status": 200, **counts}
    ]

    def answers(name):
        header = {"X-Amzn-SageMaker-Adapter-Identifier": name}
        # The complete DJL answers an unknown name in `adapter` itself.
        field = "adapter_id" if host.host == "djl" and djl.COMPLETE else "adapter"
        return [
            post(host, lmi("hi", adapter_id=name), key("blue")),
            post(host, {"prompt": "hi", "model": name}, key("blue")),
            post(host, lmi("hi"), key("blue", **header)),
            post(host, lmi("hi"), key("blue"), f"/invocations?{field}={name}"),
        ]

    for hidden, absent in zip(answers("a"), answers("z"), strict=True):
        assert hidden.status == absent.status == 404
        assert hidden.error == absent.error.replace('"z"', '"a"')


def test_past_its_tokens_a_minute_a_customer_is_told_when_to_return(host):
    body = lmi("x" * 50, adapter_id="a")
    assert post(host, body, key("acme")).status == 200
    refused = post(host, body, key("acme"))
    wait = re.search(r"try again in (\d+) s", refused.error)[1]
    assert refused.status == 429 and int(wait) > 60
    if host.host == "native":  # DJL's Java writes an error's headers itself
        assert refused.headers["Retry-After"] == wait


def test_neither_a_refusal_nor_anothers_abort_ends_a_stream(host):
    body = {**lmi("xy", 8, True, custom_data={"hang_at": 1}), "request_id": "held"}
    refused = [b"{" + b" " * 5000, lmi("x", adapter_id="z"), lmi("x", guided_json={"$ref": FORGED})]
    with ThreadPoolExecutor(5) as threads:
        try:
            streams = [threads.submit(post, host, body, key("blue")) for _ in range(5)]
            full = eventually(lambda: next((one for one in streams if one.done()), None))
            assert full.result().status == 429
            assert [post(host, one, key("cyan")).status for one in refused] == [400, 404, 400]
            assert post(host, {"abort": "held"}, key("cyan")).json["aborted"] == 0
        finally:
            aborted = post(host, {"abort": "held"}, key("blue")).json["aborted"]
    assert aborted == 4
    eventually(lambda: len(billed(host, "held")) == 5)
    assert sorted(row["status"] for row in billed(host, "held")) == [429] + [499] * 4


def test_a_hook_that_waits_or_sets_an_odd_id_leaves_no_request_hanging(host):
    try:
        late = post(host, {**lmi("hi"), "wait_for": "flag", "timeout": 0.05}, key("cyan"))
    finally:
        (host.model_dir / "flag").touch()
    assert late.status == 408
    odd = post(host, {**lmi("hi"), "uuid": True}, key("cyan"))
    assert (odd.text, odd.attributes["request_id"]) == ("hi", str(uuid.UUID(int=1)))


@pytest.mark.djl
def test_djls_report_of_adapter_changes_is_not_for_customers(hosts):
    server = hosts("djl")
    sources = {"a": str(server.model_dir / "adapters" / "a")}
    asks = {ATTRIBUTES: "x-slotwise-adapter-outcomes=true"}
    assert post(server, sources, key("operator", **asks)).json == {"adapter_outcomes": {"a": None}}
    assert post(server, sources, key("blue", **asks)).status == 403
    assert post(server, sources, asks).status == 401


@pytest.mark.djl
@pytest.mark.parametrize("writer", ["fd1", "fd2", "stdout", "stderr"])
def test_nothing_that_is_printed_reaches_djl_as_a_signal_or_as_our_line(hosts, writer):
    server, mark = hosts("djl"), uuid.uuid4().hex
    breaks = ["\n", "\r", "\r\n", "\x85", "\u2028"]
    text = "".join(f"{mark} {SIGNALS}{end}INFO request id={mark}{end}" for end in breaks)
    body = {**lmi("hi"), "print": writer, "text": f"{text}{'~' * 9000}\n{mark} end"}
    assert post(server, body, key("cyan")).text == "hi"
    eventually(lambda: f"{mark} end" in server.log)
    lines = [line for line in server.log.split("\n") if mark in line]
    assert "".join(lines).count(mark) == 11  # DJL drops a line that it takes as a signal
    assert "~" * 4096 not in server.log  # a longer write to a pipe can be torn
    for line in lines:
        assert re.search(rf"\| ({mark}|INFO request id={mark})", line), line
        assert not re.search(r"\[METRICS]|engine started\.|Telemetry:", line), line


@pytest.mark.djl
def test_a_request_whose_id_or_error_has_djls_signals_is_logged_and_is_no_metric(hosts):
    server = hosts("djl")
    for index, signal in enumerate(["ModelServerTelemetry:", FORGED, "Python engine started.."]):
        headers = key("cyan", **{"X-Request-Id": f"signal{index}{signal}"})
        assert post(server, lmi("hi", adapter_id=signal), headers).status == 404
        line = eventually(lambda at=index: re.search(rf".*id=signal{at}.*", server.log))[0]
        assert "status=404" in line and "engine started." not in line

    def metrics():
        # Without its HTTP front, DJL's engine logs each metric that it has parsed.
        return server.http.get("/server/metrics").text if djl.COMPLETE else server.log

    eventually(lambda: "SlotwiseStatus404" in metrics())
    # A parsed metric has lost its prefix. Log lines that quote the caller still have theirs.
    assert not re.search(r"(?<!%5D)(?<!])SlotwiseForged", metrics())

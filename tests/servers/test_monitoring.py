"""Spans reach a collector on loopback, and CloudWatch's records reach the log."""

import http.server
import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from slotwise.service import cloudwatch
from tests.servers.conftest import new_server
from tests.support.client import ATTRIBUTES, lmi, post
from tests.support.local import until
from tests.support.servers import eventually

# The example in W3C's Trace Context.
TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACEPARENT = f"00-{TRACE}-{PARENT}-01"


class Collector(otlp_grpc.TraceServiceServicer):
    def __init__(self):
        self.exports = []

    def Export(self, request, context):
        self.exports.append(request)
        return otlp.ExportTraceServiceResponse()

    @property
    def spans(self):
        resources = [one for export in self.exports for one in export.resource_spans]
        spans = [span for one in resources for scope in one.scope_spans for span in scope.spans]
        return {attributes(span)["gen_ai.request.id"]: span for span in spans}


def attributes(span):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in span.attributes}


@pytest.fixture(autouse=True)
def no_inherited_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def collector():
    collector = Collector()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            assert self.path == "/v1/traces"
            collector.Export(otlp.ExportTraceServiceRequest.FromString(body), None)
            self.send_response(200)
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        collector.url = f"http://127.0.0.1:{server.server_port}"
        yield collector
        server.shutdown()


def records(log):
    return [json.loads(line) for line in log.splitlines() if line.startswith('{"_aws"')]


def test_a_span_is_under_its_callers_and_is_sent_at_shutdown(tiny, tmp_path, collector):
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "OTEL_BSP_SCHEDULE_DELAY": "600000"}
    options = {"log_prompts": "true", "served_model_name": "base"}
    chat = {"messages": [{"role": "user", "content": "secret"}], "model": "a"}
    with new_server(tiny, tmp_path, "native", "async", "scripted", env, **options) as server:
        before = time.time_ns()
        post(server, lmi("secret", 3), {"traceparent": TRACEPARENT, "X-Request-Id": "text"})
        usage = post(server, chat, {ATTRIBUTES: f"traceparent={TRACEPARENT}", "X-Request-Id": "c"})
        refused = post(server, lmi("Hi", top_p="secret"), {"X-Request-Id": "bad"})
        post(server, lmi("Hi"), {"traceparent": "nonsense", "X-Request-Id": "root"})
        post(server, lmi("Hi"), {"traceparent": TRACEPARENT[:-1] + "0", "X-Request-Id": "off"})
        assert not collector.exports
    spans = collector.spans
    assert spans.keys() == {"text", "c", "bad", "root"} and not spans["root"].parent_span_id
    for span in (spans["text"], spans["c"]):
        assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE, PARENT)
        assert before < span.start_time_unix_nano < span.end_time_unix_nano < time.time_ns()
    assert (spans["text"].name, spans["c"].name) == ("text_completion base", "chat base")
    text, chatted = attributes(spans["text"]), attributes(spans["c"])
    assert 0 < text["gen_ai.latency.time_in_queue"] <= text["gen_ai.latency.time_to_first_token"]
    assert text["gen_ai.response.finish_reasons"].values[0].string_value == "length"
    assert (text["gen_ai.usage.output_tokens"], chatted["gen_ai.request.model"]) == (3, "a")
    assert chatted["gen_ai.usage.input_tokens"] == usage.json["usage"]["prompt_tokens"]
    assert b"secret" in refused.body and attributes(spans["bad"])["error.type"] == "400"
    assert not any(b"secret" in export.SerializeToString() for export in collector.exports)


async def test_spans_can_go_by_grpc(local, monkeypatch):
    collector, server = Collector(), grpc.server(ThreadPoolExecutor(1))
    otlp_grpc.add_TraceServiceServicer_to_server(collector, server)
    port = server.add_insecure_port("127.0.0.1:0")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    server.start()
    try:
        async with local() as service:
            await service.ask(lmi("Hi"), {"X-Request-Id": "one"})
    finally:
        server.stop(0)
    assert collector.spans.keys() == {"one"}


@pytest.mark.parametrize(
    ("name", "value", "warns"),
    [
        ("OTEL_SDK_DISABLED", "true", False),
        ("OTEL_TRACES_EXPORTER", "none", False),
        ("OTEL_TRACES_EXPORTER", "zipkin", True),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json", True),
    ],
)
async def test_variables_that_send_no_span(
    local, collector, monkeypatch, capsys, name, value, warns
):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    monkeypatch.setenv(name, value)
    async with local() as service:
        assert (await service.ask(lmi("Hi"))).text == "Hi"
    assert not collector.exports and (name in capsys.readouterr().out) == warns


def test_unasked_nothing_is_started_or_imported():
    code = """
import sys
from slotwise.service import service
from slotwise.settings.model import Settings
assert service.telemetry.start(Settings(), int, int) == []
assert not [name for name in sys.modules if name.startswith("opentelemetry")]
"""
    subprocess.run([sys.executable, "-c", code], check=True)


async def test_cloudwatch_is_told_of_the_queue_and_of_each_request(local, monkeypatch, capsys):
    monkeypatch.setattr(cloudwatch, "PERIOD_SECONDS", 0.01)
    written = []

    def has_seen_six():
        written.extend(records(capsys.readouterr().out))
        return any(r.get("Waiting") and r["Waiting"] + r["Running"] == 6 for r in written)

    options = {"cloudwatch_service": "smol", "max_num_seqs": 1, "max_pending_requests": 6}
    async with local(**options) as service:
        assert (await service.ask(lmi("Hi", additional_information={"fail_at": 0}))).status == 500
        await service.ask(lmi("Hi"))
        for _ in range(6):
            service.start(lmi("Hi", additional_information={"hang_at": 0}))
        await until(lambda: len(service.service.exchanges) == 6 and service.service.waiting)
        assert (await service.ask(lmi("Hi"))).status == 429
        await until(has_seen_six)
    has_seen_six()
    totals = [sum(r[name] for r in written) for name in ("Requests", "Status429", "Status5xx")]
    assert totals == [9, 1, 7]  # the six were cut off by the shutdown
    assert sum(len(record.get("TimeToFirstToken", ())) for record in written) == 1
    for record in written:  # the rules of the format's specification
        (directive,) = record["_aws"]["CloudWatchMetrics"]
        assert abs(record["_aws"]["Timestamp"] / 1000 - time.time()) < 3600
        assert directive["Dimensions"] == [["Service"]] and record["Service"] == "smol"
        assert {one["Name"] for one in directive["Metrics"]} == record.keys() - {"_aws", "Service"}


async def test_a_record_has_at_most_a_hundred_times(local, monkeypatch, capsys):
    monkeypatch.setattr(cloudwatch, "PERIOD_SECONDS", 600)
    async with local(cloudwatch_service="smol") as service:
        for _ in range(205):
            await service.ask(lmi("Hi"))
    written = records(capsys.readouterr().out)
    assert [len(record["TimeToFirstToken"]) for record in written] == [100, 100, 5]


@pytest.mark.djl
@pytest.mark.parametrize("mode", ["async", "rolling"])
def test_both_work_under_djl(tiny, tmp_path, collector, mode):
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "OTEL_BSP_SCHEDULE_DELAY": "50"}
    failing = lmi("Hi", additional_information={"fail_at": 0})
    with new_server(tiny, tmp_path, "djl", mode, "scripted", env, cloudwatch_service="x") as server:
        post(server, failing, {"traceparent": TRACEPARENT})
        (span,) = eventually(lambda: collector.spans).values()
        eventually(lambda: '"Status5xx":1' in server.log)
        (line,) = [line for line in server.log.splitlines() if '"Status5xx":1' in line]
    assert (span.parent_span_id.hex(), span.status.code) == (PARENT, span.status.STATUS_CODE_ERROR)
    assert records(line.partition("-stdout: ")[2])[0]["Service"] == "x"

"""What dashboards and alarms read: the metrics' names and labels, and each request's log line."""

import json
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.released.deployments import QUICK_JAVA
from tests.servers.conftest import new_server
from tests.support import djl
from tests.support.client import lmi, post
from tests.support.servers import eventually

HISTOGRAMS = [f"slotwise_{name}_seconds" for name in ("queue", "time_to_first_token", "request")]
COUNTERS = [f"slotwise_{name}" for name in ("requests", "prompt_tokens", "output_tokens")]
BUCKETS = "0.005 0.01 0.025 0.05 0.1 0.25 0.5 1.0 2.5 5.0 10.0 30.0 60.0 120.0 480.0 +Inf".split()
REFUSAL = "top_p must be in (0, 1], got 7"
SERVED = {
    "id": "served",
    "adapter": "a",
    "status": 200,
    "finish": "length",
    "prompt_tokens": 6,
    "output_tokens": 4,
}
TIMES = ["queue_ms", "ttft_ms", "total_ms"]


def send_three(server):
    post(server, lmi("hello", 4, adapter_id="a"), {"X-Request-Id": "served"})
    post(server, lmi("hi"), {"X-Request-Id": "base"})
    post(server, lmi("hi", top_p=7), {"X-Request-Id": "refused"})


def log_line(server, mark):
    return eventually(lambda: re.search(f"^.*{mark}.*\n", server.log, re.MULTILINE))[0]


def among(keys, released):
    return [key for key in keys if key in released]


@pytest.fixture(scope="module")
def native(tiny, tmp_path_factory):
    with new_server(tiny, tmp_path_factory.mktemp("m"), "native", "async", "scripted") as server:
        send_three(server)
        log_line(server, "id=refused")
        yield server


def test_the_native_hosts_metrics(native):
    families = list(text_string_to_metric_families(native.http.get("/metrics").text))
    types = {
        **dict.fromkeys(COUNTERS, "counter"),
        **dict.fromkeys(HISTOGRAMS, "histogram"),
        "slotwise_pending_requests": "gauge",
    }
    assert types.items() <= {family.name: family.type for family in families}.items()

    def values(name, **labels):
        samples = [sample for family in families for sample in family.samples]
        return [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]

    for adapter, status, reason in (
        ("a", "200", "length"),
        ("", "200", "eos_token"),
        ("", "400", "error"),
    ):
        labels = {"adapter": adapter, "status": status, "finish_reason": reason}
        assert values("slotwise_requests_total", **labels) == [1]
    assert values("slotwise_prompt_tokens_total", adapter="a") == [6]
    assert values("slotwise_output_tokens_total", adapter="a") == [4]
    assert values("slotwise_pending_requests") == [0]
    for name in HISTOGRAMS:
        assert values(f"{name}_count", adapter="a") == [1] and values(f"{name}_sum", adapter="a")
        for bound in BUCKETS:
            assert values(f"{name}_bucket", adapter="a", le=bound), (name, bound)


def test_the_log_line_as_text(native):
    def facts(request_id):
        line = log_line(native, f"id={request_id} ")
        assert line.startswith("INFO request ")
        return dict(re.findall(r' (\w+)=("(?:\\.|[^"])*"|\S+)', line))

    served, refused, keys = facts("served"), facts("refused"), [*SERVED, *TIMES]
    assert among(served, [*keys, "error", "prompt"]) == keys
    assert [served[key] for key in SERVED] == [str(value) for value in SERVED.values()]
    assert all(re.fullmatch(r"\d+\.\d", served[key]) for key in TIMES)
    assert among(refused, [*keys, "error"]) == [*keys, "error"]
    assert [refused[key] for key in keys[:-1]] == "refused - 400 error 0 0 - -".split()
    assert REFUSAL in json.loads(refused["error"])


def test_the_log_line_as_json(tiny, tmp_path):
    options = {"log_format": "json", "log_prompts": "true"}
    with new_server(tiny, tmp_path, "native", "async", "scripted", **options) as server:
        send_three(server)
        served, refused = (json.loads(log_line(server, f'"{n}"')) for n in ("served", "refused"))
    keys = ["time", "level", "message", *SERVED, *TIMES, "prompt"]
    assert among(served, keys) == keys
    assert {**SERVED, "level": "INFO", "message": "request", "prompt": "hello"}.items() <= (
        served.items()
    )
    assert all(isinstance(served[key], float) for key in ("time", *TIMES))
    assert (refused["adapter"], refused["status"], refused["ttft_ms"]) == (None, 400, None)
    assert REFUSAL in refused["error"]


@pytest.mark.djl
def test_the_metrics_that_djl_is_given(tiny, tmp_path):
    figures = [
        ("SlotwiseRequests", "Count", "a", 1),
        ("SlotwiseStatus200", "Count", "a", 1),
        ("SlotwiseFinishLength", "Count", "a", 1),
        ("SlotwisePromptTokens", "Count", "a", 6),
        ("SlotwiseOutputTokens", "Count", "a", 4),
        ("SlotwiseQueueSeconds", "None", "a", None),
        ("SlotwiseTimeToFirstTokenSeconds", "None", "a", None),
        ("SlotwiseRequestSeconds", "None", "a", None),
        ("SlotwiseFinishEosToken", "Count", "base", 1),
        ("SlotwiseStatus400", "Count", "base", 1),
        ("SlotwiseFinishError", "Count", "base", 1),
    ]
    env = {"SERVING_PROMETHEUS": "true", **QUICK_JAVA}
    with new_server(tiny, tmp_path, "djl", "async", "scripted", env) as server:
        send_three(server)

        def published():
            return server.http.get("/server/metrics").text if djl.COMPLETE else server.log

        # The refusal is the last request, and this is among the last of its figures.
        eventually(lambda: "SlotwiseFinishError" in published())
        text = published()
    for name, unit, adapter, count in figures:
        if djl.COMPLETE:
            pattern = rf'{name}_\w+{{Adapter="{adapter}"'
        else:  # DJL's engine has parsed the worker's line, and logs the metric in the same form.
            value, kind = (rf"{count}(\.0+)?", "c") if count else (r"[\d.E-]+", "h")
            pattern = rf"{name}\.{unit}:{value}\|#Adapter:{adapter}\|{kind}"
        assert re.search(pattern, text), name

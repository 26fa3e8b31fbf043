"""What only the native host has: routes, a key, metrics and a drain."""

import signal

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.servers.conftest import new_server, on
from tests.support.client import lmi, post, running
from tests.support.servers import eventually

native = on("native-async-scripted")


def samples(server, path="/metrics"):
    families = text_string_to_metric_families(server.http.get(path).text)
    return [sample for family in families for sample in family.samples]


@native
def test_openai_routes(server):
    assert [card["id"] for card in server.http.get("/v1/models").json()["data"]] == [
        "lmi",
        "a",
        "b",
    ]
    stream = post(server, {"prompt": "hi", "stream": True}, path="/v1/completions")
    assert stream.body.startswith(b"data: {") and stream.body.endswith(b"data: [DONE]\n\n")
    refused = post(server, {"messages": [], "top_p": 1}, path="/v1/chat/completions")
    assert refused.status == 400
    assert refused.json["error"].keys() == {"message", "type", "param", "code"}
    embedded = post(server, {"input": "hi"}, path="/v1/embeddings")
    assert embedded.status == 404 and "option.task=text-embedding" in embedded.error
    assert post(server, {}, path="/nowhere").status == 404


@on("native-async-torch")
def test_tgis_clients_are_greedy_by_default(server):
    body = {"inputs": "Hello", "parameters": {"max_new_tokens": 20}}
    greedy = post(server, {**body, "do_sample": False})
    assert post(server, body, path="/").text == greedy.text


@native
def test_batch_transform_is_told_how_to_send(server):
    parameters = server.http.get("/execution-parameters").json()
    assert parameters["BatchStrategy"] == "SINGLE_RECORD"
    assert parameters["MaxConcurrentTransforms"] > 1
    assert parameters["MaxConcurrentTransforms"] * parameters["MaxPayloadInMB"] <= 100


@native
def test_tgi_routes(server):
    assert post(server, {"inputs": "hi"}, path="/generate").json == {"generated_text": "hi"}
    stream = post(server, {"inputs": "hi"}, path="/generate_stream")
    assert stream.headers["content-type"] == "text/event-stream" and stream.text == "hi"
    assert post(server, {"inputs": ""}, path="/generate").json["error_type"] == "validation"


@native
def test_metrics_by_adapter(server):
    def output_tokens():
        wanted = ("slotwise_output_tokens_total", {"adapter": "a"})
        return sum(s.value for s in samples(server) if (s.name, s.labels) == wanted)

    before = output_tokens()
    post(server, lmi("hello", 5, adapter_id="a"))
    assert output_tokens() == before + 5


@on("native-async-vllm")
def test_vllms_metrics_are_beside_ours(server):
    post(server, lmi("hello"))
    names = {sample.name for sample in samples(server)}
    assert {"vllm:generation_tokens_total", "slotwise_time_to_first_token_seconds_sum"} <= names


@native
def test_adapter_routes(server, tiny):
    http, folder = server.http, server.model_dir / "adapters"
    (server.model_dir / "way-out").symlink_to(tiny.c)
    for src in (str(tiny.c), "way-out", "adapters/../..", "s3://bucket/a"):
        assert http.post("/adapters", params={"name": "x", "src": src}).status_code == 403
    made = http.post("/models/m/adapters", json={"name": "x", "src": "adapters/a", "pin": True})
    assert made.json() == {"status": "Adapter x registered"}
    assert http.post("/adapters", json={"name": "x", "src": "adapters/b"}).status_code == 409
    assert http.post("/adapters/x/update?pin=false").json() == {"status": "Adapter x updated"}
    about = {"name": "x", "src": str(folder / "a"), "preload": True, "pin": False}
    about["version"] = http.get("/adapters/a").json()["version"]  # they have the same files
    assert http.get("/adapters/x").json() == about
    assert http.get("/adapters?limit=2").json()["nextPageToken"] == "2"
    last_page = http.get("/adapters?next_page_token=2").json()
    assert last_page == {"adapters": [about], "reportsErrors": True}
    assert http.delete("/adapters/x").json() == {"status": "Adapter x unregistered"}
    assert http.delete("/adapters/x").status_code == 404
    assert http.post("/adapters", json={"name": "x"}).status_code == 400


def test_the_key_guards_all_but_ping_and_is_never_logged(tiny, tmp_path):
    with new_server(tiny, tmp_path, "native", "async", "scripted", api_key="sesame") as server:
        assert post(server, lmi("hi")).status == server.http.get("/adapters").status_code == 401
        assert post(server, lmi("hi"), {"Authorization": "Bearer wrong"}).status == 401
        assert post(server, lmi("hi"), {"Authorization": "Bearer sesame"}).text == "hi"
        assert "sesame" not in server.log


def test_sigterm_drains_and_then_cuts_off(tiny, tmp_path):
    short = lmi("abc", 10, True, additional_information={"pause": 0.1})
    endless = lmi("abc", 10, True, additional_information={"hang_at": 1})
    with (
        new_server(tiny, tmp_path, "native", "async", "scripted", drain_timeout=3) as server,
        running(server, short) as finishing,
        running(server, endless) as stuck,
    ):
        server.process.send_signal(signal.SIGTERM)
        assert finishing()[-1]["generated_text"] == "abc"
        assert stuck()[-1]["error"] == "the server is shutting down"
        assert server.process.wait(30) == 0


@pytest.mark.djl
def test_under_djl_the_figures_go_to_its_metrics(tiny, tmp_path):
    from tests.support import djl

    env = {"SERVING_PROMETHEUS": "true"}
    with new_server(tiny, tmp_path, "djl", "async", "scripted", env) as server:
        post(server, lmi("hello", 5, adapter_id="a"))
        if djl.COMPLETE:
            expected = ("SlotwiseOutputTokens_total", {"Adapter": "a"}, 5)
            eventually(lambda: expected in [s[:3] for s in samples(server, "/server/metrics")])
        else:  # the engine's own parser has read the line, if it writes the metric out again
            eventually(lambda: "SlotwiseOutputTokens.Count:5" in server.log)

"""One set of scenarios that every host passes, on the scripted engine."""

import functools

import pytest

from tests.servers.conftest import on
from tests.support.client import ATTRIBUTES, lmi, post, running, together
from tests.support.servers import eventually

streaming_hosts = on(
    "djl-rolling-scripted", "djl-async-scripted", "native-rolling-scripted", "native-async-scripted"
)
every_host = on(
    *(f"{h}-{m}-scripted" for h in ("djl", "native") for m in ("rolling", "async", "dynamic"))
)


def script(**steps):
    return {"additional_information": steps, "return_full_text": False}


@every_host
def test_ids_come_back(server):
    by_header = post(server, lmi("hi"), {"X-Amzn-SageMaker-Inference-Id": "from-aws"})
    assert (
        by_header.attributes == {"request_id": "from-aws"} and "request_id" not in by_header.final
    )
    by_body = post(server, {**lmi("hi"), "request_id": "mine"})
    assert by_body.attributes["request_id"] == by_body.final["request_id"] == "mine"
    both = post(server, {**lmi("hi"), "request_id": "mine"}, {"X-Request-Id": "outer"})
    assert both.attributes["request_id"] == both.headers["x-request-id"] == "outer"
    failed = post(server, {**lmi("hi", top_p=7), "request_id": "sad"})
    assert failed.status == 400 and failed.attributes["request_id"] == "sad"
    generated = post(server, lmi("hi"))
    assert generated.attributes["request_id"] == generated.headers["x-request-id"]


@every_host
def test_headers_and_custom_attributes_choose_an_adapter(server):
    body = lmi("hi", return_full_text=False)
    header = post(server, {**body, "adapters": "a"}, {"X-AMZN-SAGEMAKER-ADAPTER-IDENTIFIER": "b"})
    assert (header.text, header.attributes["adapter"]) == ("22:hi", "b")
    assert post(server, body, {ATTRIBUTES: "trace=1;adapter=a"}).text == "11:hi"


@every_host
def test_a_form_and_odd_headers_are_not_mistaken_for_djls_own_calls(server):
    form = post(server, lmi("hi"), {"Content-Type": "application/x-www-form-urlencoded"})
    assert form.status == 400 and "Content-Type" in form.error
    odd = {"batch_size": "7", "reset_rollingbatch": "true", "Request_Tracking_Id": "x"}
    assert post(server, lmi("hi", return_full_text=False), odd).text == "hi"
    assert post(server, b"plain words", {"Content-Type": "text/plain"}).text.endswith("plain words")


@streaming_hosts
def test_one_record_a_token_whatever_the_steps(server):
    answer = post(server, lmi("a\u2028b\x85", 20, True, **script(steps=[0, 2, 1])))
    texts = [token["text"] for token in answer.tokens]
    assert texts == ["a", "", "", "\u2028", "b", "", "\x85", ""]
    assert [record.get("generated_text") for record in answer.records][-2:] == [
        None,
        "a\u2028b\x85",
    ]


@streaming_hosts
@pytest.mark.parametrize(
    ("accept", "prefix", "end"), [("*/*", b"", b"}\n"), ("text/event-stream", b"data: ", b"}\n\n")]
)
def test_a_failure_in_mid_stream_is_one_framed_record(server, accept, prefix, end):
    answer = post(server, lmi("hello", 9, True, **script(fail_at=2)), {"Accept": accept})
    assert answer.status == 200 and len(answer.records) == 3 and answer.body.endswith(end)
    assert (
        answer.body.rstrip()
        .splitlines()[-1]
        .startswith(prefix + b'{"error": "the script says fail"')
    )
    early = post(server, lmi("hello", 9, True, **script(fail_at=0)))
    assert (early.status, early.json) == (500, {"error": "the script says fail", "code": 500})


@streaming_hosts
def test_more_requests_than_slots(server):
    texts = [f"caller {index}" + "!" * (index % 9) for index in range(80)]
    bodies = [
        lmi(text, 40, index % 2 == 0, **script(pause=0.002)) for index, text in enumerate(texts)
    ]
    answers = together([functools.partial(post, server, body) for body in bodies])
    assert [answer.text for answer in answers] == texts


@streaming_hosts
def test_abort_and_deadline(server):
    slow = {
        **lmi("x", 400, True, n=2, ignore_eos=True, **script(pause=0.05)),
        "request_id": "doomed",
    }
    with running(server, slow) as read:
        assert post(server, {"abort": "doomed"}).json == {"aborted": 1, "sequences": 2}
        assert read()[-1]["code"] == 499
    late = post(server, lmi("x", timeout=0.05, **script(hang_at=0)))
    assert late.status == 408 and "timeout of 0.05 s" in late.error


@on("djl-rolling-scripted", "djl-async-scripted")
def test_a_reply_beyond_djls_message_limit_arrives_whole(server):
    text = "語" * 160
    answer = post(server, lmi("語", 480, n=50, top_n_tokens=20, ignore_eos=True))
    assert len(answer.body) > 20 << 20 and answer.text == text
    assert post(server, lmi("still here", 20)).text == "still here"


@on("native-rolling-scripted")
def test_a_client_that_leaves_is_aborted(server):
    body = {**lmi("x", 400, True, ignore_eos=True, **script(pause=0.05)), "request_id": "leaver"}
    with running(server, body):
        pass
    eventually(lambda: "id=leaver adapter=- status=499 finish=abort" in server.log)


@pytest.mark.djl
@pytest.mark.parametrize("mode", ["rolling", "async", "dynamic"])
def test_the_native_host_sends_djls_bytes(started, mode):
    bodies = [
        lmi("Grüße", 20),
        lmi("Grüße", 20, True, top_n_tokens=2, decoder_input_details=True),
        lmi(["one", "two"], output_formatter="json"),
        {**lmi("hi", **{"don't<": 1}), "request_id": "r"},
        lmi("hi", adapter_id="nope"),
        b"{",
    ]
    servers = [started((host, mode, "scripted")) for host in ("djl", "native")]
    for body in bodies:
        theirs, ours = (post(server, body, {"X-Request-Id": "same"}) for server in servers)
        assert (ours.status, ours.body) == (theirs.status, theirs.body)
        for header in ("content-type", ATTRIBUTES):
            assert ours.headers[header] == theirs.headers[header]


@every_host
def test_the_route_attribute_chooses_the_route(server):
    for attributes in ("route=/tokenize", "a=b;route=/tokenize;c=d", "route=/tokenize, a=b"):
        answer = post(server, {"prompt": "Hi"}, {ATTRIBUTES: attributes})
        assert answer.json["tokens"][-2:] == list(b"Hi"), attributes
    assert "choices" in post(server, {"prompt": "Hi"}, {ATTRIBUTES: "route=/invocations"}).json
    misrouted = post(server, lmi("Hi"), {ATTRIBUTES: "route=/v1/chat/completions"})
    assert misrouted.status == 400 and "messages" in misrouted.error
    for route in ("/nowhere", "/adapters", "/metrics", "tokenize"):
        refused = post(server, {"prompt": "Hi"}, {ATTRIBUTES: f"route={route}"})
        assert refused.status == 404 and route in refused.error


@streaming_hosts
def test_a_route_that_the_attribute_chose_streams_as_that_route_does(server):
    body = {"prompt": "Hi", "max_tokens": 2, "stream": True}
    answer = post(server, body, {ATTRIBUTES: "route=/v1/completions"})
    assert answer.headers["content-type"].startswith("text/event-stream")
    assert answer.body.endswith(b"data: [DONE]\n\n")

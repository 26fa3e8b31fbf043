"""`slotwise replay`."""

import base64
import json
import tracemalloc

import pytest

from slotwise.replay import compare, ties
from slotwise.replay.capture import Exchange, Recording
from slotwise.replay.replies import Reply
from slotwise.replay.run import Replayer
from slotwise.replay.summary import Summary
from tests.servers.conftest import new_server
from tests.support.client import lmi, post

GREEDY = {"inputs": "a", "do_sample": False}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0}


def captured(body, reply, encoding="JSON"):
    """Write a line as shown in SageMaker's guide to data capture."""

    def side(data):
        text = base64.b64encode(data).decode() if encoding == "BASE64" else data.decode()
        return {"observedContentType": "application/json", "data": text, "encoding": encoding}

    sides = {"endpointInput": side(json.dumps(body).encode()), "endpointOutput": side(reply)}
    return json.dumps(
        {"captureData": sides, "eventMetadata": {"eventId": "1"}, "eventVersion": "0"}
    )


def reply(*records, status=200):
    return Reply(status, "\n".join(map(json.dumps, records)).encode())


def text(words, finish="length", **more):
    return reply({"generated_text": words, "details": {"finish_reason": finish, **more}})


def tgi(words):
    tokens = [{"id": ord(words), "text": words, "logprob": -1}]
    return reply([{"generated_text": words, "details": {"tokens": tokens}}])


def chat(content, **more):
    return reply(
        {
            "id": content,
            "created": len(more),
            "choices": [{"message": {"content": content}}],
            **more,
        }
    )


@pytest.mark.parametrize(
    ("fields", "old", "new", "expected"),
    [
        (GREEDY, text("x"), text("x", seed=1), "SAME"),
        (GREEDY, reply({"answer": "x", "id": "1"}), reply({"answer": "x", "id": "2"}), "SAME"),
        (GREEDY, reply({"answer": "x"}), reply({"answer": "y"}), "DIFFERENT the text"),
        ({"inputs": "a"}, tgi("x"), tgi("y"), "DIFFERENT the text"),
        (GREEDY, text("北\ufffd京"), text("完全不同"), "DIFFERENT the text"),
        ({**GREEDY, "max_tokens": 1}, text("xy"), text(""), "DIFFERENT the text"),
        (GREEDY, Reply(401, b"{}"), Reply(401, b"{}"), "FAILED 401"),
        (GREEDY, text("x"), text("y"), "DIFFERENT the text"),
        ({"inputs": "a"}, text("x"), text("y"), "DIFFERENT the text"),
        ({"inputs": "a"}, text("x"), Reply(200, text("y").body + b"\n"), "SAME status and shape"),
        ({"inputs": "a", "temperature": 0.5}, text("x"), text("y"), "SAME status and shape"),
        (CHAT, chat("x", kv_transfer_params=None), chat("x"), "SAME"),
        (CHAT, chat("x", usage={"total_tokens": 1}), chat("x"), "DIFFERENT the reply lacks"),
        (CHAT, chat("x"), Reply(200, b"data: " + chat("x").body), "DIFFERENT it was one JSON"),
        (GREEDY, text("x"), text("x", "eos_token"), "DIFFERENT the finish"),
        (
            GREEDY,
            text("x"),
            reply({"error": "no", "code": 400}, status=400),
            "DIFFERENT the status",
        ),
        (
            GREEDY,
            text("x"),
            reply({"token": {}}, {"error": "no", "code": 500}),
            "DIFFERENT the status",
        ),
        (GREEDY, text("x"), Reply(0, b"refused"), "FAILED no answer"),
        (GREEDY, reply({"error": "no", "code": 424}), Reply(400, b"{}"), "CORRECTED an error"),
        (GREEDY, Reply(424, b"{}"), text("x"), "CORRECTED a request that failed"),
        ({**GREEDY, "stop_sequences": ["!"]}, text("x!y"), text("x"), "CORRECTED a stop string"),
        ({**GREEDY, "stop_sequences": ["!"]}, text("x!"), text("y"), "DIFFERENT the text"),
        ({**GREEDY, "max_tokens": 1}, text("xy"), text("x"), "CORRECTED max_tokens"),
        (GREEDY, text("Z\ufffd\ufffdrich"), text("Zürich"), "CORRECTED the same tokens"),
        (GREEDY, text("x", "eos_token"), text("x", "stop_sequence"), "CORRECTED the finish"),
        (
            {"inputs": ["a"]},
            reply([[0.6, 0.8]]),
            reply([[0.601, 0.799]]),
            "SAME status, shape and sc",
        ),
        ({"inputs": ["a"]}, reply([[0.6, 0.8]]), reply([[0.8, 0.6]]), "DIFFERENT the embeddings"),
    ],
)
def test_verdicts(fields, old, new, expected):
    verdict = compare.compare(fields, old, new, lambda: False)
    assert f"{verdict.outcome.name} {verdict.cause}".startswith(expected)


@pytest.mark.parametrize(
    ("second_best", "first_logprob", "is_tie"),
    [
        (("c", -1.1), -0.1, True),
        (("c", -1.3), -0.1, False),
        (("d", -1.0), -0.1, False),
        (("c", -1.1), -2, False),
    ],
)
def test_near_ties(second_best, first_logprob, is_tie):
    def token(piece, logprob):
        return {"id": ord(piece), "text": piece, "log_prob": logprob}

    tokens = [token("a", -0.1), token("b", -1.0)]
    again = text("ab", tokens=tokens, top_tokens=[tokens[:1], [tokens[1], token(*second_best)]])
    assert ties.is_near_tie(text("acx", tokens=[token("a", first_logprob)]), again, 0.15) == is_tie


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    with new_server(tiny, tmp_path_factory.mktemp("m"), "native", "async", "scripted") as started:
        yield started


def test_a_capture_in_a_folder_or_in_s3(run, server, bucket, tmp_path):
    anthropic = {**CHAT, "anthropic_version": "1"}
    bodies = [
        lmi("Grüße"),
        lmi("Hi", stream=True),
        {"prompt": "Hi", "temperature": 0},
    ]
    bodies += [
        {**body, "stream": s}
        for body in (CHAT, anthropic, {"input": "Hi", "top_k": 1})
        for s in (False, True)
    ]
    lines = [captured(b, post(server, b).body, e) for b in bodies for e in ("JSON", "BASE64")]
    lines += ["{cut off", "", '{"captureData": {"endpointOutput": {}}}', "[1]"]
    (file := tmp_path / "demo" / "12" / "x.jsonl").parent.mkdir(parents=True)
    file.write_text("\r\n".join(lines), encoding="utf-8-sig")
    bucket.put("capture/12/x.jsonl", file.read_bytes())
    bucket.put("capture-old/x.jsonl", b"other")
    for source in (
        file,
        tmp_path / "demo",
        "s3://tenants/capture",
        "s3://tenants/capture/12/x.jsonl",
    ):
        done = run("replay", source, server.url)
        assert done.code == 0 and "      18  status, shape and text\n" in done.out, done.out
        assert "Broken lines, skipped: 3" in done.out and "x.jsonl:19: it is not JSON" in done.out
    file.write_text(
        "\n".join(captured(b, post(server, {**b, "adapters": "b"}).body) for b in bodies)
    )
    assert "       9  the text differs" in run("replay", file, server.url).out
    file.write_text(lines[0], encoding="utf-16")
    assert "is UTF-16" in run("replay", file, server.url).err


def test_it_is_a_batch_runner_too(run, server, tmp_path, monkeypatch):
    bodies = [lmi(f"n{n}", custom_data={"pause": 0.01 * (n % 3)}) for n in range(40)]
    file, answers = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    file.write_text("\n".join(map(json.dumps, [*bodies, lmi("x", top_p=7)])))
    done = run("replay", file, server.url, "--output", answers, "--concurrency", 4)
    assert done.code == 1 and "400: top_p must be" in done.out and "in.jsonl:41" in done.out
    *good, bad = map(json.loads, answers.read_text().splitlines())
    replies = [json.loads(line["captureData"]["endpointOutput"]["data"]) for line in good]
    assert [one["generated_text"] for one in replies] == [f"n{n}" for n in range(40)]
    assert bad["status"] == 400
    assert run("replay", file, f"{server.url}/x", "--against", f"{server.url}/x").code == 1
    assert "is being replayed" in run("replay", file, server.url, "--output", file).err

    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_DEFAULT_REGION"):
        monkeypatch.setenv(name, "test")
    assert run("replay", answers, "demo").code == 0
    assert run("replay", file, "demo", "--against", server.url).code == 0
    assert "      40  the text differs" in run("replay", file, "demo/a", "--against", "demo").out


def test_memory_does_not_grow_with_the_file(tmp_path):
    class Differing:
        def send(self, request):
            yield text("new " * 200).body

    def peak(lines):
        (file := tmp_path / "capture.jsonl").write_text(
            (captured(GREEDY, text("old " * 200).body) + "\n") * lines
        )
        summary, exchanges = Summary(), (line for _, line in Recording(str(file), None))
        tracemalloc.start()
        for result in Replayer(Differing(), None, 0.1).run(exchanges, 2):
            summary.add(result)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert summary.requests == lines and summary.has_failed
        return most

    assert peak(2000) < 2 * peak(200)


def test_the_request_for_alternatives_keeps_the_rest():
    body = {"inputs": "a", "stream": True, "adapters": "x", "parameters": {"max_new_tokens": 3}}
    asked = json.loads(ties.with_alternatives(Exchange("", json.dumps(body).encode())))
    assert asked == {
        "inputs": "a",
        "adapters": "x",
        "max_new_tokens": 3,
        "details": True,
        "top_n_tokens": 5,
    }

"""`slotwise replay`."""

import itertools
import json
import re
import signal
import subprocess
import sys
import threading
import tracemalloc

import pytest

from slotwise.replay import ties
from slotwise.replay.capture import Exchange, Place, Recording
from slotwise.replay.run import Replayer
from slotwise.replay.summary import Summary
from slotwise.replay.verdicts import Outcome
from slotwise.sagemaker.client import connect
from slotwise.sending.send import in_order
from tests.servers.conftest import new_server
from tests.support.client import lmi, post
from tests.support.servers import eventually
from tests.support.targets import answering, as_sagemaker, captured, read_lines, write_lines

GREEDY = {"inputs": "a", "do_sample": False}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0}


def counted(done, outcome):
    """Add up the counts that were printed under an outcome."""
    section = re.search(rf"^{outcome.value}:\n((?: .*\n)+)", done.out, re.MULTILINE)
    return sum(map(int, re.findall(r"^ +(\d+)  ", section[1] if section else "", re.MULTILINE)))


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    with new_server(tiny, tmp_path_factory.mktemp("m"), "native", "async", "scripted") as started:
        yield started


def test_a_capture_in_a_folder_or_in_s3(run, server, bucket, tmp_path):
    anthropic = {**CHAT, "anthropic_version": "1"}
    bodies = [lmi("Grüße"), lmi("Hi", stream=True), {"prompt": "Hi", "temperature": 0}]
    bodies += [
        {**body, "stream": s}
        for body in (CHAT, anthropic, {"input": "Hi", "top_k": 1})
        for s in (False, True)
    ]
    lines = [captured(b, post(server, b).body, e) for b in bodies for e in ("JSON", "BASE64")]
    lines += ["{cut off", "", '{"captureData": {"endpointOutput": {}}}', "[1]"]
    lines += [captured(GREEDY, {}, status=0.5).replace("0.5", "1e999")]
    lines += [captured(GREEDY, {}, content_type=kind) for kind in ("téxt/plain", "a\r\nb: c", 7)]
    (file := tmp_path / "demo" / "12" / "x.jsonl").parent.mkdir(parents=True)
    file.write_text("\r\n".join(lines), encoding="utf-8-sig")
    bucket.put("capture/12/x.jsonl", file.read_bytes())
    bucket.put("capture-old/x.jsonl", b"other")
    in_s3 = ("s3://tenants/capture", "s3://tenants/capture/12/x.jsonl")
    for source in (file, tmp_path / "demo", *in_s3):
        done = run("replay", source, server.url)
        assert (done.code, counted(done, Outcome.SAME)) == (0, 18), done.out
        assert "x.jsonl:19\n" in done.out and done.out.endswith(" 7.\n")
    write_lines(file, [captured(b, post(server, {**b, "adapters": "b"}).body) for b in bodies])
    assert counted(run("replay", file, server.url), Outcome.DIFFERENT) == 9
    file.write_text(lines[0], encoding="utf-16")
    assert "UTF-16" in run("replay", file, server.url).err


def test_recorded_answers_replay_on_an_endpoint(run, server, tmp_path, monkeypatch):
    bodies = [lmi(f"n{n}", custom_data={"pause": 0.01 * (n % 3)}) for n in range(12)]
    file = write_lines(tmp_path / "in.jsonl", [*bodies, lmi("x", top_p=7)])
    answers = tmp_path / "out.jsonl"
    done = run("replay", file, server.url, "--output", answers, "--concurrency", 4)
    assert done.code == 1 and "top_p" in done.out and "in.jsonl:13" in done.out
    *good, bad = read_lines(answers)
    replies = [json.loads(line["captureData"]["endpointOutput"]["data"]) for line in good]
    assert [one["generated_text"] for one in replies] == [f"n{n}" for n in range(12)]
    assert bad["status"] == 400

    as_sagemaker(monkeypatch, server.url)
    assert run("replay", answers, "demo").code == 0
    assert run("replay", file, "demo", "--against", server.url).code == 0
    assert counted(run("replay", file, "demo/a", "--against", "demo"), Outcome.DIFFERENT) == 12


# The scripted engine repeats its prompt. Each token is one byte, so in a stream too, one letter
# that occurs nowhere else can be changed or swapped with another.
ONE, OTHER = "Q", "Z"
PROMPT, TURNS = f"{ONE} {OTHER}", [{"role": "user", "content": f"{ONE} {OTHER}"}]
SCHEMAS = {
    "lmi": {"inputs": PROMPT},
    "completion": {"prompt": PROMPT},
    "chat": {"messages": TURNS},
    "messages": {"messages": TURNS, "anthropic_version": "1", "max_tokens": 9},
    "responses": {"input": PROMPT},
}
SERVED = {
    **{name: (body, "application/json") for name, body in SCHEMAS.items()},
    **{f"{k} stream": ({**v, "stream": True}, "application/json") for k, v in SCHEMAS.items()},
    "prompts": ({"inputs": [ONE, OTHER]}, "application/json"),
    "choices": ({"prompt": [ONE, OTHER]}, "application/json"),
    "lines": (b'{"inputs": "Q"}\n{"prompt": "Z"}\n', "application/jsonlines"),
    "csv": (b"inputs\nQ\nZ\n", "text/csv"),
    "plain": (PROMPT.encode(), "text/plain"),
}


def events(*records):
    return "".join(f"data: {json.dumps(record)}\n\n" for record in records).encode()


def call(index, city):
    function = {"name": "weather", "arguments": json.dumps({"id": city})}
    return {"index": index, "id": "call_1", "type": "function", "function": function}


def tool_use(city):
    return {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {"id": city}}


def function_call(city):
    return {"type": "function_call", "call_id": "call_1", **call(0, city)["function"]}


def argument_delta(index, city):
    delta = {"type": "input_json_delta", "partial_json": json.dumps({"id": city})}
    return {"type": "content_block_delta", "index": index, "delta": delta}


CALLS = [call(0, ONE), call(1, OTHER)]
# In these replies, the two letters are the arguments of two calls, or what a model.py wrote.
WRITTEN = {
    "chat calls": {"choices": [{"index": 0, "message": {"tool_calls": CALLS}}]},
    "chat calls stream": events(*({"choices": [{"delta": {"tool_calls": [c]}}]} for c in CALLS)),
    "messages calls": {"content": [tool_use(ONE), tool_use(OTHER)], "usage": {}},
    "messages calls stream": events(
        {"type": "message_start"}, argument_delta(0, ONE), argument_delta(1, OTHER)
    ),
    "responses calls": {"object": "response", "output": [function_call(ONE), function_call(OTHER)]},
    "responses calls stream": events(
        {"type": "response.created"},
        *({"type": "response.output_item.done", "item": function_call(c)} for c in (ONE, OTHER)),
    ),
    "dynamic batch": [{"generated_text": ONE}, {"generated_text": OTHER}],
    "bedrock": {"body": {"generation": PROMPT}, "metering": {}},
    "formatter": {"answer": ONE, "model": OTHER},
    "formatter stream": b'{"piece": "Q"}\n{"piece": "Z"}\n',
    "formatter text": PROMPT.encode(),
    "labels": [{"label": ONE, "score": 0.9}, {"label": OTHER, "score": 0.1}],
}
NUMBERS = {
    "embeddings": {"object": "list", "data": [{"embedding": [0.25]}, {"embedding": [0.75]}]},
    "rerank": {"usage": {}, "results": [{"relevance_score": 0.25}, {"relevance_score": 0.75}]},
    "scores": [[0.25], [0.75]],
}


def check_each_change(run, file, url, body, content_type, reply, one=ONE, other=OTHER):
    def line(text, **more):
        return captured(body, text.encode(), content_type=content_type, **more)

    assert one in reply and other in reply
    swapped = other.join(part.replace(other, one) for part in reply.split(one))
    changed = [line(reply.replace(one, other)), line(reply.replace(other, one)), line(swapped)]
    changed += [line(reply, status=400), line('{"error": "no", "code": 400}')]
    done = run("replay", write_lines(file, [line(reply), *changed]), url)
    assert done.code == 1 and counted(done, Outcome.SAME), done.out
    with connect(url, None, None) as client:
        results = [Replayer(client, None, 0.15).replay(x) for _, x in Recording(str(file), None)]
    outcomes = [{judged.verdict.outcome for judged in result.judged} for result in results]
    assert outcomes[0] == {Outcome.SAME}
    assert all(Outcome.DIFFERENT in found for found in outcomes[1:]), outcomes


@pytest.mark.parametrize("kind", SERVED)
def test_a_changed_text_order_or_status_fails(run, server, tmp_path, kind):
    body, content_type = SERVED[kind]
    reply = post(server, body, {"Content-Type": content_type}).body.decode()
    check_each_change(run, tmp_path / "c.jsonl", server.url, body, content_type, reply)


@pytest.mark.parametrize("kind", [*WRITTEN, *NUMBERS])
def test_a_changed_argument_value_order_or_status_fails(run, tmp_path, kind):
    reply = {**WRITTEN, **NUMBERS}[kind]
    text = reply.decode() if isinstance(reply, bytes) else json.dumps(reply)
    values = ("0.25", "0.75") if kind in NUMBERS else (ONE, OTHER)
    with answering(lambda _: reply) as target:
        file = tmp_path / "c.jsonl"
        check_each_change(run, file, target.url, {"q": 1}, "application/json", text, *values)


def test_it_fails_if_nothing_was_compared(run, server, tmp_path):
    file, numbers = tmp_path / "c.jsonl", itertools.count()
    sampled, fixed = (captured({"n": n}, {"generated_text": "x"}) for n in (1, 0))
    with answering(lambda b: {"generated_text": str(next(numbers)) if b["n"] else "x"}) as target:
        alone = run("replay", write_lines(file, [sampled] * 3), target.url)
        mixed = run("replay", write_lines(file, [sampled] * 3 + [fixed]), target.url)
    assert (alone.code, counted(alone, Outcome.NOT_COMPARED)) == (1, 3)
    assert (mixed.code, counted(mixed, Outcome.SAME)) == (0, 1) and mixed.out.endswith(" 3.\n")

    assert run("replay", write_lines(file, [GREEDY]), server.url).code == 1
    write_lines(file, [lmi("x", adapters="unknown")])
    both = run("replay", file, server.url, "--against", server.url)
    assert (both.code, counted(both, Outcome.REFUSED), counted(both, Outcome.SAME)) == (1, 1, 0)


def test_a_file_that_exists_is_never_lost(run, server, tmp_path):
    file = write_lines(tmp_path / "in.jsonl", [GREEDY])
    output, report = tmp_path / "out.jsonl", tmp_path / "r.html"
    output.write_text("answers")
    report.write_text("page")
    flags = ["--output", output, "--report", report]
    empty = write_lines(tmp_path / "empty.jsonl", [])
    assert run("replay", empty, server.url, *flags).code == 1
    assert run("replay", file, server.url, "--output", file).code == 1
    assert run("replay", file, server.url, "--output", output, "--report", output).code == 1
    assert (output.read_text(), report.read_text()) == ("answers", "page")
    assert read_lines(file) == [GREEDY]

    assert run("replay", file, server.url, *flags).code == 0
    assert read_lines(output)[0]["status"] == 200 and "<h1" in report.read_text()
    assert [old.read_text() for old in sorted(tmp_path.glob("*.old1"))] == ["answers", "page"]


def test_ctrl_c_keeps_the_earlier_file_and_the_answers_so_far(tmp_path):
    file = write_lines(tmp_path / "in.jsonl", [{"n": n} for n in range(3)])
    output, part, end = tmp_path / "out", tmp_path / "out.part1", threading.Event()
    output.write_text("answers")
    with answering(lambda body: body if body["n"] < 2 else end.wait()) as target:
        command = [sys.executable, "-m", "slotwise", "replay", file, target.url, "--output", output]
        with subprocess.Popen(
            command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
        ) as replay:
            try:
                eventually(lambda: part.exists() and part.read_text().count("\n") == 2)
                replay.send_signal(signal.SIGINT)
                assert replay.wait(30) != 0
            finally:
                end.set()
    assert output.read_text() == "answers" and len(read_lines(part)) == 2


def test_memory_does_not_grow_with_the_file(tmp_path):
    class Differing:
        def send(self, request):
            yield json.dumps({"generated_text": "new " * 200}).encode()

    def peak(lines):
        line = captured(GREEDY, {"generated_text": "old " * 200})
        file = write_lines(tmp_path / "capture.jsonl", [line] * lines)
        summary, exchanges = Summary(), (line for _, line in Recording(str(file), None))
        tracemalloc.start()
        for result in in_order(Replayer(Differing(), None, 0.1).replay, exchanges, 2):
            summary.add(result)
        maximum = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert summary.requests == lines and summary.has_failed
        return maximum

    assert peak(1000) < 2 * peak(100)


def test_the_request_for_scores_keeps_the_rest():
    body = {"inputs": "a", "stream": True, "adapters": "x", "parameters": {"max_new_tokens": 3}}
    exchange = Exchange(Place("", 1), json.dumps(body).encode())
    asked = json.loads(exchange.changed(ties.asking_for_scores(exchange.fields, 5)).body)
    parameters = {"max_new_tokens": 3, "details": True, "top_n_tokens": 5}
    assert asked == {"inputs": "a", "adapters": "x", "parameters": parameters}

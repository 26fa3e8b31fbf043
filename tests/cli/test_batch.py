"""`slotwise batch`."""

import collections
import email.utils
import gzip
import json
import subprocess
import sys
import threading
import types

import pytest

from slotwise.batch import retries
from tests.servers.conftest import new_server
from tests.support.client import lmi
from tests.support.servers import eventually, free_port
from tests.support.targets import answering, as_sagemaker, read_lines, write_lines

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}


def row(n, **changes):
    line = {"custom_id": f"r{n}", "method": "POST", "url": "/v1/completions", "body": {"n": n}}
    return {**line, **changes}


@pytest.fixture
def job(run, tmp_path):
    """Run the command on these lines. The result has the output's rows, in the input's order."""

    def job_(lines, target, *flags):
        if lines is not None:
            write_lines(job_.file, lines)
        done = run("batch", job_.file, target, "--output", job_.output, *flags)
        done.rows = lambda: sorted(read_lines(job_.output), key=lambda one: one["line"])
        return done

    job_.file, job_.output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    return job_


@pytest.fixture
def echo():
    with answering(lambda body: body) as target:
        yield target


@pytest.fixture
def sleeps(monkeypatch):
    """Give the retries a clock that moves only when they sleep."""
    slept = []
    clock = types.SimpleNamespace(sleep=slept.append, monotonic=lambda: sum(slept), time=lambda: 0)
    monkeypatch.setattr(retries, "time", clock)
    return slept


def test_each_schema_on_a_server_and_on_an_endpoint(job, tiny, tmp_path, monkeypatch):
    lines = [
        row(1, url="/v1/chat/completions", body={**CHAT, "model": "a"}),
        row(2, body={"prompt": "Grüße"}),
        lmi("plain"),
        row(4, body={"prompt": "x", "top_p": 7}),
        row(5, url="/v1/messages", body={**CHAT, "max_tokens": 9}),
    ]
    with new_server(tiny, tmp_path / "model", "native", "async", "scripted") as server:
        as_sagemaker(monkeypatch, server.url)
        for target in (server.url, f"{server.url}/v1/", f"{server.url}/invocations", "demo"):
            done = job(lines, target)
            chat, completion, plain, bad, message = rows = done.rows()
            assert [one["custom_id"] for one in rows] == ["r1", "r2", "line-3", "r4", "r5"]
            assert chat["response"]["body"]["choices"][0]["message"]["content"] == "11:Hi"
            assert completion["response"]["body"]["choices"][0]["text"] == "Grüße"
            assert plain["response"]["body"]["generated_text"] == "plain"
            assert (chat["response"]["status_code"], chat["error"]) == (200, None)
            assert (done.code, bad["response"]["status_code"]) == (1, 400)
            assert "top_p" in bad["error"]["message"]
            if target.endswith(("invocations", "demo")):  # it would be answered as a chat
                assert message["response"] is None and "url" in message["error"]["message"]
            else:
                assert message["response"]["body"]["content"][0]["text"] == "Hi"
            job.output.unlink()


def test_a_job_of_2000_rows_loses_none_to_a_crash_of_the_engine(job, tiny, tmp_path):
    lines = [lmi(f"row {n}", 16) for n in range(2000)]
    lines[56] = lmi("row 56", 16, custom_data={"die_at": 3, "once": True})
    with new_server(tiny, tmp_path / "model", "native", "async", "scripted") as server:
        done = job(lines, server.url)
        assert done.code == 0 and server.log.count("the engine was restarted") == 1
    texts = [one["response"]["body"]["generated_text"] for one in done.rows()]
    assert texts == [f"row {n}" for n in range(2000)]


def test_after_sigkill_only_the_missing_rows_are_sent(job):
    write_lines(job.file, map(row, range(60)))
    held, end = (3, 20, 21, 40), threading.Event()
    with answering(lambda body: body if body["n"] not in held else end.wait()) as first:
        command = [sys.executable, "-m", "slotwise", "batch", job.file, first.url]
        with subprocess.Popen([*command, "--output", job.output, "--concurrency", "4"]) as killed:
            try:
                eventually(lambda: len(first.seen) == 41)
                eventually(lambda: job.output.read_text().count("\n") == 37)
                assert "another job" in job(None, first.url).err
            finally:
                killed.kill()
                end.set()
    with answering(lambda body: body) as second:
        done = job(None, second.url)
        assert job(None, second.url).code == done.code == 0
    assert sorted(body["n"] for _, body in second.seen) == [*held, *range(41, 60)]
    answers = [(one["custom_id"], one["response"]["body"]) for one in done.rows()]
    assert answers == [(f"r{n}", {"n": n}) for n in range(60)]


@pytest.mark.parametrize(("kept", "sent"), [(1, 1), (20, 1), (70, 1), (-2, 1), (-1, 0)])
def test_a_torn_last_line_is_mended(job, echo, kept, sent):
    whole = job(map(row, range(3)), echo.url).rows()
    *lines, last = job.output.read_bytes().splitlines(keepends=True)
    job.output.write_bytes(b"".join(lines) + last[:kept])
    done = job(None, echo.url)
    assert (done.code, done.rows(), len(echo.seen)) == (0, whole, 3 + sent)
    assert job.output.read_bytes().endswith(b"}\n")


def test_an_output_that_is_not_this_inputs_is_refused_and_kept(job, run, echo):
    job([row(0), row(1)], echo.url)
    own = job.output.read_bytes()
    job.output.unlink()
    job([row(0), row(1, body={"n": 2})], echo.url)
    other = job.output.read_bytes()
    echo.seen.clear()
    for content in (other, other[:60], own + other, own + own, b"notes", b"{\n" + own, b"[1]\n"):
        job.output.write_bytes(content)
        done = job([row(0), row(1)], echo.url)
        assert (done.code, job.output.read_bytes()) == (1, content) and "--output" in done.err
    assert run("batch", job.file, echo.url, "--output", job.file).code == 1
    assert read_lines(job.file) == [row(0), row(1)] and not echo.seen


def test_a_bad_row_fails_alone(job):
    unsent = [b"{cut", b"[1]", b'{"a": "\xe9"}', row(0), row(1, custom_id=None), {"stream": True}]
    unsent += [row(2, method="GET"), row(3, body="text"), row(4, headers={}), row(5, url=[])]
    unsent += [row(6, url="/adapters"), row(7, url="v1/completions"), {"custom_id": "r8"}]
    replies = {
        10: (400, {"error": {"message": "no"}}, {}),
        11: (500, b"<html>", {}),
        12: {"error": "it failed after its status was sent", "code": 424},
        13: b"\xff",
        14: b"[NaN]",
    }
    with answering(lambda body: replies.get(body["n"], body)) as target:
        done = job([row(0), *unsent, *map(row, range(10, 16))], target.url)
        assert job(None, target.url).code == done.code == 1
    assert sorted(body["n"] for _, body in target.seen) == [0, *range(10, 16)]
    first, *refused = done.rows()[:-6]
    *failed, text, last = done.rows()[-6:]
    assert len(refused) == len(unsent) and all(x["error"] and not x["response"] for x in refused)
    assert [one["custom_id"] for one in done.rows()].count("r0") == 1
    assert [x["response"]["status_code"] for x in failed if x["error"]] == [400, 500, 200, 200]
    bodies = [one["response"]["body"] for one in (first, text, last) if not one["error"]]
    assert bodies == [{"n": 0}, "[NaN]", {"n": 15}]


def test_a_row_that_is_deleted_from_the_output_is_sent_again(job, echo):
    whole = job(map(row, range(3)), echo.url).rows()
    write_lines(job.output, whole[::2])
    assert job(None, echo.url).rows() == whole and echo.seen[3:] == [("/v1/completions", {"n": 1})]


def test_it_backs_off_and_honours_retry_after(job, sleeps):
    date = email.utils.formatdate(90, usegmt=True)
    replies = [(503, {}, {}), None, (429, {}, {"Retry-After": "soon"})]
    replies += [(429, {}, {"Retry-After": "45"}), (503, {}, {"Retry-After": date}), {"n": 0}]
    with answering(lambda _: replies.pop(0)) as target:
        done = job([row(0)], target.url)
    assert done.code == 0 and [one["response"]["body"] for one in done.rows()] == [{"n": 0}]
    assert 0 < sleeps[0] <= sleeps[1] <= sleeps[2] <= 2 and sleeps[3:] == [45, 90]


def test_it_backs_off_when_sagemaker_or_its_container_is_busy(job, sleeps, monkeypatch):
    def error(status, kind, **body):
        return status, body, {"x-amzn-ErrorType": kind}

    replies = [error(400, "ThrottlingException"), error(503, "ServiceUnavailable")]
    replies += [error(424, "ModelError", OriginalStatusCode=429, OriginalMessage="full"), {"n": 0}]
    replies += [error(424, "ModelError", OriginalStatusCode=400, OriginalMessage="no")]
    with answering(lambda _: replies.pop(0)) as sagemaker:
        as_sagemaker(monkeypatch, sagemaker.url)
        done = job([row(0), row(1)], "demo", "--concurrency", 1)
    responses = [{"status_code": 200, "body": {"n": 0}}, {"status_code": 400, "body": "no"}]
    assert [one["response"] for one in done.rows()] == responses and len(sleeps) == 3
    assert {path for path, _ in sagemaker.seen} == {"/endpoints/demo/invocations"}


@pytest.mark.parametrize("failure", [(503, {}, {}), (401, {}, {}), None])
def test_an_outage_stops_the_job_and_fails_no_row(job, echo, sleeps, failure):
    with answering(lambda body: body if body["n"] < 5 else failure) as target:
        stopped = job(map(row, range(50)), target.url, "--concurrency", 1, "--retry-seconds", 5)
    assert (stopped.code, len(stopped.rows())) == (1, 5) and "45" in stopped.err
    assert max(body["n"] for _, body in target.seen) == 6
    assert job(None, echo.url).code == 0 and len(echo.seen) == 45


def test_a_row_that_is_never_served_holds_up_no_other(job, sleeps):
    with answering(lambda body: body if body["n"] != 1 else (503, {}, {})) as target:
        done = job(map(row, range(9)), target.url, "--concurrency", 1, "--retry-seconds", 5)
    assert (done.code, len(done.rows())) == (1, 8)
    assert collections.Counter(body["n"] for _, body in target.seen)[1] > 1


def test_a_target_that_never_replied_is_not_waited_for(job, sleeps):
    down = f"http://127.0.0.1:{free_port()}"
    done = job(map(row, range(20)), down, "--concurrency", 1)
    assert (done.code, done.rows(), sleeps) == (1, [], []) and down in done.err


def test_an_input_that_changes_meanwhile_stops_the_job(job):
    with answering(lambda _: write_lines(job.file, map(row, range(5, 50))).name) as target:
        done = job(map(row, range(5)), target.url, "--concurrency", 1)
    assert (done.code, len(target.seen)) == (1, 1) and "changed" in done.err


BODIES = [{"prompt": "é\u2028\x85日本"}, {"seed": 12345678901234567890123}]
SAVED = [json.dumps(row(n, custom_id=n, body=b), ensure_ascii=False) for n, b in enumerate(BODIES)]


@pytest.mark.parametrize("form", ["{}\n{}", "\ufeff{}\r\n\ufeff{}\r\n", "\n {} \n\t\n{}\n\n"])
def test_files_as_users_save_them(job, echo, form):
    job.file.write_bytes(form.format(*SAVED).encode())
    answers = [(one["custom_id"], one["response"]["body"]) for one in job(None, echo.url).rows()]
    assert answers == list(enumerate(BODIES))


@pytest.mark.parametrize(
    "content",
    [
        SAVED[0].encode("utf-16"),
        gzip.compress(SAVED[0].encode(), mtime=0),
        f"[\n{SAVED[0]},\n{SAVED[1]}\n]".encode(),
        json.dumps(row(0), indent=2).encode(),
        b"\n",
    ],
    ids=["utf-16", "gzip", "array", "indented", "empty"],
)
def test_a_file_of_another_kind_is_refused_whole(job, echo, content):
    job.file.write_bytes(content)
    done = job(None, echo.url)
    assert done.code == 1 and "in.jsonl" in done.err and not (echo.seen or job.output.exists())

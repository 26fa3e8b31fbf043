"""Batch Transform's bodies: JSON Lines and CSV."""

import gzip
import json

import pytest

from tests.support.client import lmi
from tests.support.local import until

LINES, CSV = {"Content-Type": "application/jsonlines"}, {"Content-Type": "text/csv"}
ONE, TWO = '{"inputs": "é\u2028"}', '{"inputs": "b", "stream": true}'


def lines(*bodies):
    return "".join(json.dumps(body) + "\n" for body in bodies).encode()


@pytest.mark.parametrize(
    ("body", "charset"),
    [
        (f"{ONE}\n{TWO}".encode(), ""),
        (f"\n{ONE}\r\n \r\n{TWO}\r\n\r\n".encode("utf-8-sig"), ""),
        (f"{ONE}\r{TWO}\r".encode("utf-16"), "; charset=utf-16"),
    ],
)
@pytest.mark.parametrize("mode", ["rolling", "async"])
async def test_each_line_gets_one_line(local, mode, body, charset):
    async with local(mode) as service:
        answer = await service.ask(body, {"Content-Type": f"application/jsonlines{charset}"})
    assert answer.headers["content-type"] == "application/jsonlines"
    assert answer.body == '{"generated_text": "é\\u2028"}\n{"generated_text": "b"}\n'.encode()


async def test_lines_run_together_keep_their_order_and_fail_alone(local, tiny):
    slow = lmi("slow", custom_data={"pause": 0.02})
    body = lines(slow, lmi("x", top_p=5, request_id="r"), lmi("y", adapter_id="a"))
    body += b'{"broken\n{"inputs": "\xff"}\n' + lines({"prompt": "z"})
    async with local(adapters={"a": tiny.a}) as service:
        records = (await service.ask(body, LINES)).records
        assert service.engine.most_running > 1
    assert [record.get("generated_text") for record in records[:3]] == ["slow", None, "11:y"]
    assert (records[1]["code"], records[1]["request_id"]) == (400, "r")
    assert "JSON is broken" in records[3]["error"] and "utf-8" in records[4]["error"]
    assert records[5]["choices"][0]["text"] == "z"


@pytest.mark.parametrize("options", [{"tenant_max_pending": 3}, {"max_pending_requests": 4}, {}])
async def test_more_lines_than_may_be_pending_are_all_served(local, options):
    async with local(**options) as service:
        answer = await service.ask(lines(*({"inputs": str(n)} for n in range(300))), LINES)
    assert [record["generated_text"] for record in answer.records] == list(map(str, range(300)))


async def test_the_lines_end_with_their_body(local):
    hanging = lmi("x", custom_data={"hang_at": 0})
    async with local(enable_abort="true") as service:
        _, answer = service.start(lines(*[hanging] * 99), {**LINES, "X-Request-Id": "job"})
        await until(lambda: service.engine.running)
        await service.ask({"abort": "job"})
        assert (await answer).status == 499
        await until(lambda: not service.metric("slotwise_pending_requests"))
        assert not service.engine.running


async def test_a_lone_bad_line_is_like_any_other(local):
    async with local() as service:
        answer = await service.ask(lines({"inputs": ""}), LINES)
    assert (answer.status, answer.json["code"]) == (200, 400)


@pytest.mark.parametrize(
    "text",
    [
        'Inputs\n"a, b"\nc\n',
        'id, inputs \r\n1,"a, b"\r\n,\r\n\r\n2,c,\r\n  \r\n',
        "sep=;\nid;inputs\n1;a, b\n;\n2;c",
        'My prompts\n\n"INPUTS"\tid\na, b\t1\n\t\nc\t2\n',
        'id, inputs\n1, "a, b"\n2, c\n',
    ],
)
async def test_a_csv_as_spreadsheets_save_it(local, text):
    async with local() as service:
        answer = await service.ask(text.encode("utf-8-sig"), CSV)
    assert answer.json == [{"generated_text": "a, b"}, {"generated_text": "c"}]


@pytest.mark.parametrize(
    ("body", "headers", "status", "message"),
    [
        (b"inputs\na, b\n", CSV, 400, "line 2 of the CSV has more cells"),
        (b"id,inputs\n1,a\n2,\n", CSV, 400, "line 3 of the CSV has nothing"),
        (b'inputs\n"Never mind\nsecond\nthird', CSV, 400, "line 2 of the CSV is broken"),
        (b"first\nsecond\nContext\nthird", CSV, 400, "line 3 of the CSV looks like its header"),
        (f"{ONE}\n{TWO}".encode("utf-16"), LINES, 400, "name the charset in Content-Type"),
        (b"a", {"Content-Type": "text/plain; charset=punycode"}, 415, "punycode"),
        (gzip.compress(b'{"inputs": "a"}\n' * 99), LINES, 415, "gzip"),
        (lines({"inputs": "a"}, {"inputs": "b"}), {}, 400, "Content-Type: application/jsonlines"),
        (b"1\n" * 300_000, LINES, 400, "more than 262144 lines"),
    ],
    ids=range(9),
)
async def test_a_body_that_cannot_be_read_names_the_cause(local, body, headers, status, message):
    async with local() as service:
        answer = await service.ask(body, headers)
    assert answer.status == status and message in answer.error

"""The LMI schema in each mode. The expected bytes follow replies recorded from DJL's handlers."""

import pytest

from tests.support.client import lmi

A = '{"id": 97, "text": "a", "log_prob": -0.5}'
B = '{"id": 98, "text": "b", "log_prob": -0.5}'
TGI_A, TGI_B = (token.replace("log_prob", "logprob") for token in (A, B))
ENDED = '"finish_reason": "length", "generated_tokens": 2'
DETAILS = {"details": True}

SHAPES = [
    ("rolling", {}, {}, "application/json", '{"generated_text": "ab"}'),
    ("rolling", {}, {"return_full_text": True}, "application/json", '{"generated_text": "abcab"}'),
    (
        "rolling",
        {},
        DETAILS,
        "application/json",
        f'{{"generated_text": "ab", "details": {{{ENDED}, "inputs": "abc", '
        f'"tokens": [{A}, {B}]}}}}',
    ),
    (
        "rolling",
        {},
        {"stream": True},
        "application/jsonlines",
        f'{{"token": {A}}}\n{{"token": {B}, "generated_text": "ab"}}\n',
    ),
    (
        "rolling",
        {},
        {**DETAILS, "output_formatter": "sse"},
        "text/event-stream",
        f'data: {{"token": {A}}}\n\ndata: {{"token": {B}, "generated_text": "ab", '
        f'"details": {{{ENDED}, "inputs": "abc"}}}}\n\n',
    ),
    (
        "rolling",
        {"output_formatter": "jsonlines"},
        {},
        "application/jsonlines",
        f'{{"token": {A}}}\n{{"token": {B}, "generated_text": "ab"}}\n',
    ),
    (
        "rolling",
        {"tgi_compat": "true"},
        {"details": False},
        "application/json",
        '[{"generated_text": "ab"}]',
    ),
    (
        "rolling",
        {"tgi_compat": "true"},
        {"stream": True},
        "text/event-stream",
        f'data: {{"token": {TGI_A}}}\n\ndata: {{"token": {TGI_B}, "generated_text": "ab", '
        f'"details": {{{ENDED}, "inputs": "abc"}}}}\n\n',
    ),
    ("async", {"tgi_compat": "true"}, {}, "application/json", '{"generated_text": "ab"}\n'),
    (
        "async",
        {},
        DETAILS,
        "application/json",
        f'{{"generated_text": "ab", "details": {{{ENDED}, "seed": null, "prefill": [], '
        f'"tokens": [{TGI_A}, {TGI_B}]}}}}\n',
    ),
    (
        "async",
        {},
        {**DETAILS, "stream": True},
        "application/jsonlines",
        f'{{"index": 0, "token": {TGI_A}, "generated_text": null, "details": null}}\n'
        f'{{"index": 0, "token": {TGI_B}, "generated_text": "ab", '
        f'"details": {{{ENDED}, "seed": null, "input_length": 4}}}}\n',
    ),
    ("dynamic", {}, {"stream": True}, "application/json", '[{"generated_text": "abcab"}]'),
]


@pytest.mark.parametrize(("mode", "options", "parameters", "content_type", "body"), SHAPES)
async def test_reply_shapes(local, mode, options, parameters, content_type, body):
    async with local(mode, **options) as service:
        answer = await service.ask(
            {"inputs": "abc", "parameters": {"max_new_tokens": 2, **parameters}}
        )
    assert (answer.headers["content-type"], answer.body.decode()) == (content_type, body)


@pytest.mark.parametrize(
    ("mode", "parameters", "temperature", "most"),
    [
        ("rolling", {}, 0, 30),
        ("rolling", {"top_p": 0.5}, 0, 30),
        ("rolling", {"temperature": 0.7}, 0.7, 30),
        ("rolling", {"do_sample": True}, 1, 30),
        ("rolling", {"do_sample": False, "temperature": 0.7}, 0, 30),
        ("async", {}, 0.6, 30),
        ("async", {"do_sample": "false", "max_new_tokens": None}, 0, 30),
        ("dynamic", {"pad_token_id": 0}, 0, 20),
        ("dynamic", {"max_length": 100}, 0, 96),
        ("rolling", {"max_new_tokens": 10_000}, 0, 508),
    ],
)
async def test_each_modes_defaults(local, mode, parameters, temperature, most):
    async with local(mode) as service:
        service.service.info.generation_config["temperature"] = 0.6
        await service.ask({"inputs": "abc", "parameters": parameters})
        (request,) = service.engine.sequences
    assert (request.sampling.temperature, request.max_tokens) == (temperature, most)


@pytest.mark.parametrize(("mode", "prefill"), [("rolling", [256, 104, 105]), ("async", [104, 105])])
async def test_prefill_and_top_tokens(local, mode, prefill):
    async with local(mode) as service:
        answer = await service.ask(lmi("hi", 2, decoder_input_details=True, top_n_tokens=2))
    details = answer.final["details"]
    assert [token["id"] for token in details["prefill"]] == prefill
    assert [[token["text"] for token in top] for top in details["top_tokens"]] == [
        ["h", "i"],
        ["i", "j"],
    ]


async def test_n_and_best_of(local):
    def scores(answer):
        details = answer.final["details"]
        return [
            one["tokens"][0]["log_prob"] for one in (details, *details.get("best_of_sequences", ()))
        ]

    async with local() as service:  # the scripted engine scores by the seed, modulo 5
        ask = {"do_sample": True, "seed": 3}
        assert scores(await service.ask(lmi("hi", n=3, details=False, **ask))) == [-3.5, -4.5, -0.5]
        assert scores(await service.ask(lmi("hi", best_of=3, **ask))) == [-0.5, -3.5, -4.5]
        assert scores(await service.ask(lmi("hi", best_of=3, n=1, **ask))) == [-0.5]
        stream = await service.ask(lmi(["x", "yz"], stream=True, n=2))
        keys = [request.key for request in service.engine.sequences]
    finals = {
        record["index"]: record["generated_text"]
        for record in stream.records
        if "generated_text" in record
    }
    assert finals == {0: "x", 1: "x", 2: "yz", 3: "yz"} and len(set(keys)) == len(keys)


@pytest.mark.parametrize(
    ("options", "headers", "content_type"),
    [
        ({}, {"Accept": "text/event-stream"}, "text/event-stream"),
        ({}, {"X-Amzn-SageMaker-Accept": "text/event-stream"}, "text/event-stream"),
        ({}, {"User-Agent": "AsyncOpenAI/Python 3.76.1"}, "text/event-stream"),
        ({}, {"User-Agent": "curl/8"}, "application/jsonlines"),
        ({"stream_format": "sse"}, {}, "text/event-stream"),
        ({"stream_format": "jsonlines"}, {"Accept": "text/event-stream"}, "application/jsonlines"),
    ],
)
async def test_framing(local, options, headers, content_type):
    async with local("async", **options) as service:
        answer = await service.ask(lmi("hi", stream=True), headers)
    assert answer.headers["content-type"] == content_type and answer.text == "hi"


@pytest.mark.parametrize(
    ("body", "content_type"),
    [
        ("grüß".encode(), "text/plain"),
        ("grüß".encode("latin-1"), "text/plain; charset=ISO-8859-1"),
        ('{"inputs": "grüß"}'.encode("utf-16"), "application/json; charset=utf-16"),
        ('{"inputs": "grüß"}'.encode("latin-1"), "application/json; charset=latin1"),
        ("inputs\ngrüß".encode("cp1252"), 'text/csv; charset="windows-1252"'),
        ('{"inputs": "grüß"}'.encode(), ""),
        ("id,inputs\r\n1,grüß\r\n".encode("utf-8-sig"), "text/csv"),
    ],
)
async def test_content_types(local, body, content_type):
    async with local() as service:
        assert (await service.ask(body, {"Content-Type": content_type})).text == "grüß"


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16"])
@pytest.mark.parametrize("content_type", ["application/json", "text/plain", "text/csv"])
async def test_a_charset_is_never_guessed(local, content_type, encoding):
    body = '{"inputs": "grüß"}'.encode(encoding)
    async with local() as service:
        answer = await service.ask(body, {"Content-Type": content_type})
    assert answer.status == 400 and "name the charset in Content-Type" in answer.error

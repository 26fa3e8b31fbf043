"""Tools and reasoning in the three chat APIs, on the scripted engine with a real tokenizer."""

import json

import jsonschema
import pytest
from hypothesis import strategies as st

from slotwise.protocol.engine import ParsedCall, ParsedChat
from tests.support import agents, models
from tests.support.agents import BODIES, ROUTES, turn, written
from tests.support.properties import for_all
from tests.support.scripted import ScriptedEngine

APIS = pytest.mark.parametrize("api", list(BODIES))
TEXTS = st.text('ab "\\{}ü日\n', max_size=6)
ARGUMENTS = st.dictionaries(TEXTS, TEXTS | st.lists(st.integers(), max_size=2), max_size=2)
STEPS = st.lists(st.integers(0, 4), max_size=4).map(lambda sizes: [*sizes, 1])


@pytest.fixture
def serve(local, tiny):
    def open_(**options):
        options = {
            "response_template": json.dumps(agents.FULL_TEMPLATE),
            "stream_tool_calls": "true",
            **options,
        }
        engine = ScriptedEngine(tiny.base, models.byte_tokenizer())
        return local("async", engine, **options)

    return open_


async def both_ways(service, api, said, steps=(1,), **fields):
    body = {**BODIES[api], **fields, "custom_data": {"say": said, "steps": steps}}
    whole, stream = [
        await service.ask({**body, "stream": streams}, route=ROUTES[api])
        for streams in (False, True)
    ]
    assert turn(api, stream) == turn(api, whole)
    return turn(api, whole), stream


@APIS
async def test_a_stream_folds_to_the_whole_reply(serve, api):
    async def check(case):
        reasoning, text, calls, compact, steps, limit = case
        style = {"separators": (",", ":"), "ensure_ascii": False} if compact else {}
        said = f"<think>{reasoning}</think>{text}" + "\n".join(written(c, **style) for c in calls)
        await both_ways(service, api, said, steps, max_tokens=limit)
        read, _ = await both_ways(service, api, said, steps)
        if read.finish not in ("length", "incomplete", "max_tokens"):
            assert (read.reasoning, read.text) == (reasoning.strip(), text.strip())
            assert [json.loads(arguments) for _, arguments in read.calls] == calls

    calls = st.lists(ARGUMENTS, max_size=2)
    async with serve() as service:
        cases = st.tuples(TEXTS, TEXTS, calls, st.booleans(), STEPS, st.integers(1, 90))
        await for_all(cases, check, examples=60)


async def test_a_stream_of_plain_text_folds_to_the_whole_reply(local):
    """The LMI schema has the same test in tests/text."""

    async def check(case):
        text, steps, limit = case
        body = {"prompt": text + "a", "max_tokens": limit, "custom_data": {"steps": steps}}
        whole, stream = [await plain.ask({**body, "stream": s}) for s in (False, True)]
        (choice,), chunks = whole.json["choices"], [r["choices"][0] for r in stream.records]
        assert "".join(chunk["text"] for chunk in chunks) == choice["text"]
        assert chunks[-1]["finish_reason"] == choice["finish_reason"]
        header = {"X-Amzn-SageMaker-Forwarded-Api": "InvokeEndpointWithResponseStream"}
        whole, stream = await bedrock.ask(body), await bedrock.ask(body, header)
        pieces = [record["body"]["generation"] for record in stream.records]
        assert body["prompt"] + "".join(pieces) == whole.json["body"]["generation"]

    async with local("async") as plain, local("async", bedrock_compat="true") as bedrock:
        await for_all(st.tuples(TEXTS, STEPS, st.integers(1, 20)), check, examples=60)


@APIS
async def test_arguments_come_as_they_are_made(serve, api):
    async with serve() as service:
        read, stream = await both_ways(service, api, "Wait." + written({"city": "Oslo"}))
    finish = {"chat": "tool_calls", "responses": "completed", "anthropic": "tool_use"}[api]
    assert read == ("", "Wait.", [("weather", '{"city": "Oslo"}')], finish)
    assert all(f':"{char}"'.encode() in stream.body for char in "Oslo")


async def test_chat_completions_keep_whole_calls_unless_told_otherwise(serve):
    async with serve(stream_tool_calls="false") as service:
        read, stream = await both_ways(service, "chat", written({"city": "Oslo"}) * 2)
    assert read.calls == [("weather", '{"city": "Oslo"}')] * 2
    assert ["tool_calls" in r["choices"][0]["delta"] for r in stream.records][:-1].count(True) == 0


@APIS
async def test_a_forced_tool_is_a_constraint_and_needs_no_parser(serve, api):
    calls = [{"name": "weather", "arguments": {"city": city}} for city in ("Oslo", "Bern")]
    async with serve(response_template="") as service:
        named, _ = await both_ways(service, api, '{"city": "Bern"}', tool_choice=agents.NAMED[api])
        required, _ = await both_ways(
            service, api, json.dumps(calls), tool_choice=agents.REQUIRED[api]
        )
        auto = await service.ask(BODIES[api], route=ROUTES[api])
        first, last = (service.engine.sequences[at].constraint.value for at in (0, -1))
    assert named.calls == [("weather", '{"city": "Bern"}')] and first == agents.SCHEMA
    assert required.calls == [("weather", json.dumps(call["arguments"])) for call in calls]
    valid = jsonschema.Draft202012Validator(last).is_valid
    assert valid(calls) and not valid([]) and not valid([{"name": "weather", "arguments": {}}])
    assert auto.status == 400 and "option.response_template" in auto.error


async def test_references_in_a_required_tools_schema_still_hold(serve):
    properties = {"$ref": {"type": "integer"}, "at": {"$ref": "#/$defs/City"}}
    schema = {"properties": properties, "$defs": {"City": {"enum": ["Oslo"]}}}
    tools = [{"type": "function", "name": "go", "parameters": schema}]
    fields = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    async with serve() as service:
        await service.ask({"input": "Go", **fields})
        valid = jsonschema.Draft202012Validator(
            service.engine.sequences[0].constraint.value
        ).is_valid
    good, bad = ({"name": "go", "arguments": {"at": at, "$ref": 1}} for at in ("Oslo", "Rome"))
    assert valid([good]) and not valid([bad]) and not valid([good, good])


@APIS
async def test_a_call_that_is_not_json_stays_text(serve, api):
    async with serve() as service:
        read, _ = await both_ways(service, api, "So.<tool_call>oops</tool_call> Sorry.")
    assert (read.text, read.calls) == ("So.oops Sorry.", [])


async def test_a_call_in_another_format_comes_whole_with_its_types(serve, tmp_path):
    calls = {
        "open_pattern": r"<tool_call>(?P<name>\w+)\n",
        "close": "</tool_call>",
        "repeats": True,
        "content": "kv-lines",
        "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
    }
    template = {"start_anchor": "assistant:", "fields": {"tool_calls": calls, "content": {}}}
    tools = [{"name": "add", "input_schema": {"properties": {"x": {"type": "integer"}}}}]
    (tmp_path / "reply.json").write_text(json.dumps(template), encoding="utf-8-sig")
    async with serve(response_template=tmp_path / "reply.json") as service:
        read, _ = await both_ways(
            service, "anthropic", "<tool_call>add\nx: 2</tool_call>", tools=tools
        )
    assert read.calls == [("add", '{"x": 2}')]


@pytest.mark.parametrize(
    ("streamed", "expected"), [('{"a":1', '{"a":1}'), ('{"a"', '{"a": 1}'), ('{"b":', None)]
)
async def test_the_last_parse_completes_what_a_parser_streamed(local, tiny, streamed, expected):
    class Parser:
        def feed(self, text, token_ids, is_last):
            return ParsedChat("", "", [ParsedCall(None, "f", streamed)] if text == "x" else [])

        def whole(self, text, token_ids):
            return ParsedChat("", "", [ParsedCall(None, "f", '{"a": 1}')])

    def add_parser(chat, rendered):
        rendered.new_parser, rendered.finds_calls = Parser, True

    engine = ScriptedEngine(tiny.base)
    engine.info.add_parser = add_parser
    async with local("async", engine) as service:
        answer = await service.ask({**BODIES["responses"], "custom_data": {"say": "xy"}})
    if expected:
        assert turn("responses", answer).calls == [("f", expected)]
    else:
        assert answer.status == 500 and "streamed other arguments" in answer.error


@pytest.mark.parametrize(
    ("api", "fields", "words"),
    [
        ("chat", {"tool_choice": {"function": {"name": "x"}}}, "not among the tools"),
        ("chat", {"response_format": {"type": "json_object"}}, "from choosing a tool"),
        ("chat", {"tools": [{"type": "custom"}]}, "only function tools"),
        ("responses", {"tools": [{"type": "web_search"}]}, "no hosted ones"),
        ("responses", {"previous_response_id": "r"}, "previous_response_id is refused"),
        ("responses", {"background": True}, "background is refused"),
        ("responses", {"input": [{"type": "item_reference"}]}, "input[0] has the type"),
        ("anthropic", {"tools": [{"type": "bash_20250124"}]}, "no hosted ones"),
        ("anthropic", {"tools": None, "tool_choice": {"type": "any"}}, "tool_choice needs tools"),
    ],
)
async def test_refusals_name_their_cause(serve, api, fields, words):
    async with serve() as service:
        answer = await service.ask({**BODIES[api], **fields}, route=ROUTES[api])
    assert answer.status == 400 and words in answer.error


async def test_nothing_after_a_broken_call_is_lost(serve):
    said = '<tool_call>{"name": "w", "arguments": {"a": oops}}</tool_call>' + written({}) + "Done."
    async with serve() as service:
        read, _ = await both_ways(service, "responses", said)
    assert read.calls == [("w", '{"a": oops}')] and read.text.endswith(written({}) + "Done.")

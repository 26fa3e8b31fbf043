"""Tools and reasoning in the three chat APIs, on the scripted engine with a real tokenizer."""

import json

import jsonschema
import pytest
from hypothesis import strategies as st
from openai.types.responses import Response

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
    def open_(context_length=512, **options):
        options = {"response_template": json.dumps(agents.FULL_TEMPLATE), **options}
        engine = ScriptedEngine(tiny.base, models.byte_tokenizer())
        engine.amend(context_length=context_length)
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
    assert (read.text, read.calls) == ("So.<tool_call>oops</tool_call> Sorry.", [])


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
    ("api", "fields", "words"),
    [
        ("chat", {"tool_choice": {"function": {"name": "x"}}}, "not among the tools"),
        ("chat", {"response_format": {"type": "json_object"}}, "from choosing a tool"),
        ("chat", {"tools": [{"type": "custom"}]}, "it may be function"),
        ("responses", {"tools": [{"type": "web_search"}], "tool_choice": "required"}, "hosted"),
        ("responses", {"previous_response_id": "r"}, "previous_response_id is refused"),
        ("responses", {"background": True}, "background is refused"),
        ("responses", {"input": [{"type": "item_reference"}]}, "input[0] has the type"),
        ("anthropic", {"tools": [{"type": "bash_20250124"}]}, "bash_20250124"),
        ("anthropic", {"tools": None, "tool_choice": {"type": "any"}}, "tool_choice needs tools"),
    ],
)
async def test_refusals_name_their_cause(serve, api, fields, words):
    async with serve() as service:
        answer = await service.ask({**BODIES[api], **fields}, route=ROUTES[api])
    assert answer.status == 400 and words in answer.error


@APIS
async def test_a_broken_call_is_text_and_a_stream_that_began_it_fails(serve, api):
    broken = '<tool_call>{"name": "weather", "arguments": {"a": oops}}</tool_call>'
    body = {**BODIES[api], "custom_data": {"say": broken + written({}) + "Done."}}
    async with serve() as service:
        whole = turn(api, await service.ask(body, route=ROUTES[api]))
        stream = await service.ask({**body, "stream": True}, route=ROUTES[api])
    assert whole.calls == [("weather", "{}")] and whole.text == broken + "Done."
    assert b'"error"' in stream.body


MARKERS = st.lists(
    st.sampled_from(["</tool_call>", "<tool_call>", "<think>", "</think>", "Q:", "a", " ", '"']),
    max_size=4,
).map("".join)


@APIS
async def test_markers_inside_a_calls_strings_stay_in_the_call(serve, api):
    async def check(case):
        value, steps = case
        read, _ = await both_ways(service, api, written({"city": value}), steps)
        assert [json.loads(arguments) for _, arguments in read.calls] == [{"city": value}]

    async with serve() as service:
        await for_all(st.tuples(MARKERS, STEPS), check, examples=40)


@APIS
async def test_stop_strings_apply_to_the_answer_alone(serve, api):
    async with serve() as service:
        said = "<think>The Q: is easy</think>Four Q: more"
        read, _ = await both_ways(service, api, said, stop=["Q:"])
    assert (read.reasoning, read.text.strip()) == ("The Q: is easy", "Four")


@APIS
async def test_reasoning_markers_in_the_answer_are_text(serve, api):
    async with serve() as service:
        read, _ = await both_ways(service, api, "<think>hm</think>Use <think> and </think>.")
    assert (read.reasoning, read.text) == ("hm", "Use <think> and </think>.")


async def test_codexs_tools_are_flattened_and_come_back_as_they_were_offered(serve):
    members = BODIES["responses"]["tools"]
    group = {"type": "namespace", "name": "maps", "description": "Places", "tools": members}
    tools = [group, {"type": "custom", "name": "patch"}, {"type": "web_search"}]
    said = written({"city": "Oslo"}, "maps__weather") + written({"input": "a\nb"}, "patch")
    body = {"input": "Go", "tools": tools, "custom_data": {"say": said}}
    async with serve(context_length=1024) as service:
        whole = Response.model_validate((await service.ask(body)).json)
        stream = await service.ask({**body, "stream": True})
    for output in (whole.output, Response.model_validate(stream.records[-1]["response"]).output):
        function, custom = output
        assert (function.namespace, function.name) == ("maps", "weather")
        assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", "a\nb")

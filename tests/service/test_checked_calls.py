"""Strict tools and grammars hold in every format of calls, on torch with a scripted model."""

import json

import jsonschema
import lark
import pytest

from slotwise.chat import samples
from slotwise.chat.derived_templates import call_fields, derived_template
from tests.support import forcing, models
from tests.support.agents import QUESTION, ROUTES, SCHEMA, tagged, turn, written
from tests.support.deployments import deploy

OSLO, BERN, ROME = {"city": "Oslo"}, {"city": "Bern"}, {"town": "Rome"}
SUMS = 'start: INT (" plus " INT)*\n%import common.INT'
every_api = pytest.mark.parametrize("api", list(ROUTES))
both_ways = pytest.mark.parametrize("stream", [False, True])


def in_pairs(arguments, name="weather"):
    pairs = "".join(
        f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>"
        for key, value in arguments.items()
    )
    return f"<tool_call>{name}{pairs}</tool_call>"


def after_a_marker(arguments, name="weather"):
    return f"[TOOL_CALLS]{name}[ARGS]{json.dumps(arguments)}"


def name_last(arguments, name="weather"):
    return f"<tool_call>{json.dumps({'arguments': arguments, 'name': name})}</tool_call>"


@pytest.fixture(scope="module")
def roomy(tiny, tmp_path_factory):
    """The tiny model with a longer context, and its adapter."""
    base = models.build(tmp_path_factory.mktemp("roomy"), max_position_embeddings=2048)
    return base, {"a": tiny.a}


def serve(roomy, folder, write, **options):
    """Serve a model whose calls look like those that `write` gives."""
    field = call_fields(write(samples.ARGUMENTS, samples.NAME))[0 if write is written else -1]
    (folder / "calls.json").write_text(json.dumps(derived_template(field)))
    options.update(model_py=forcing.IN_PARTS, response_template="calls.json")
    return deploy(folder, "torch", *roomy, **options)


@pytest.fixture(scope="module")
async def service(roomy, tmp_path_factory):
    async with serve(roomy, tmp_path_factory.mktemp("tagged"), tagged) as local:
        yield local


def body(api, parts, schema=SCHEMA, **fields):
    """Offer the strict tool `weather`, and `note`, which is not strict."""
    key = "input_schema" if api == "anthropic" else "parameters"
    tools = [{"name": "weather", key: schema, "strict": True}, {"name": "note", key: {}}]
    if api == "chat":
        tools = [{"function": tool} for tool in tools]
    start = {"input" if api == "responses" else "messages": QUESTION, "tools": tools, "model": "a"}
    return {**start, "temperature": 0, "max_tokens": 400, "custom_data": {"parts": parts}, **fields}


async def ask(service, parts, api="chat", **fields):
    read = turn(api, await service.ask(body(api, parts, **fields), route=ROUTES[api]))
    return read._replace(calls=[(name, json.loads(given)) for name, given in read.calls])


async def ask_custom(service, parts, syntax="lark", definition=SUMS, **fields):
    grammar = {"type": "grammar", "syntax": syntax, "definition": definition}
    tools = [{"type": "custom", "name": "add", "format": grammar}]
    answer = await service.ask(
        body("responses", parts, tools=tools, **fields), route=ROUTES["responses"]
    )
    if answer.status != 200:
        return answer
    return (
        next(e["response"] for e in answer.records[::-1] if "response" in e)
        if answer.streamed
        else answer.json
    )


@every_api
@both_ways
async def test_only_the_calls_that_do_not_fit_are_rewritten(service, api, stream):
    draft = "Wait." + tagged(ROME, "note") + tagged(BERN) + tagged(ROME) + "Done."
    read = await ask(service, [draft, json.dumps(OSLO)], api, stream=stream)
    assert read.calls == [("note", ROME), ("weather", BERN), ("weather", OSLO)]
    assert read.text == "Wait.Done."


@both_ways
@pytest.mark.parametrize("write", [in_pairs, after_a_marker, name_last])
async def test_a_model_that_insists_still_follows_the_schema(roomy, tmp_path, write, stream):
    async with serve(roomy, tmp_path, write) as local:
        read = await ask(local, [write(ROME), json.dumps(ROME)], stream=stream)
    ((name, arguments),) = read.calls
    assert (name, read.finish) == ("weather", "tool_calls")
    jsonschema.validate(arguments, SCHEMA)


async def test_the_tokens_of_both_attempts_are_counted_and_scored(service):
    parts = [tagged(ROME), json.dumps(OSLO)]
    answer = await service.ask(body("chat", parts, logprobs=True))
    scored = answer.json["choices"][0]["logprobs"]["content"]
    assert "".join(token["token"] for token in scored) == "</s>".join(parts)
    assert answer.json["usage"]["completion_tokens"] == len(scored)


@every_api
@both_ways
@pytest.mark.parametrize("room", [0, 5])
async def test_a_rewrite_without_room_ends_the_reply_as_cut_off(service, api, stream, room):
    draft = tagged(BERN) + tagged(ROME) + tagged(OSLO)
    fields = {"stream": stream, "max_tokens": len(draft) + 1 + room}
    answer = await service.ask(body(api, [draft, json.dumps(OSLO)], **fields), route=ROUTES[api])
    read = turn(api, answer)
    assert read.finish in ("length", "incomplete", "max_tokens")
    partial = "{}" if api == "anthropic" else '{"cit'
    assert [given for _, given in read.calls] == [json.dumps(BERN), *[partial] * bool(room)]


@pytest.mark.parametrize(
    ("rule", "wrong", "right"),
    [
        ({"type": "string", "pattern": "^[A-Z]+$"}, "AB\n", "AB"),
        ({"type": "string", "pattern": r"^\p{L}+$"}, "a1", "é"),
        ({"type": "string", "format": "date-time"}, "tomorrow", "2020-01-02T03:04:05Z"),
        ({"type": "string", "format": "date"}, "2021-02-29", "2020-02-29"),
        ({"type": "string", "maxLength": 2}, "abc", "ab"),
        ({"type": "integer", "minimum": 5}, 4, 5),
        ({"type": "integer"}, "many", 3),
        ({"type": "number", "multipleOf": 0.1}, 0.35, 0.3),
        ({"$ref": "#/$defs/Unit"}, "K", "C"),
    ],
)
async def test_each_kind_of_keyword_is_checked(service, rule, wrong, right):
    schema = {"properties": {"x": rule}, "required": ["x"], "$defs": {"Unit": {"enum": ["C"]}}}
    again = json.dumps({"x": right}, ensure_ascii=False)
    # A second part is given only where one is needed: the model fails if it is asked for another.
    for parts in ([tagged({"x": right})], [tagged({"x": wrong}), again]):
        assert (await ask(service, parts, schema=schema)).calls == [("weather", {"x": right})]


@both_ways
@pytest.mark.parametrize("write", [tagged, written])
async def test_a_custom_tools_text_follows_its_grammar(roomy, tmp_path, write, stream):
    async with serve(roomy, tmp_path, write) as local:
        for text in ("1 plus 2", "1 + 2"):
            arguments = {"input": text}
            parts = [write(arguments, "add")]
            if write is written:  # the arguments are steered, which takes two more stays
                parts += [json.dumps(arguments), "}</tool_call>"]
            response = await ask_custom(local, [*parts, "3 plus 4 + 5"], stream=stream)
            (call,) = response["output"]
            assert (call["type"], call["status"]) == ("custom_tool_call", "completed")
            lark.Lark(SUMS).parse(call["input"])
            assert call["input"].startswith("1 plus 2" if "plus" in text else "3 plus 4")


@pytest.mark.parametrize("choice", ["required", {"type": "custom", "name": "add"}])
async def test_a_forced_custom_tool_follows_its_regex(service, choice):
    draft = {"input": "one"}
    draft = [{"name": "add", "arguments": draft}] if choice == "required" else draft
    response = await ask_custom(
        service, [json.dumps(draft), '1"\n'], "regex", '[0-9]"\n', tool_choice=choice
    )
    assert [call["input"] for call in response["output"]] == ['1"\n']


@pytest.mark.parametrize(
    ("syntax", "definition", "problem"),
    [
        ("lark", "start: missing", "tools cannot be used"),
        ("regex", "(", "tools cannot be used"),
        ("ebnf", "a", "tools[0].format.syntax"),
        ("lark", None, "tools[0].format.definition"),
    ],
)
async def test_a_grammar_that_cannot_be_used_is_refused(service, syntax, definition, problem):
    answer = await ask_custom(service, [], syntax, definition, stream=True)
    assert answer.status == 400 and problem in answer.error


@both_ways
async def test_a_rewrite_that_still_does_not_fit_fails_the_reply(service, stream):
    """The engine ends the text at the caller's stop token, whatever the grammar needs."""
    parts = [tagged({"input": "one"}, "add"), "1 plus 2"]
    outcome = await ask_custom(
        service, parts, stop_token_ids=[ord(" ")], stream=stream, definition='start: "1 plus 2"'
    )
    error = outcome["error"]["message"] if stream else outcome.error
    assert "break its grammar; do not run the call" in error


async def test_an_address_in_a_rare_form_is_left_as_it_is(service):
    schema, arguments = {"properties": {"x": {"format": "ipv6"}}}, {"x": "::ffff:1.2.3.4"}
    assert (await ask(service, [tagged(arguments)], schema=schema)).calls[0][1] == arguments


async def test_a_format_is_checked_below_a_reference_to_the_root(roomy, tmp_path):
    members = {"at": {"type": "string", "format": "date-time"}, "next": {"$ref": "#"}}
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", "properties": members}
    async with serve(roomy, tmp_path, name_last) as local:
        read = await ask(local, [name_last({"next": {"at": "soon"}}), "{}"], schema=schema)
    assert read.calls == [("weather", {})]


@both_ways
@pytest.mark.parametrize("write", [written, name_last, after_a_marker, tagged])
async def test_a_strict_call_that_is_only_quoted_stays_as_it_is(roomy, tmp_path, write, stream):
    quoted = {"name": "weather", "arguments": ROME}
    text = f"Not {json.dumps(quoted)}."
    arguments = {"log": json.dumps(quoted) if write is tagged else quoted}
    async with serve(roomy, tmp_path, write) as local:
        read = await ask(local, [text + write(arguments, "note")], stream=stream)
    assert (read.text, read.calls) == (text, [("note", arguments)])


@both_ways
async def test_a_call_to_a_tool_that_is_not_allowed_fails_the_reply(service, stream):
    choice = {"type": "allowed_tools", "tools": [{"type": "function", "name": "note"}]}
    answer = await service.ask(body("chat", [tagged(OSLO)], tool_choice=choice, stream=stream))
    assert "tool_choice does not allow" in answer.error and b"Oslo" not in answer.body


@every_api
async def test_two_tools_of_one_name_are_refused(service, api):
    request = body(api, [])
    request["tools"][1].get("function", request["tools"][1])["name"] = "weather"
    answer = await service.ask(request, route=ROUTES[api])
    assert answer.status == 400 and "two named" in answer.error


async def test_half_of_a_surrogate_pair_makes_a_call_text(service):
    said, schema = tagged({"x": '["\\ud800"]'}), {"properties": {"x": {"type": "array"}}}
    read = await ask(service, [said], schema=schema)
    assert (read.text, read.calls) == (said, [])

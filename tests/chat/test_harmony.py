"""GPT-OSS on scripted tokens of its real vocabulary. The real weights take no part."""

import datetime
import json
import sys

import openai_harmony as harmony
import pytest
from hypothesis import strategies as st

from slotwise.chat.harmony.chunks import LONGEST
from slotwise.chat.harmony.parser import MARKERS
from tests.support import agents, servers
from tests.support.agents import BODIES, QUESTION, ROUTES, turn
from tests.support.harmony import ENCODING, GptOss
from tests.support.local import serving
from tests.support.properties import for_all

NEXT = "<|end|><|start|>assistant"
THOUGHT = "<|channel|>analysis<|message|>Hm, 日本🦜."
ANALYSIS = "<|channel|>analysis<|message|>"
FINAL = "<|channel|>final<|message|>"
TO_WEATHER = "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>"
OSLO = '{"city": "Oslo"}'
CALL = {"id": "c", "type": "function", "function": {"name": "weather", "arguments": OSLO}}
HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "Hello.", "reasoning": "A greeting."},
    {"role": "developer", "content": "Use the tool."},
    *QUESTION,
    {"role": "assistant", "content": None, "reasoning": "Look it up.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c", "content": "Sun"},
]
FORMATS = {
    "chat": {"response_format": {"type": "json_schema", "json_schema": {"schema": agents.SCHEMA}}},
    "responses": {"text": {"format": {"type": "json_schema", "schema": agents.SCHEMA}}},
    "anthropic": {"output_config": {"format": {"type": "json_schema", "schema": agents.SCHEMA}}},
}
every_api = pytest.mark.parametrize("api", list(BODIES))
both_ways = pytest.mark.parametrize("stream", [False, True])


def serve(folder):
    servers.write_model_dir(folder, "async", model_id=folder, llm_engine="torch")
    return serving(folder, GptOss(folder))


@pytest.fixture(scope="module")
async def service(tmp_path_factory):
    async with serve(tmp_path_factory.mktemp("gpt_oss")) as opened:
        yield opened


async def send(service, say, api="chat", then=None, **fields):
    service.engine.sequences.clear()
    script = {"say": say, "then": then} if then else {"say": say}
    return await service.ask({**BODIES[api], **fields, "custom_data": script}, route=ROUTES[api])


async def ask(service, say, api="chat", **fields):
    return turn(api, await send(service, say, api, **fields))


async def prompt_for(service, messages, **fields):
    await ask(service, f"{FINAL}Yes.<|return|>", messages=messages, **fields)
    return service.engine.sequences[0].token_ids


def by_the_library(*messages, effort=harmony.ReasoningEffort.MEDIUM):
    today = datetime.date.today().isoformat()
    system = harmony.SystemContent(conversation_start_date=today, reasoning_effort=effort)
    messages = [said("system", system), *messages]
    conversation = harmony.Conversation.from_messages(messages)
    return ENCODING.render_conversation_for_completion(conversation, harmony.Role.ASSISTANT)


def said(role, content):
    return harmony.Message.from_role_and_content(harmony.Role(role), content)


async def test_the_prompt_is_the_librarys(service):
    tool = harmony.ToolDescription.new("weather", "", agents.SCHEMA)
    developer = harmony.DeveloperContent(instructions="Be brief.").with_function_tools([tool])
    long = 'It\'s 12345 words,\n\n  {"a":"b"} 日本語。' * 400
    messages = [*HISTORY[:3], {"role": "user", "content": long}]
    assert await prompt_for(service, messages, reasoning_effort="high") == by_the_library(
        said("developer", developer),
        said("user", "Hello"),
        said("assistant", "Hello.").with_channel("final"),
        said("user", long),
        effort=harmony.ReasoningEffort.HIGH,
    )


@pytest.mark.vllm
async def test_the_prompt_is_vllms(service):
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionToolsParam
    from vllm.entrypoints.openai.parser import harmony_utils as peer

    tools = [ChatCompletionToolsParam(**tool) for tool in BODIES["chat"]["tools"]]
    for messages in (HISTORY, HISTORY[1:5], QUESTION):
        instructions, rest = peer.extract_instructions_from_messages(messages)
        start = peer.build_harmony_preamble(
            instructions=instructions, tools=tools, reasoning_effort="low"
        )
        ids = peer.render_for_completion(start + peer.parse_chat_inputs_to_harmony_messages(rest))
        assert await prompt_for(service, messages, reasoning_effort="low") == ids


async def test_a_callers_text_stays_text(service):
    async def markers_with(text):
        function = {"name": f"a{text}", "description": text, "parameters": {"description": text}}
        call = {**CALL, "function": {"name": f"a{text}", "arguments": text}}
        messages = [
            {"role": "system", "content": text},
            {"role": "user", "content": text, "name": text},
            {"role": "assistant", "content": text, "reasoning": text, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c", "content": text},
        ]
        variables = {"model_identity": text}
        tools = [{"function": function}]
        ids = await prompt_for(service, messages, tools=tools, chat_template_kwargs=variables)
        assert ENCODING.decode(ids).count(text) >= 10
        return list(filter(ENCODING.is_special_token, ids))

    assert await markers_with("".join(MARKERS)) == await markers_with("plain")


async def test_a_very_long_word_is_kept_in_a_message_and_refused_in_a_tool(service):
    word = "a" * (2 * LONGEST + 1)
    assert word in ENCODING.decode(await prompt_for(service, [{"role": "user", "content": word}]))
    answer = await send(service, "", tools=[{"function": {"name": "a", "description": word}}])
    assert answer.status == 400 and "tools has a word" in answer.error


@pytest.mark.parametrize(
    ("api", "fields", "effort"),
    [
        ("chat", {}, "medium"),
        ("responses", {"reasoning": {"effort": "xhigh"}}, "high"),
        ("anthropic", {"output_config": {"effort": "high"}}, "high"),
        ("anthropic", {"thinking": {"type": "disabled"}}, "low"),
    ],
)
async def test_the_effort_reaches_the_prompt(service, api, fields, effort):
    await ask(service, f"{FINAL}Yes.<|return|>", api, **fields)
    assert f"\nReasoning: {effort}\n" in ENCODING.decode(service.engine.sequences[0].token_ids)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"reasoning_effort": "some"}, "reasoning_effort"),
        ({"messages": [{"role": "human", "content": "a"}]}, "human"),
        ({"documents": [{"text": "a"}]}, "documents"),
        ({"chat_template_kwargs": {"novel": 1}}, "novel"),
    ],
)
async def test_what_the_format_cannot_hold_is_refused(service, fields, words):
    answer = await send(service, "", **fields)
    assert answer.status == 400 and words in answer.error


@every_api
@both_ways
async def test_channels_become_reasoning_text_and_calls(service, api, stream):
    read = await ask(service, f"{THOUGHT}{NEXT}{FINAL}No.<|return|>", api, stream=stream)
    assert read[:3] == ("Hm, 日本🦜.", "No.", [])
    remark = "<|channel|>commentary<|message|>Wait."
    for header in (TO_WEATHER, " to=functions.weather<|channel|>commentary json<|message|>"):
        say = f"{THOUGHT}{NEXT}{remark}{NEXT}{header}{OSLO}<|call|>{FINAL}Too far."
        read = await ask(service, say, api, stream=stream)
        assert read[:3] == ("Hm, 日本🦜.", "Wait.", [("weather", OSLO)])
        assert read.finish in ("tool_calls", "completed", "tool_use")


@both_ways
@pytest.mark.parametrize(
    ("say", "text", "calls"),
    [
        ("No header at all.<|return|>", "No header at all.", []),
        ("word " * 200 + "<|return|>", "word " * 200, []),
        ("<|channel|>final No marker.<|return|>", "No marker.", []),
        ("<|channel|>novel<|message|>Odd.<|return|>", "Odd.", []),
        ("<|channel|><|message|>Odd.<|return|>", "Odd.", []),
        (f"{FINAL}One.<|end|>{FINAL}Two.<|return|>", "One.\nTwo.", []),
        ("<|channel|>analysis to=python code<|message|>1 + 1<|call|>", "1 + 1", []),
        (f"{TO_WEATHER}Oslo<|call|>", "weather Oslo", []),
        (f"{TO_WEATHER}<|call|>", "", [("weather", "{}")]),
        (f"<|channel|>commentary to=functions.weather {OSLO}<|call|>", "", [("weather", OSLO)]),
        (f" to=functions.weather{TO_WEATHER}{OSLO}<|call|>", "", [("weather", OSLO)]),
        (f"<|channel|>analysis to=weather<|message|>{OSLO}<|call|>", "", [("weather", OSLO)]),
        ("<|channel|>comment", "", []),
    ],
)
async def test_a_malformed_message_is_read_as_far_as_it_can_be(service, stream, say, text, calls):
    assert (await ask(service, say, stream=stream))[1:3] == (text, calls)


async def test_no_order_of_markers_gives_a_crash(service):
    async def check(parts):
        say = "".join(parts) + "<|return|>"
        whole, streamed = await ask(service, say), await send(service, say, stream=True)
        if "error" in streamed.records[-1]:
            assert "not valid JSON" in streamed.error
        else:
            assert turn("chat", streamed) == whole

    words = [*MARKERS, "analysis", "final", " to=functions.weather", TO_WEATHER, OSLO, '{"', " "]
    await for_all(st.lists(st.sampled_from(words), max_size=10), check, 100)


async def test_a_call_is_text_if_the_caller_allows_none(service):
    read = await ask(service, f"{TO_WEATHER}{OSLO}<|call|>", tool_choice="none")
    assert read[1:3] == (OSLO, [])


def constraints(service):
    """Return the end of each attempt's prompt, and its schema."""
    return [
        (ENCODING.decode(each.token_ids).rpartition("assistant")[2], each.constraint.value)
        for each in service.engine.sequences
        if each.constraint
    ]


@every_api
@both_ways
async def test_structured_output_begins_after_the_reasoning(service, api, stream):
    fields = {**FORMATS[api], "stream": stream}
    then = [f"{OSLO}<|return|>"]
    read = await ask(service, f"Hm.{NEXT}Prose", api, then=then, tools=[], **fields)
    assert (read[:3], constraints(service)) == (("Hm.", OSLO, []), [(FINAL, agents.SCHEMA)])
    read = await ask(service, f"{THOUGHT}{NEXT}{FINAL}Prose", api, then=then, **fields)
    assert (read.text, constraints(service)) == (OSLO, [(FINAL, agents.SCHEMA)])
    read = await ask(service, f"{THOUGHT}{NEXT}{TO_WEATHER}{OSLO}<|call|>", api, **fields)
    assert (read.calls, constraints(service)) == ([("weather", OSLO)], [])


async def test_a_schema_that_waits_is_still_checked_first(service):
    broken = {"type": "json_schema", "json_schema": {"schema": {"$ref": "other.json"}}}
    answer = await send(service, "", response_format=broken)
    assert answer.status == 400 and not service.engine.sequences


@every_api
@both_ways
async def test_a_named_or_required_call_follows_the_reasoning(service, api, stream):
    say, expected = f"Hm.{NEXT}{FINAL}No.", ("Hm.", "", [("weather", OSLO)])
    fields = {"tool_choice": agents.NAMED[api], "then": [f"{OSLO}<|return|>"]}
    assert (await ask(service, say, api, stream=stream, **fields))[:3] == expected
    assert constraints(service) == [(TO_WEATHER, agents.SCHEMA)]
    calls = json.dumps([{"name": "weather", "arguments": json.loads(OSLO)}])
    fields = {"tool_choice": agents.REQUIRED[api], "then": [f"{calls}<|return|>"]}
    assert (await ask(service, say, api, stream=stream, **fields))[:3] == expected


async def test_a_strict_call_that_the_model_chose_is_constrained(service):
    tools = [{"function": {"name": "weather", "parameters": agents.SCHEMA, "strict": True}}]
    say = f'{THOUGHT}{NEXT}{TO_WEATHER}{{"city": "Rome"}}<|call|>'
    read = await ask(service, say, tools=tools, then=[OSLO, "<|call|>"])
    assert (read.calls, constraints(service)) == (
        [("weather", OSLO)],
        [(TO_WEATHER, agents.SCHEMA)],
    )


@pytest.mark.parametrize(
    ("fields", "say", "budget"),
    [({}, "<|channel|>analysis<|message|>", 5), (FORMATS["chat"], "", 2)],
)
async def test_a_spent_budget_opens_the_answer(service, fields, say, budget):
    fields = {**fields, "tools": [], "thinking_token_budget": budget}
    read = await ask(service, f"{say}one two three", then=[f"{OSLO}<|return|>"], **fields)
    assert read[:2] == ("one two", OSLO)
    last = service.engine.sequences[-1]
    assert ENCODING.decode(last.token_ids).endswith(f"one two{NEXT}{FINAL}")
    assert bool(last.constraint) == ("response_format" in fields)


@pytest.mark.parametrize("first", [ANALYSIS, "<|channel|>commentary<|message|>"])
async def test_the_budget_bounds_reasoning_that_follows_another_message(service, first):
    say, then = f"{first}one{NEXT}{ANALYSIS}two three four", [f"{FINAL}No.<|return|>"]
    budget = len(ENCODING.encode(say, allowed_special="all")) - 2
    read = await ask(service, say, then=then, thinking_token_budget=budget)
    assert read.reasoning.endswith("two") and read.text.endswith("No.")


async def test_a_model_that_reasons_again_after_its_budget_is_made_to_answer(service):
    then = [f"<|start|>assistant{ANALYSIS}three four", "No.<|return|>"]
    read = await ask(service, f"{ANALYSIS}one two three", then=then, thinking_token_budget=5)
    assert read[:2] == ("one two", "No.")


@pytest.mark.parametrize("end", ["<|return|>", "<|call|>", FINAL])
async def test_a_named_call_is_made_however_the_reasoning_ends(service, end):
    fields = {"tool_choice": agents.NAMED["chat"], "then": [f"{OSLO}<|return|>"]}
    assert (await ask(service, f"Hm.{end}", **fields))[:3] == ("Hm.", "", [("weather", OSLO)])


async def test_structured_output_follows_a_header_with_a_blank(service):
    say, then = "<|channel|> final<|message|>Prose", [f"{OSLO}<|return|>"]
    assert (await ask(service, say, then=then, **FORMATS["chat"])).text == OSLO


@pytest.mark.parametrize(
    "say",
    [
        '<|channel|>commentary to=weather<|message|>{"city": "Rome"}<|call|>',
        TO_WEATHER + json.dumps('{"city": "Rome"}') + "<|call|>",
        f"{TO_WEATHER}<|call|>",
    ],
)
async def test_a_strict_call_is_constrained_however_it_begins(service, say):
    tools = [{"function": {"name": "weather", "parameters": agents.SCHEMA, "strict": True}}]
    read = await ask(service, say, tools=tools, then=[OSLO, "<|call|>"])
    assert read.calls == [("weather", OSLO)]


@both_ways
async def test_a_custom_tools_text_is_rewritten_under_its_grammar(service, stream):
    grammar = {"type": "grammar", "syntax": "regex", "definition": "[A-Z]+"}
    tools, draft = [{"type": "custom", "name": "weather", "format": grammar}], '{"input": "Oslo"}'
    fields = {"tools": tools, "stream": stream, "then": [draft, "<|call|>", "OSLO<|return|>"]}
    answer = await send(service, f"{THOUGHT}{NEXT}{TO_WEATHER}{draft}", "responses", **fields)
    response = answer.records[-1]["response"] if stream else answer.json
    assert response["output"][-1]["input"] == "OSLO"
    assert service.engine.sequences[-1].constraint.value == "[A-Z]+"


async def test_the_prompt_has_the_fields_that_a_tools_schema_refers_to(service):
    place = {"type": "object", "properties": {"postcode": {"type": "string"}}}
    schema = {"properties": {"to": {"$ref": "#/$defs/Place"}}, "$defs": {"Place": place}}
    tools = [{"function": {"name": "go", "parameters": schema}}]
    assert "postcode?: string" in ENCODING.decode(await prompt_for(service, QUESTION, tools=tools))


async def test_a_final_message_is_continued(service):
    messages = [*QUESTION, {"role": "assistant", "content": "It is"}]
    assert (await ask(service, " wet.<|return|>", "anthropic", messages=messages)).text == " wet."
    assert ENCODING.decode(service.engine.sequences[0].token_ids).endswith(f"{NEXT}{FINAL}It is")


async def test_without_the_library_only_chats_are_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "openai_harmony", None)
    monkeypatch.delitem(sys.modules, "slotwise.chat.harmony.prompt", raising=False)
    async with serve(tmp_path) as service:
        assert "oss-harmony" in (await send(service, "")).error
        assert (await service.ask({"prompt": "a"})).status == 200

"""Responses and Anthropic's Messages, and every field that the two SDKs can send."""

import json

import anthropic.types
import pytest
from anthropic.types.beta import message_create_params as beta_params
from hypothesis import strategies as st
from openai.types import completion_create_params, responses
from openai.types.chat import completion_create_params as chat_params

from tests.support import agents, models, pictures
from tests.support.agents import BODIES, QUESTION, ROUTES, turn
from tests.support.properties import for_all
from tests.support.scripted import ScriptedEngine

MESSAGES = {"messages": QUESTION}
SDK_TYPES = [
    ("/v1/chat/completions", MESSAGES, chat_params.CompletionCreateParamsStreaming),
    ("/v1/completions", {"prompt": "a"}, completion_create_params.CompletionCreateParamsStreaming),
    (
        "/v1/responses",
        {"input": "a"},
        responses.response_create_params.ResponseCreateParamsStreaming,
    ),
    ("/v1/messages", MESSAGES, anthropic.types.message_create_params.MessageCreateParamsStreaming),
    ("/v1/messages", MESSAGES, beta_params.MessageCreateParamsStreaming),
    ("/v1/messages/count_tokens", MESSAGES, anthropic.types.MessageCountTokensParams),
]
PICTURE = pictures.address(pictures.draw("red"))
CALL = {"name": "weather", "arguments": '{"city": "Oslo"}'}
SECOND_STEP = {
    "chat": {
        "messages": [
            {"role": "system", "content": "Be brief."},
            *QUESTION,
            {
                "role": "assistant",
                "content": [{"type": "thinking", "thinking": "Hm."}, "Wait."],
                "tool_calls": [{"id": "c", "type": "function", "function": CALL}],
            },
            {"role": "tool", "tool_call_id": "c", "content": "Sun"},
        ]
    },
    "responses": {
        "instructions": "Be brief.",
        "input": [
            *QUESTION,
            {"type": "reasoning", "summary": [], "content": [{"text": "Hm."}]},
            {"role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
            {"type": "function_call", "call_id": "c", **CALL},
            {"type": "function_call_output", "call_id": "c", "output": "Sun"},
        ],
    },
    "anthropic": {
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        "messages": [
            *QUESTION,
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm.", "signature": ""},
                    {"type": "text", "text": "Wait."},
                    {"type": "tool_use", "id": "c", "name": "weather", "input": {"city": "Oslo"}},
                ],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "c", "content": "Sun"}],
            },
        ],
    },
}


@pytest.fixture
def serve(local, tiny):
    def open_(**options):
        engine = ScriptedEngine(tiny.base, models.byte_tokenizer())
        return local("async", engine, response_template=json.dumps(agents.FULL_TEMPLATE), **options)

    return open_


def prompt_of(service):
    return bytes(service.engine.sequences[-1].token_ids[1:]).decode()


@pytest.mark.parametrize(("route", "body", "fields"), SDK_TYPES)
async def test_no_field_of_an_sdk_is_unknown(local, route, body, fields):
    async with local("async") as service:
        assert "unknown" in (await service.ask({**body, "novel": 1}, route=route)).error
        for name in fields.__annotations__.keys() - body.keys():
            for value in (1, {"type": "x"}):
                answer = await service.ask({**body, name: value}, route=route)
                assert answer.status in (200, 400), (name, answer)
                assert answer.status == 200 or "unknown parameter" not in answer.error


async def test_any_value_anywhere_is_served_or_refused(serve):
    def places(value, path=()):
        children = value.items() if isinstance(value, dict) else ()
        for key, child in enumerate(value) if isinstance(value, list) else children:
            yield (*path, key)
            yield from places(child, (*path, key))

    async def check(case):
        (api, path), value = case
        body = target = json.loads(json.dumps(bodies[api]))
        for key in path[:-1]:
            target = target[key]
        target[path[-1]] = value
        answer = await service.ask({**body, "max_tokens": 1}, route=ROUTES[api])
        assert answer.status in (200, 400), answer

    bodies = {
        api: {**BODIES[api], **SECOND_STEP[api], "tool_choice": agents.NAMED[api]} for api in BODIES
    }
    paths = [(api, path) for api in bodies for path in places(bodies[api])]
    values = st.sampled_from([None, 1, True, "", "x", [], [1], [[]], {}, {"type": []}, [{"a": 1}]])
    async with serve() as service:
        await for_all(st.tuples(st.sampled_from(paths), values), check, examples=1200)


async def test_one_conversation_gives_one_prompt_in_every_api(serve):
    template = models.TEMPLATE.replace("{{ m.role }}", "{{ m.role }}{{ m.reasoning_content }}")
    prompts = set()
    async with serve(chat_template=template.replace("\n", " ").replace("\\n", "|")) as service:
        for api, route in ROUTES.items():
            answer = await service.ask({**BODIES[api], **SECOND_STEP[api]}, route=route)
            assert answer.status == 200, answer
            prompts.add(prompt_of(service))
        body = {**BODIES["anthropic"], **SECOND_STEP["anthropic"]}
        counted = await service.ask(body, route="/v1/messages/count_tokens")
    (prompt,) = prompts
    turns = 'user: Rain?|assistantHm.: Wait.weather{"city": "Oslo"}|tool: Sun|assistant:'
    assert prompt.endswith(f"system: Be brief.|{turns}")
    assert counted.json == {"input_tokens": len(prompt) + 1}


async def test_without_a_route_the_body_or_a_header_tells_the_api(local):
    header = {"anthropic-version": "2023-06-01"}
    async with local("async", unknown_parameters="warn") as service:
        by_body = await service.ask({**MESSAGES, "anthropic_version": "bedrock-2023-05-31"})
        by_header = await service.ask({**MESSAGES, "max_tokens": 9}, header)
        chat = await service.ask(MESSAGES)
        response = await service.ask({"input": "Rain?"})
        released = await service.ask({"inputs": "Rain?", "input": "x"}, header)
    assert turn("anthropic", by_body).text == turn("anthropic", by_header).text == "Rain?"
    assert turn("chat", chat).text == turn("responses", response).text == released.text == "Rain?"


async def test_pictures_and_structured_output(local):
    source = {"type": "base64", "media_type": "image/png", "data": PICTURE.partition(",")[2]}
    shape = {"type": "json_schema", "schema": agents.SCHEMA}
    parts = {
        "responses": [
            {"type": "input_text", "text": "a"},
            {"type": "input_image", "image_url": PICTURE},
        ],
        "anthropic": [{"type": "text", "text": "a"}, {"type": "image", "source": source}],
    }
    fields = {"responses": ("input", "text"), "anthropic": ("messages", "output_config")}
    async with local("async") as service:
        for api, (key, config) in fields.items():
            body = {key: [{"role": "user", "content": parts[api]}], config: {"format": shape}}
            assert turn(api, await service.ask(body, route=ROUTES[api])).text == "a"
            assert service.engine.sequences[-1].constraint.value == agents.SCHEMA
            broken = json.dumps(body).replace(source["data"][-200:], "").encode()
            assert f"{key}[0].content[1]" in (await service.ask(broken, route=ROUTES[api])).error


async def test_anthropics_prefill_stop_sequences_and_thinking(serve):
    messages = [*QUESTION, {"role": "assistant", "content": "It is"}]
    body = {"messages": messages, "stop_sequences": ["!"], "custom_data": {"say": " wet! Yes"}}
    hidden = {"thinking": {"type": "adaptive", "display": "omitted"}}
    async with serve() as service:
        reply = (await service.ask(body, route="/v1/messages")).json
        assert prompt_of(service).endswith("assistant: It is")
        body = {**MESSAGES, **hidden, "custom_data": {"say": "<think>Hm.</think>No"}}
        assert turn("anthropic", await service.ask(body, route="/v1/messages"))[:2] == ("", "No")
    assert (reply["stop_reason"], reply["stop_sequence"]) == ("stop_sequence", "!")
    assert reply["content"] == [{"type": "text", "text": " wet", "citations": None}]


async def test_a_full_context_has_its_own_stop_reason(serve):
    body = {**MESSAGES, "custom_data": {"say": "a" * 600}}
    async with serve() as service:
        for max_tokens, reason in ((9000, "model_context_window_exceeded"), (9, "max_tokens")):
            answer = await service.ask({**body, "max_tokens": max_tokens}, route="/v1/messages")
            assert turn("anthropic", answer).finish == reason


@pytest.mark.parametrize("stream", [False, True])
async def test_zero_max_tokens_prefills_and_returns_no_content(serve, stream):
    body = {**MESSAGES, "max_tokens": 0, "stream": stream}
    async with serve() as service:
        answer = await service.ask(body, route="/v1/messages")
        assert prompt_of(service) == "user: Rain?\nassistant:"
    assert turn("anthropic", answer) == ("", "", [], "max_tokens")
    assert answer.records[-2 if stream else 0]["usage"]["output_tokens"] == 0


async def test_a_system_message_may_expire_or_only_set_the_effort(serve, tmp_path):
    template = tmp_path / "effort.jinja"
    template.write_text(models.TEMPLATE + "{{ reasoning_effort }}")
    brief = {"role": "system", "clear_at": "next_user_message"}
    messages = [
        *QUESTION,
        {**brief, "content": "Old."},
        {"role": "assistant", "content": "No."},
        {"role": "system", "output_config": {"effort": "low"}},
        *QUESTION,
        {**brief, "content": "New."},
    ]
    async with serve(chat_template=template) as service:
        await service.ask({"messages": messages}, route="/v1/messages")
        prompt = prompt_of(service)
        for wrong in ({"role": "system"}, {**QUESTION[0], "clear_at": "never"}):
            assert (await service.ask({"messages": [wrong]}, route="/v1/messages")).status == 400
    assert prompt == "user: Rain?\nassistant: No.\nuser: Rain?\nsystem: New.\nassistant:low"


async def test_a_failure_in_mid_stream_is_told_in_response_failed(serve):
    body = {"input": "abc", "stream": True, "custom_data": {"fail_at": 1}}
    async with serve() as service:
        answer = await service.ask(body, route="/v1/responses")
    response = responses.ResponseFailedEvent.model_validate(answer.records[-2]).response
    assert (response.status, response.error.code) == ("failed", "server_error")
    assert "the script says" in response.error.message
    assert response.id == answer.records[0]["response"]["id"]
    assert b"event: response.failed\ndata: " in answer.body


async def test_a_response_repeats_the_settings_that_were_used(serve):
    sent = {"top_p": 0.5, "max_output_tokens": 7, "metadata": {"a": "b"}, "truncation": "auto"}
    async with serve() as service:
        reply = (await service.ask({"input": "a", "temperature": "0.25", **sent})).json
    assert {name: reply[name] for name in sent} == sent
    assert (reply["temperature"], reply["presence_penalty"]) == (0.25, 0)


async def test_each_api_has_its_own_errors(local):
    long, failing = "a" * 600, {"stream": True, "custom_data": {"fail_at": 1}}
    async with local("async") as service:
        response = await service.ask({"input": long}, route="/v1/responses")
        chat = {"messages": [{"role": "user", "content": long}]}
        message = await service.ask(chat, route="/v1/messages")
        cut_response = await service.ask({"input": "abc", **failing}, route="/v1/responses")
        cut_message = await service.ask({**MESSAGES, **failing}, route="/v1/messages")
    assert response.json["error"]["code"] == "context_length_exceeded"
    error = anthropic.types.ErrorResponse.model_validate(message.json).error
    assert error.type == "invalid_request_error" and "prompt is too long" in error.message
    assert "fail" in responses.ResponseErrorEvent.model_validate(cut_response.records[-1]).message
    assert (
        anthropic.types.ErrorResponse.model_validate(cut_message.records[-1]).error.type
        == "api_error"
    )
    assert b"event: error\ndata: " in cut_message.body


async def test_truncation_leaves_room_for_a_reply(local, tiny):
    turns = [("user", "a" * 400), ("assistant", "b"), ("user", "c")]
    items = [{"role": role, "content": text} for role, text in turns]
    body = {"input": items, "truncation": "auto", "client_metadata": {"a": "b"}}
    async with local("async", ScriptedEngine(tiny.base, models.byte_tokenizer())) as service:
        replies = [await service.ask({**body, "max_output_tokens": n}) for n in (None, 200, 12)]
        lone = await service.ask({**body, "input": "a" * 600})
    last = len(models.ids_of("user: c\nassistant:"))
    whole = last + len(f"user: {'a' * 400}\nassistant: b\n")
    assert [reply.json["usage"]["input_tokens"] for reply in replies] == [last, last, whole]
    assert lone.status == 400 and "prompt is too long" in lone.error

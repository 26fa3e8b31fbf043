"""Replies and events against the OpenAPI documents of the three APIs, which llm-comply ships."""

import functools
import importlib.resources
import json

import jsonschema
import pytest
from llm_comply.schema import SSE_EVENT_TO_SCHEMA

from tests.support import agents, models
from tests.support.agents import BODIES, ROUTES
from tests.support.scripted import ScriptedEngine

FILES = {"chat": "openai_chat", "responses": "openresponses", "anthropic": "anthropic"}
WHOLE = {
    "chat": "CreateChatCompletionResponse",
    "responses": "ResponseResource",
    "anthropic": "Message",
}
TURN = "<think>Hm.</think>Wait." + agents.written({"city": "Oslo"})
CASES = {
    "a whole turn": {"custom_data": {"say": TURN}},
    "cut off": {"custom_data": {"say": TURN}, "max_tokens": 3},
    "failed": {"custom_data": {"say": TURN, "fail_at": 8}},
    "refused": {"temperature": -1},
}


def _with_nulls(value):
    """OpenAPI 3.0 says `nullable`, which JSON Schema does not know."""
    if isinstance(value, list):
        return [_with_nulls(item) for item in value]
    if not isinstance(value, dict):
        return value
    schema = {key: _with_nulls(item) for key, item in value.items()}
    return {"anyOf": [schema, {"type": "null"}]} if value.get("nullable") is True else schema


@functools.cache
def components(api):
    file = importlib.resources.files("llm_comply") / "specs" / f"{FILES[api]}.json"
    return _with_nulls(json.loads(file.read_bytes())["components"])


def check(api, name, record):
    schema = {"$ref": f"#/components/schemas/{name}", "components": components(api)}
    errors = jsonschema.Draft202012Validator(schema).iter_errors(record)
    assert not [(error.json_path, error.message) for error in errors]


def check_event(api, record):
    if api == "responses":
        # Open Responses has these two events under another name than OpenAI and its SDK.
        kind = record["type"].replace("response.reasoning_text", "response.reasoning")
        check(api, SSE_EVENT_TO_SCHEMA[kind], {**record, "type": kind})
    elif "error" in record:
        check(api, "ErrorResponse", record)
    else:
        name = "CreateChatCompletionStreamResponse" if api == "chat" else "MessageStreamEvent"
        check(api, name, record)


@pytest.fixture
async def service(local, tiny):
    engine = ScriptedEngine(tiny.base, models.byte_tokenizer())
    async with local("async", engine, response_template=json.dumps(agents.FULL_TEMPLATE)) as opened:
        yield opened


@pytest.mark.parametrize("api", list(BODIES))
async def test_every_reply_event_and_error_fits_its_schema(service, api):
    for case, fields in CASES.items():
        for stream in (False, True):
            body = {**BODIES[api], **fields, "stream": stream}
            if api == "chat":
                body.update(logprobs=True, top_logprobs=1)
            answer = await service.ask(body, route=ROUTES[api])
            has_failed = case == "refused" or (case == "failed" and not stream)
            assert (answer.status != 200) == has_failed, (case, answer)
            if has_failed:
                check("chat" if api == "responses" else api, "ErrorResponse", answer.json)
            elif stream:
                for record in answer.records:
                    check_event(api, record)
            else:
                check(api, WHOLE[api], answer.json)


async def test_a_plain_chats_stream_fits_its_schema(service):
    body = {"messages": agents.QUESTION, "stream": True, "stream_options": {"include_usage": True}}
    answer = await service.ask(body, route=ROUTES["chat"])
    assert len(answer.records) > 3
    for record in answer.records:
        check_event("chat", record)


@pytest.mark.parametrize(
    "fields",
    [
        {"tool_choice": agents.NAMED["chat"]},
        {"tool_choice": {"type": "allowed_tools", "tools": [{"name": "weather"}]}},
        {"tools": [], "text": {"format": {"type": "json_object"}}, "reasoning": {"effort": "low"}},
    ],
)
async def test_what_a_response_repeats_fits_its_schema(service, fields):
    body = {**BODIES["responses"], **fields, "custom_data": {"say": '{"city": "Oslo"}'}}
    check("responses", "ResponseResource", (await service.ask(body)).json)


async def test_a_namespace_that_was_sent_with_no_description_is_repeated_with_one(service):
    tools = [{"type": "namespace", "name": "sky", "tools": BODIES["responses"]["tools"]}]
    answer = await service.ask({"input": "a", "tools": tools, "custom_data": {"say": "No."}})
    assert agents.turn("responses", answer).text == "No."

"""Reasoning budgets and strict calls, on the torch engine with a model that follows a script."""

import json

import jsonschema
import pytest

from tests.support import agents, forcing
from tests.support.agents import BODIES, ROUTES, turn
from tests.support.deployments import deploy

BUDGETS = {
    "chat": {"thinking_token_budget": 12},
    "responses": {"thinking_token_budget": 12},
    "anthropic": {"thinking": {"type": "enabled", "budget_tokens": 12}},
}


@pytest.fixture(scope="module")
async def service(tiny, tmp_path_factory):
    options = {"model_py": forcing.IN_PARTS, "response_template": json.dumps(agents.FULL_TEMPLATE)}
    async with deploy(
        tmp_path_factory.mktemp("steered"), "torch", tiny.base, {}, **options
    ) as local:
        yield local


async def ask(service, api, stream, parts, **fields):
    body = {**BODIES[api], **fields, "stream": stream, "temperature": 0, "max_tokens": 120}
    return turn(
        api, await service.ask({**body, "custom_data": {"parts": parts}}, route=ROUTES[api])
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", list(BODIES))
async def test_a_spent_budget_closes_the_reasoning_and_the_model_answers(service, api, stream):
    read = await ask(service, api, stream, ["<think>Hmmmmmmmmmmmmmm", "Four."], **BUDGETS[api])
    assert (read.reasoning, read.text) == ("Hmmmm", "Four.")
    read = await ask(service, api, stream, ["<think>H</think>Four, I think."], **BUDGETS[api])
    assert (read.reasoning, read.text) == ("H", "Four, I think.")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", list(BODIES))
async def test_a_strict_call_that_the_model_chose_follows_its_schema(service, api, stream):
    (tool,) = BODIES[api]["tools"]
    strict = (
        {"function": {**tool["function"], "strict": True}} if api == "chat" else {"strict": True}
    )
    parts = ["Wait." + agents.written({"city": "Rome"}), '{"city": "Rome"}', "}</tool_call>"]
    read = await ask(service, api, stream, parts, tools=[{**tool, **strict}])
    ((name, arguments),) = read.calls
    assert (read.text, name) == ("Wait.", "weather")
    jsonschema.validate(json.loads(arguments), agents.SCHEMA)


async def test_a_strict_call_cannot_hide_its_arguments_in_a_string(service):
    tools = [{"function": {"name": "weather", "parameters": agents.SCHEMA, "strict": True}}]
    parts = [agents.written('{"city": "Rome"}'), '{"city": "Rome"}', "}</tool_call>"]
    ((_, arguments),) = (await ask(service, "chat", False, parts, tools=tools)).calls
    jsonschema.validate(json.loads(arguments), agents.SCHEMA)

"""A real model that calls tools by itself, with no parser named."""

import json

import pytest

from tests.support.agents import BODIES, ROUTES, SCHEMA, turn
from tests.support.deployments import deploy

pytestmark = pytest.mark.long
MODEL = "ibm-granite/granite-4.0-350m"
ENGINES = ["torch", pytest.param("vllm", marks=pytest.mark.vllm)]


async def calls(local, api, city, **more):
    question = [{"role": "user", "content": f"What is the weather in {city}?"}]
    limit = "max_output_tokens" if api == "responses" else "max_tokens"
    body = {**BODIES[api], "input" if api == "responses" else "messages": question, **more}
    read = turn(api, await local.ask({**body, "temperature": 0, limit: 48}, route=ROUTES[api]))
    assert read.text == ""
    return [(name, json.loads(arguments)) for name, arguments in read.calls]


@pytest.mark.parametrize("engine", ENGINES)
async def test_it_chooses_a_call_in_each_api_and_a_strict_one_fits_its_schema(engine, tmp_path):
    async with deploy(tmp_path, engine, MODEL, {}, max_model_len=512) as local:
        for api in BODIES:
            made = await calls(local, api, "Bern", stream=api == "responses")
            assert made == [("weather", {"city": "Bern"})], api

        # The model writes the whole name unless a constraint stops it.
        schema = {**SCHEMA, "properties": {"city": {"type": "string", "maxLength": 3}}}
        for strict in (False, True):
            function = {"name": "weather", "parameters": schema, "strict": strict}
            tools = [{"type": "function", "function": function}]
            ((_, arguments),) = await calls(local, "chat", "Paris", tools=tools)
            assert (len(arguments["city"]) <= 3) == strict

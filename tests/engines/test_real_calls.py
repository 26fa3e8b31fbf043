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


@pytest.mark.parametrize("engine", ENGINES)
async def test_it_puts_its_own_input_into_a_custom_tools_grammar(engine, tmp_path):
    """It first writes 2020/12/25, and 4 + 12."""
    tasks = [
        ("What day was Christmas of 2020? Call the tool.", "pick_date", "Pick a date"),
        ("Use the calculator to add four and twelve.", "calc", "Evaluates an expression"),
    ]
    grammars = [
        ("regex", r"\d{2}/\d{2}/\d{4}"),
        ("lark", 'start: INT (" " ("plus"|"times") " " INT)*\n%import common.INT'),
    ]
    inputs = []
    async with deploy(tmp_path, engine, MODEL, {}, max_model_len=512) as local:
        for (question, name, description), (syntax, definition) in zip(
            tasks, grammars, strict=True
        ):
            grammar = {"type": "grammar", "syntax": syntax, "definition": definition}
            tool = {"type": "custom", "name": name, "description": description, "format": grammar}
            body = {"input": question, "tools": [tool], "temperature": 0, "max_output_tokens": 96}
            (call,) = (await local.ask(body, route=ROUTES["responses"])).json["output"]
            inputs.append(call["input"])
    assert inputs == ["12/25/2020", "4 plus 12"]

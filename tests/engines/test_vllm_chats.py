"""Chats on vLLM's renderer and parsers, beside the other engines'."""

import asyncio
import copy
import json

import pytest
from hypothesis import strategies as st

from tests.dialects.test_tools import APIS, MARKERS, STEPS, both_ways
from tests.engines.test_vllm import vllm_parsers
from tests.support import agents, forcing, models
from tests.support.agents import BODIES, ROUTES, turn, written
from tests.support.client import lmi
from tests.support.deployments import deploy
from tests.support.local import serving
from tests.support.properties import for_all
from tests.support.scripted import ScriptedEngine

pytestmark = pytest.mark.vllm
ONLY_194 = {"type": "integer", "multipleOf": 97, "minimum": 100, "maximum": 200}


@pytest.mark.parametrize("tool_parser", ["hermes", None])
async def test_calls_stream_after_reasoning(tiny, tmp_path, tool_parser):
    options = {"reasoning_parser": "deepseek_r1"}
    calls = [{"city": "Zürich", "days": [1, 2]}, {"city": 'O"slo'}]
    said = json.dumps([{"name": "weather", "arguments": call} for call in calls])
    if tool_parser:
        options["tool_call_parser"] = tool_parser
        said = "\n".join(written(call, separators=(",", ":")) for call in calls)
    async with with_parsers(tmp_path, tiny.base, **options) as local:
        for api, route in ROUTES.items():
            script = {"say": f"<think>Two.</think>{said}", "steps": [3, 1, 7]}
            body = {**BODIES[api], "custom_data": script}
            if not tool_parser:
                body["tool_choice"] = agents.REQUIRED[api]
            for limit in (3, 50, 90, 400):
                body["max_tokens"] = limit
                whole, stream = [
                    await local.ask({**body, "stream": s}, route=route) for s in (0, 1)
                ]
                assert turn(api, whole) == turn(api, stream)
            read = turn(api, stream)
            assert (read.reasoning, [json.loads(call[1]) for call in read.calls]) == ("Two.", calls)
            assert b':"y"' in stream.body  # a letter of the arguments, by itself


def with_parsers(folder, base, **options):
    add_parser, tokenizer = vllm_parsers(folder, base, **options)
    engine = ScriptedEngine(base, tokenizer)
    engine.add_parser = add_parser
    engine.amend(defers_constraints=True)
    return serving(folder, engine)


@pytest.fixture
def with_hermes(tiny, tmp_path):
    options = {"tool_call_parser": "hermes", "reasoning_parser": "deepseek_r1"}
    return with_parsers(tmp_path, tiny.base, **options)


@pytest.mark.parametrize("before", ["", "Wait."])
async def test_a_broken_call_that_is_not_json_comes_back_once(tiny, tmp_path, before):
    value = "<arg_value>a</tool_call>b</arg_value>"
    said = f"{before}<tool_call>weather\n<arg_key>city</arg_key>\n{value}\n</tool_call>"
    async with with_parsers(tmp_path, tiny.base, tool_call_parser="glm45") as service:
        read = turn("chat", await service.ask({**BODIES["chat"], "custom_data": {"say": said}}))
    assert (read.text, read.calls) == (said, [])


@APIS
async def test_markers_inside_a_calls_strings_stay_in_the_call(with_hermes, api):
    async def check(case):
        values, steps = case
        calls = [{"city": value} for value in values]
        said = "<think>Hm.</think>Wait." + "\n".join(map(written, calls))
        read, _ = await both_ways(service, api, said, steps, max_tokens=400)
        assert (read.reasoning, read.text.strip()) == ("Hm.", "Wait.")
        assert [json.loads(arguments) for _, arguments in read.calls] == calls

    async with with_hermes as service:
        await check((["a</tool_call>b"], [1]))
        values = st.lists(MARKERS, min_size=1, max_size=2)
        await for_all(st.tuples(values, STEPS), check, examples=20)


@APIS
@pytest.mark.parametrize(
    ("reasoning", "said", "text"),
    [
        ("The Q: is easy", "Four Q: more", "Four"),
        ("hm", "Use <think> and </think>.", "Use <think> and </think>."),
        ("hm", "So.<tool_call>oops</tool_call> Sorry.", "So.<tool_call>oops</tool_call> Sorry."),
    ],
)
async def test_the_answer_after_reasoning_is_whole(with_hermes, api, reasoning, said, text):
    async with with_hermes as service:
        read, _ = await both_ways(service, api, f"<think>{reasoning}</think>{said}", stop=["Q:"])
    assert (read.reasoning, read.text.strip(), read.calls) == (reasoning, text, [])


async def test_the_torch_engine_uses_vllms_parsers(tiny, tmp_path):
    said = "<think>Hm.</think>Wait." + written({"city": "Oslo"})
    ids = [*models.byte_tokenizer().encode(said, add_special_tokens=False), models.EOS]
    options = {"tool_call_parser": "hermes", "reasoning_parser": "deepseek_r1"}
    async with deploy(
        tmp_path, "torch", tiny.base, {}, model_py=forcing.MODEL_PY, **options
    ) as local:
        body = {**BODIES["responses"], "stream": True, "custom_data": {"force": ids}}
        read = turn("responses", await local.ask(body))
    assert read == ("Hm.", "Wait.", [("weather", '{"city": "Oslo"}')], "completed")


async def test_a_tagged_argument_gets_the_type_that_a_reference_gives_it(tiny, tmp_path):
    schema = {
        "properties": {"place": {"$ref": "#/$defs/Place"}, "days": {"$ref": "#/$defs/Days"}},
        "$defs": {"Place": agents.SCHEMA, "Days": {"type": "integer"}},
    }
    tools = [{"function": {"name": "weather", "parameters": schema}}]
    said = agents.tagged({"place": '{"city": "Oslo"}', "days": 3})
    async with with_parsers(tmp_path, tiny.base, tool_call_parser="qwen3_coder") as service:
        body = {**BODIES["chat"], "tools": tools, "max_tokens": 200, "custom_data": {"say": said}}
        ((_, arguments),) = turn("chat", await service.ask(body)).calls
    assert json.loads(arguments) == {"place": {"city": "Oslo"}, "days": 3}


@pytest.mark.gpu_runner
@pytest.mark.parametrize("first", ["multiple", pytest.param("tag", marks=pytest.mark.long)])
async def test_the_first_constraint_does_not_choose_the_library_for_all(tiny, tmp_path, first):
    """Only llguidance applies multipleOf, and only xgrammar takes this form of structural tag."""
    tag = {"type": "structural_tag", "format": {"type": "const_string", "value": "yes"}}
    constraints = {"multiple": {"json": ONLY_194}, "tag": {"structural_tag": json.dumps(tag)}}
    expected = {"multiple": "194", "tag": "yes"}

    async def ask(name):
        answer = await local.ask(lmi("Hi", 8, adapter_id="a", structured_outputs=constraints[name]))
        assert answer.status == 200 and answer.text.strip() == expected[name], answer

    async with deploy(tmp_path, "vllm", tiny.base, {"a": tiny.a}) as local:
        await ask(first)
        await asyncio.gather(*map(ask, [*constraints] * 2))


@pytest.mark.long
async def test_a_library_that_needs_a_wider_mask_fails_only_its_own_request(tmp_path):
    base, tokenizer = models.build(tmp_path / "base"), copy.deepcopy(models.byte_tokenizer())
    tokenizer.add_tokens([f"<extra{number}>" for number in range(64)])
    tokenizer.save_pretrained(base)
    async with deploy(tmp_path / "served", "vllm", base, {}) as local:
        refused = await local.ask(lmi("Hi", 8, guided_json=ONLY_194))
        served = await local.ask(lmi("Hi", 8, guided_regex="yes"))
    assert refused.status == 400 and "guided_json" in refused.error
    assert served.text == "yes"

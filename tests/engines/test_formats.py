"""Finding a model's formats at load. The replies here are written by hand, as models write them."""

import contextlib
import json
import logging
import shutil
import subprocess
import sys

import pytest

from slotwise.engines import formats
from slotwise.settings import load
from tests.support import models
from tests.support.agents import BODIES, NAMED, QUESTION, ROUTES, turn, written
from tests.support.local import serving
from tests.support.scripted import ScriptedEngine
from tests.support.servers import write_model_dir

OSLO = [("weather", {"city": "Oslo"})]
JSON_CALL = written({"city": "Oslo"})
TAGGED_CALL = (
    "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n"
    "</tool_call>"
)
_IN_JSON = '<tool_call>{"name": "{{ f.name }}", "arguments": {{ f.arguments|tojson }}}</tool_call>'
_THOUGHT = "{% if m.reasoning %}<think>{{ m.reasoning }}</think>{% endif %}"


def template(call=_IN_JSON, thought="", prompt=""):
    return (
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<{{ m.role }}>"
        + thought
        + "{{ m.content or '' }}{% for c in m.tool_calls or [] %}{% set f = c.function %}"
        + call
        + "{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}<assistant>"
        + prompt
        + "{% endif %}"
    )


@pytest.fixture
def serve(tiny, tmp_path, monkeypatch, caplog):
    """Serve a chat template on the scripted engine, as if the formats were sought for `engine`."""

    @contextlib.asynccontextmanager
    async def serve_(source, engine="torch", has_vllm=False, tags=(), **options):
        if not has_vllm:
            monkeypatch.setattr(formats, "package_folder", lambda _: None)
        tokenizer = models.byte_tokenizer()
        tokenizer.chat_template = source
        tokenizer.add_tokens(list(tags))
        scripted = ScriptedEngine(tiny.base, tokenizer)
        scripted.amend(context_length=8192, vocab_size=len(tokenizer))
        write_model_dir(tmp_path, "async", model_id=tiny.base, llm_engine="torch", **options)
        settings = load.for_native_host(tmp_path, {}).model_copy(update={"engine": engine})
        monkeypatch.setattr(formats, "log", logging.getLogger("found"))
        with caplog.at_level("INFO", "found"):
            formats.equip(settings, scripted)
        async with serving(tmp_path, scripted) as local:
            local.found = [record.message for record in caplog.records if record.name == "found"]
            yield local

    return serve_


async def ask(local, said, body=BODIES["chat"], **more):
    body = {**body, "max_tokens": 400, "custom_data": {"say": said}, **more}
    return await local.ask(body, route=ROUTES["chat"])


async def read(local, said, body=BODIES["chat"], **more):
    whole, stream = [
        turn("chat", await ask(local, said, body, stream=streams, **more))
        for streams in (False, True)
    ]
    assert whole == stream
    calls = [(name, json.loads(text)) for name, text in whole.calls]
    return whole.reasoning.strip(), whole.text, calls


_TAGS = (
    "{% for k, v in f.arguments.items() %}<arg={{ k }}>{{ v if v is string else v|tojson }}</arg>"
)


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (_IN_JSON, JSON_CALL),
        ("[CALL]{{ f.name }}[WITH]{{ f.arguments|tojson }}", '[CALL]weather[WITH]{"city":"Oslo"}'),
        (
            "<use={{ f.name }}>" + _TAGS + "{% endfor %}</use>",
            "<use=weather><arg=city>Oslo</arg></use>",
        ),
    ],
)
async def test_calls_are_read_as_the_template_writes_them(serve, call, said):
    async with serve(template(call)) as local:
        assert local.found == [
            "tool calls: read by a response template derived from the chat template"
        ]
        assert await read(local, f"Wait.{said}{said}") == ("", "Wait.", OSLO * 2)
        assert await read(local, "No.") == ("", "No.", [])


@pytest.mark.parametrize(("prompt", "opening"), [("", "<think>"), ("<think>\n", "")])
async def test_a_thought_is_read_whoever_opens_it(serve, prompt, opening):
    async with serve(template(thought=_THOUGHT, prompt=prompt)) as local:
        assert await read(local, f"{opening}Hm.</think>{JSON_CALL}") == ("Hm.", "", OSLO)
        plain = {"messages": QUESTION}
        assert await read(local, f"{opening}Hm.</think>No.", plain) == ("Hm.", "No.", [])


async def test_a_found_format_lets_a_budget_close_the_reasoning(serve):
    async with serve(template(thought=_THOUGHT, prompt="<think>")) as local:
        thinking = {"type": "enabled", "budget_tokens": 4}
        body = {"messages": QUESTION, "max_tokens": 40, "thinking": thinking}
        body["custom_data"] = {"say": "abcdeNo."}  # the marker takes the place of one token
        reply = turn("anthropic", await local.ask(body, route=ROUTES["anthropic"]))
    assert (reply.reasoning, reply.text) == ("abcd", "No.")


async def test_reasoning_stays_in_the_text_if_it_is_turned_off(serve):
    async with serve(template(thought=_THOUGHT), enable_reasoning="false") as local:
        assert await read(local, "<think>a</think>b") == ("", "<think>a</think>b", [])


@pytest.mark.parametrize("engine", ["torch", pytest.param("vllm", marks=pytest.mark.vllm)])
async def test_a_plain_chat_on_a_model_that_does_not_reason_is_not_parsed(serve, engine):
    said = f" <think>a</think>{JSON_CALL}\n"
    async with serve(template(), engine, has_vllm=engine == "vllm") as local:
        assert await read(local, JSON_CALL) == ("", "", OSLO)
        assert await read(local, said, {"messages": QUESTION}) == ("", said, [])


async def test_if_nothing_fits_only_a_choice_of_tools_is_refused(serve):
    async with serve(template("<do>{{ f.name }} {{ f.arguments.values() | join }}</do>")) as local:
        assert local.found == [
            "tool calls: no format fits; set option.tool_call_parser or option.response_template"
        ]
        refused = await ask(local, "")
        assert refused.status == 400 and "option.tool_call_parser" in refused.error
        assert await read(local, '{"city": "Oslo"}', tool_choice=NAMED["chat"]) == ("", "", OSLO)


async def test_a_named_template_wins_with_a_warning_if_it_fails(serve):
    calls = {"open": "<c>", "close": "</c>", "content": "json"}
    named = json.dumps({"start_anchor": "<assistant>", "fields": {"tool_calls": calls}})
    async with serve(template(), response_template=named) as local:
        assert local.found == [
            "the response template does not read back a call as the chat template writes it"
        ]
        assert await read(local, JSON_CALL.replace("tool_call", "c")) == ("", "", OSLO)


@pytest.mark.vllm
@pytest.mark.parametrize(("name", "warnings"), [("hermes", 0), ("pythonic", 1)])
async def test_a_named_parser_is_not_replaced_and_is_warned_of_if_it_fails(serve, name, warnings):
    async with serve(template(), has_vllm=True, tool_call_parser=name) as local:
        warning = f"option.tool_call_parser={name} does not read back a call"
        assert local.found == [f"{warning} as the chat template writes it"] * warnings
        assert not local.engine.info.response_template


@pytest.mark.vllm
async def test_a_found_reasoning_parser_leaves_a_constrained_reply_alone(serve):
    source, tags = template(thought=_THOUGHT, prompt="<think>"), ["<think>", "</think>"]
    async with serve(source, "vllm", has_vllm=True, tags=tags) as local:
        local.engine.amend(defers_constraints=True)
        assert [line.rpartition(" ")[0] for line in local.found] == [
            "tool calls: read by vLLM's parser",
            "reasoning: read by vLLM's parser",
        ]
        assert await read(local, f"Hm.</think>{JSON_CALL}") == ("Hm.", "", OSLO)
        body = {"messages": QUESTION, "response_format": {"type": "json_object"}}
        assert await read(local, "{}", body) == ("", "{}", [])


async def test_vllm_is_not_sought_on_torch_where_a_derived_template_fits(serve, monkeypatch):
    monkeypatch.setattr(formats, "package_folder", lambda _: pytest.fail("vLLM was sought"))
    async with serve(template(thought=_THOUGHT), has_vllm=True) as local:
        assert len(local.found) == 2


def test_check_says_what_was_found(run, tiny, tmp_path):
    shutil.copytree(tiny.base, tmp_path / "model")
    (tmp_path / "model" / "chat_template.jinja").write_text(template(thought=_THOUGHT))
    write_model_dir(tmp_path / "model", "async", llm_engine="torch")
    said = run("check", tmp_path / "model").out
    assert "tool calls: read by a response" in said and "reasoning: read by a response" in said


@pytest.fixture(scope="session")
def real_templates(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trl")
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile"]
    subprocess.run([*install, "--target", folder, "trl==1.20.0"], check=True)
    return folder / "trl" / "chat_templates"


_GLM_CALL = "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>"
_GEMMA_CALL = '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|>'
# What each family writes before a call, if it reasons, and the call.
FAMILIES = {
    "qwen2_5": ("", JSON_CALL),
    "qwen3": ("<think>\nHm.\n</think>\n\n", JSON_CALL),
    "qwen3_thinking_2507": ("Hm.\n</think>\n\n", JSON_CALL),
    "qwen3_coder": ("", TAGGED_CALL),
    "qwen3_6": ("Hm.\n</think>\n\n", TAGGED_CALL),
    "nemotron_3_nano": ("Hm.\n</think>\n", TAGGED_CALL),
    "llama3_1": ("", '{"name": "weather", "parameters": {"city": "Oslo"}}'),
    "glm4_7": ("Hm.</think>", _GLM_CALL),
    "gemma4": ("<|channel>thought\nHm.\n<channel|>", _GEMMA_CALL),
    "mistral_medium_3_5": ("[THINK]Hm.[/THINK]", '[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}'),
}
_ONE_TOKEN = (
    "<think> </think> <tool_call> </tool_call> <|python_tag|> <|channel> <channel|> <|tool_call> "
    '<tool_call|> <|"|> [THINK] [/THINK] [TOOL_CALLS] [ARGS]'
).split()


@pytest.mark.long
@pytest.mark.parametrize("engine", ["torch", pytest.param("vllm", marks=pytest.mark.vllm)])
@pytest.mark.parametrize("family", FAMILIES)
async def test_the_real_templates_of_the_main_families(serve, real_templates, family, engine):
    source = (real_templates / f"{family}.jinja").read_text()
    thought, call = FAMILIES[family]
    function = {**BODIES["chat"]["tools"][0]["function"], "description": "Tells the weather"}
    tools = [{"type": "function", "function": function}]
    async with serve(source, engine, has_vllm=engine == "vllm", tags=_ONE_TOKEN) as local:
        reasoning = "Hm." if thought else ""
        assert await read(local, thought + call, tools=tools) == (reasoning, "", OSLO)
        *parts, calls = await read(local, thought + "No.", tools=tools)
        assert ([part.strip() for part in parts], calls) == ([reasoning, "No."], [])

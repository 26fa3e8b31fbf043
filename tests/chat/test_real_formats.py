"""Chat and response templates that behave as those of well-known model families do."""

import json

import pydantic
import pytest

from slotwise.chat.schemas import inlined
from slotwise.common.errors import RequestError
from slotwise.dialects.fields import Fields
from slotwise.dialects.openai.messages import read_conversation
from tests.support import models
from tests.support.agents import BODIES, ROUTES, turn
from tests.support.conversations import preparer
from tests.support.scripted import ScriptedEngine

_NAMED_OUTSIDE = {
    "repeats": True,
    "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
}
TAGGED = {  # like Qwen 3.5's
    "tool_calls": {
        "open_pattern": r"<call=(?P<name>\w+)>",
        "close": "</call>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<arg=(?P<key>\w+)>(?P<value>.*?)</arg>"},
        **_NAMED_OUTSIDE,
    }
}
CLOSED_BY_END_TOKEN = {  # like Llama 3's
    "tool_calls": {
        "open_pattern": r'\{"name": "(?P<name>\w+)", "parameters": ',
        "close": "}</s>",
        "content": "json",
        **_NAMED_OUTSIDE,
    }
}
OPENED_BY_LOOKING_AHEAD = {  # like GLM's
    "thinking": {"open_pattern": r"(?=[\s\S]*?</think>)", "close_pattern": r"</think>\s*"},
    **TAGGED,
}
QUESTION = {"role": "user", "content": "Hi"}


@pytest.fixture
def read(local, tiny, tmp_path):
    """Return the reasoning, the text and the calls of a reply, which its stream must repeat."""

    async def read_(fields, said, **more):
        template = tmp_path / "response.json"
        template.write_text(json.dumps({"start_anchor": "assistant:", "fields": fields}))
        engine = ScriptedEngine(tiny.base, models.byte_tokenizer())
        engine.amend(context_length=1024)
        body = {**BODIES["chat"], "max_tokens": 99, "custom_data": {"say": said}, **more}
        async with local("async", engine, response_template=template) as service:
            whole, stream = [
                turn("chat", await service.ask({**body, "stream": streams}, route=ROUTES["chat"]))
                for streams in (False, True)
            ]
        assert whole == stream
        return whole.reasoning, whole.text, [(name, json.loads(text)) for name, text in whole.calls]

    return read_


def printed(template, **body):
    ids = preparer(template).render(read_conversation(Fields(body))).token_ids
    return models.byte_tokenizer().decode(ids)


@pytest.mark.parametrize(
    "said",
    [
        "<call=weather><arg=city>a </call> b</arg></call>",
        "<call=weather><arg=city>a </arg> b</arg></call>",
        "<call=weather><arg=city>Oslo</call>",
        "<call=weather><arg=day>1</arg><arg=city>Os",
        '<call=weather>{"city": "Oslo"}</call>',
    ],
)
async def test_a_tagged_call_that_would_lose_an_argument_is_text(read, said):
    assert await read(TAGGED, said) == ("", said, [])


async def test_a_whole_tagged_call_is_a_call(read):
    said = "<call=weather>\n<arg=city>Oslo</arg>\n</function></call><call=now></call>"
    assert await read(TAGGED, said) == ("", "", [("weather", {"city": "Oslo"}), ("now", {})])


@pytest.mark.parametrize("arguments", [{"city": "Oslo"}, {"name": "other", "arguments": {"a": 1}}])
async def test_a_call_that_the_end_token_closes_has_its_own_name_and_arguments(read, arguments):
    said = json.dumps({"name": "weather", "parameters": arguments})
    assert await read(CLOSED_BY_END_TOKEN, said) == ("", "", [("weather", arguments)])


async def test_the_end_token_is_not_in_the_text_of_a_broken_call(read):
    said = '{"name": "weather", "parameters": {Oslo}}'
    assert await read(CLOSED_BY_END_TOKEN, said) == ("", said, [])


@pytest.mark.parametrize("answer", ["Use </think> here.", "4", ""])
async def test_reasoning_that_a_pattern_opens_ends_once(read, answer):
    assert await read(OPENED_BY_LOOKING_AHEAD, f"hm</think>{answer}") == ("hm", answer, [])


def test_a_system_message_is_text_where_only_other_roles_take_parts():
    template = (
        "{% for m in messages %}{% if m.role == 'system' %}{{ m.content | trim }}{% else %}"
        "{% for part in m.content %}{{ part.text }}{% endfor %}{% endif %}|{% endfor %}"
    )
    messages = [{"role": "system", "content": "Be brief."}, QUESTION]
    assert printed(template, messages=messages) == "Be brief.|Hi|"


@pytest.mark.parametrize(
    ("answer", "kept"),
    [
        ({"content": "Use <think> and </think>."}, "Use <think> and </think>."),
        ({"content": "End with </think>.", "reasoning": "hm"}, "End with </think>."),
        ({"content": "<think>hm</think>Four"}, "Four"),
        ({"content": "hm</think>Four"}, "Four"),
    ],
)
def test_an_earlier_answer_loses_only_its_reasoning(answer, kept):
    template = "{% for m in messages %}{{ m.content.split('</think>')[-1] }}|{% endfor %}"
    prompt = printed(template, messages=[QUESTION, {"role": "assistant", **answer}, QUESTION])
    assert prompt.replace("\u2060", "") == f"Hi|{kept}|Hi|"


class Place(pydantic.BaseModel):
    postcode: str


class Trip(pydantic.BaseModel):
    to: Place


class Tree(pydantic.BaseModel):
    branches: list["Tree"]


class Garden(pydantic.BaseModel):
    place: Place | None
    tree: Tree


async def test_a_tagged_argument_has_the_type_that_its_schema_refers_to(read):
    tools = [{"function": {"name": "plant", "parameters": Garden.model_json_schema()}}]
    garden = {"place": {"postcode": "1"}, "tree": {"branches": []}}
    arguments = "".join(f"<arg={key}>{json.dumps(value)}</arg>" for key, value in garden.items())
    said = f"<call=plant>{arguments}</call>"
    assert await read(TAGGED, said, tools=tools) == ("", "", [("plant", garden)])


def test_definitions_whose_copies_would_be_huge_are_not_written_out():
    properties = {str(number): {"$ref": "#/$defs/Long"} for number in range(200)}
    schema = {"properties": properties, "$defs": {"Long": {"description": "word " * 2000}}}
    assert inlined(schema) == schema


def test_a_tools_definitions_reach_a_template_that_prints_only_its_properties():
    template = (
        "{% for t in tools %}{{ t.function.name }} {{ t.function.description }}"
        "{{ t.function.parameters.properties | tojson }}{% endfor %}{{ messages[0].content }}"
    )

    def prompt(schema, template):
        tool = {"type": "function", "function": {"name": "go", "parameters": schema}}
        return printed(template, messages=[QUESTION], tools=[tool])

    trip = Trip.model_json_schema()
    assert json.dumps({"to": Place.model_json_schema()}) in prompt(trip, template)
    assert json.dumps(trip) in prompt(trip, "{{ tools | tojson }}{{ messages[0].content }}")
    with pytest.raises(RequestError, match=r"a tool whose schema has \$defs"):
        prompt({"properties": {}, **Tree.model_json_schema()}, template)

"""Existing model.py files, under real DJL."""

import functools
import shutil

import pytest

from tests.servers.conftest import new_server
from tests.support.client import lmi, post, together

pytestmark = pytest.mark.djl

ROLLING = """
import json

import slotwise
from djl_python import Input
from djl_python.encode_decode import decode
from djl_python.input_parser import input_formatter
from djl_python.output_formatter import output_formatter
from djl_python.request_io import TextGenerationOutput, TextInput


@input_formatter
def read(item: Input, **kwargs):
    body = decode(item, item.get_property("Content-Type"))
    request = TextInput()
    request.input_text = body["question"]
    request.parameters = {"stream": body.get("live", False), "mood": body.get("mood")}
    request.adapters = kwargs["adapter_registry"].get(body.get("tenant"))
    return request


@output_formatter
def write(output: TextGenerationOutput):
    sequence = output.sequences[output.best_sequence_index]
    token, index, first, last = sequence.get_next_token()
    if output.input.parameters["mood"] == "angry":
        raise ValueError("no")
    if output.input.parameters["stream"]:
        return json.dumps([token.text, first, last]) + "\\n"
    if not output.finished:
        return ""
    text = "".join(token.text for token in sequence.tokens)
    return json.dumps([text, sequence.finish_reason, slotwise.current_request().id])
"""

ASYNC = """
import json

from djl_python.input_parser import input_formatter
from djl_python.output_formatter import output_formatter


@input_formatter
def read(payload: dict, tokenizer=None, **kwargs):
    if "question" in payload:
        payload["inputs"] = payload.pop("question").upper()
    return payload


@output_formatter
def write(response):
    if isinstance(response, str):
        data = response.removeprefix("data: ").strip()
        choices = [] if data == "[DONE]" else json.loads(data)["choices"]
        return {"piece": choices[0]["text"]} if choices else ""
    choice = response.choices[0]
    return {"said": choice.text if hasattr(choice, "text") else choice.message.content}
"""

OF_ADAPTER = """
from djl_python.output_formatter import output_formatter


@output_formatter
def write(response):
    return {"tenant_said": response.choices[0].text}
"""


def test_rolling_formatters(tiny, tmp_path):
    bodies = [
        {"question": "hi", "tenant": "a"},
        {"question": "ho", "live": True},
        {"wrong": "key"},
        {"question": "hi", "mood": "angry"},
    ]
    with new_server(tiny, tmp_path, "djl", "rolling", "scripted", model_py=ROLLING) as server:
        calls = [functools.partial(post, server, body, {"X-Request-Id": "r"}) for body in bodies]
        whole, live, unread, unwritten = together(calls)
    assert whole.json == ["11:hi", "eos_token", "r"]
    assert live.records == [["h", True, False], ["o", False, False], ["", False, True]]
    assert unread.status == 400 and "read raised KeyError" in unread.error
    assert unwritten.status == 500 and "write raised ValueError: no" in unwritten.error


def test_async_formatters_also_for_an_adapter(tiny, tmp_path):
    own = shutil.copytree(tiny.b, tmp_path / "own")
    (own / "model.py").write_text(OF_ADAPTER)
    options = {"model_py": ASYNC, "adapters": {"a": tiny.a, "own": own}}
    with new_server(tiny, tmp_path / "model", "djl", "async", "scripted", **options) as server:
        assert post(server, {"question": "hi"}).body == b'{"said": "HI"}\n'
        assert post(server, {"question": "hi", "adapters": "a"}).json == {"said": "11:HI"}
        assert post(server, {"question": "hi", "model": "own"}).json == {"tenant_said": "22:HI"}
        chat = {"messages": [{"role": "user", "content": "yo"}]}
        assert post(server, chat).json == {"said": "yo"}
        assert post(server, lmi("ab", stream=True)).records == [
            {"piece": p} for p in ("a", "b", "")
        ]
        assert post(server, {"question": 5}).status == 400

"""The examples in the docs, run as they are written."""

import json
import re
import subprocess

import pytest
from openai.types.chat import ChatCompletion

from tests.servers.conftest import on
from tests.support.client import lmi, parse_lines
from tests.support.deployments import deploy
from tests.support.djl import ROOT


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run(command, server):
    command = command.replace("http://127.0.0.1:8080", f"--silent --fail {server.url}")
    return subprocess.run(["bash", "-c", command], capture_output=True, check=True).stdout.decode()


@on("native-async-torch", "native-async-vllm", "djl-rolling-vllm")
def test_the_requests_page(server):
    commands = [
        block for block in blocks("docs/reference/requests.md", "sh") if block.startswith("curl")
    ]
    generated, chat, streamed, structured, called = (run(one, server) for one in commands)
    assert json.loads(generated)["details"]["generated_tokens"] <= 8
    assert ChatCompletion.model_validate_json(chat).choices[0].message.role == "assistant"
    assert parse_lines(streamed.splitlines())[-1]["choices"][0]["finish_reason"]
    content = ChatCompletion.model_validate_json(structured).choices[0].message.content
    assert json.loads(content)["mood"] in ("happy", "sad")
    (call,) = ChatCompletion.model_validate_json(called).choices[0].message.tool_calls
    assert call.function.name == "weather"
    assert json.loads(call.function.arguments)["city"] in ("Oslo", "Bern")


async def test_the_hooks_of_the_model_py_page(local):
    async with local(model_py=blocks("docs/reference/model-py.md", "python")[0]) as service:
        question = {"question": "Why?", "custom_data": {"say": "So.\nMore"}, "request_id": "r"}
        whole = await service.ask(question)
        streamed = await service.ask({**question, "stream": True})
    assert whole.json == {"answer": "So.", "id": "r"}
    assert "".join(record["part"] for record in streamed.records) == "So."


@pytest.mark.slow
async def test_the_logits_processor_of_the_model_py_page(tiny, tmp_path):
    code = blocks("docs/reference/model-py.md", "python")[1]
    async with deploy(tmp_path, "torch", tiny.base, {}, model_py=code) as local:
        (usual,) = (await local.ask(lmi("Hi", 1))).ids
        assert (await local.ask(lmi("Hi", 1, custom_data={"avoid": [usual]}))).ids != [usual]


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "CHANGELOG.md",
        *(str(p.relative_to(ROOT)) for p in sorted(ROOT.glob("docs/**/*.md"))),
    ],
)
def test_links_lead_to_a_file_and_a_heading(page):
    text = (ROOT / page).read_text()
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            slugs = [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
            assert anchor in slugs, f"{path}#{anchor}"

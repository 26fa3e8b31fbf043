"""The real Codex and Claude Code each finish a task with a tool call, and then a second turn.

`make test-coding-agents` runs this in a network namespace that has only loopback, since both
programs call home. Each scripted reply is given only if the step before it is in the prompt.
"""

import json
import os
import re
import shlex
import socket
import subprocess
import uuid
from pathlib import Path

import pytest

from tests.support import agents, djl, servers

KEY = "made-up-key"
TASK, FOLLOW_UP = "What does note.txt say?", "Thank you. Is that all?"


@pytest.fixture(scope="module")
def programs():
    interfaces = [name for _, name in socket.if_nameindex()]
    assert interfaces == ["lo"], "run make test-coding-agents, which takes the network away"
    return Path(os.environ["SLOTWISE_NODE_MODULES"])


@pytest.fixture(scope="module", params=["harmony", "template"])
def model(request):
    return request.param


@pytest.fixture(scope="module")
def server(programs, model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("agent")
    config = {"vocab_size": 264, "hidden_size": 8, "max_position_embeddings": 1 << 20}
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **config}))
    template = json.dumps(agents.FULL_TEMPLATE) if model == "template" else None
    servers.write_model_dir(
        folder, model_id=folder, llm_engine="torch", response_template=template, api_key=KEY
    )
    with servers.Server(folder, "native", module="tests.support.scripted_agent") as started:
        yield started


def reply(model, content):
    """Write a thought, and then a text or a call in the model's format."""
    is_text = isinstance(content, str)
    if model == "template":
        return "<think>Hm.</think>" + (content if is_text else agents.written(**content))
    start = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>"
    if is_text:
        return f"{start}final<|message|>{content}<|return|>"
    header = f"commentary to=functions.{content['name']} <|constrain|>json"
    return f"{start}{header}<|message|>{json.dumps(content['arguments'])}<|call|>"


def converse(server, model, folder, call, first, second, **variables):
    secret = uuid.uuid4().hex
    answer, ending = f"It says {secret[::-1]} backwards.", "That is all."
    (folder / "note.txt").write_text(secret)
    (folder / "home").mkdir()
    after_a_call = "\ntool: " if model == "template" else "<|call|>"
    steps = {answer: ending, secret: answer, after_a_call: "The tool failed.", TASK: call}
    script = [(cue, reply(model, content)) for cue, content in steps.items()]
    (server.model_dir / "script.json").write_text(json.dumps(script))
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder / "home"), **variables}
    for command, expected in (([*first, TASK], answer), ([*second, FOLLOW_UP], ending)):
        done = subprocess.run(
            command,
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=150,
        )
        assert (done.returncode, done.stdout.strip()) == (0, expected), done.stderr
    # A client may hide a refusal by trying again with less.
    assert set(re.findall(r"status=(\d+)", server.log)) == {"200"}


def from_the_guide(program, server):
    """Return the variables and the arguments of the guide's command for this program."""
    guide = (djl.ROOT / "docs" / "guides" / "agents.md").read_text().replace("\\\n", "")
    (line,) = (line for line in guide.splitlines() if f" {program} --model" in line)
    words = shlex.split(line.replace("http://127.0.0.1:8080", server.url).replace("none", KEY))
    at = words.index(program)
    return dict(word.split("=") for word in words[:at]), words[at + 1 :]


def test_codex(server, model, programs, tmp_path):
    variables, arguments = from_the_guide("codex", server)
    command = [programs / ".bin" / "codex", "exec", "--skip-git-repo-check", *arguments]
    call = {"name": "exec_command", "arguments": {"cmd": "cat note.txt"}}
    converse(server, model, tmp_path, call, command, [*command, "resume", "--last"], **variables)


def test_claude_code(server, model, programs, tmp_path):
    variables, arguments = from_the_guide("claude", server)
    command = [next(programs.glob("@anthropic-ai/claude-code-*/claude")), *arguments, "--print"]
    call = {"name": "Read", "arguments": {"file_path": str(tmp_path / "note.txt")}}
    converse(server, model, tmp_path, call, command, [*command, "--continue"], **variables)

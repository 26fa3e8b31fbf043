"""Runs the commands of the first walk and the guides, in order and on the models that they name.

A `text` block holds lines that the commands before it must print, with ... for anything.
"""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.djl import ROOT
from tests.support.servers import Server, vllm_serve

pytestmark = [pytest.mark.long, pytest.mark.timeout(1200)]

PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
STRICT = 'set -eo pipefail; curl() { command curl --fail --no-progress-meter "$@"; }\n'
OF_CODING_AGENTS = re.compile(r"(\w+=\S+ )+(codex|claude) ")  # tests/trials runs those


def server_for(command, folder):
    """Return None for a command that ends by itself."""
    words = command.split()
    if words == ["make", "serve"]:
        return Server(folder, "native", command=["make", "-C", str(ROOT), "serve", "PORT={port}"])
    if words[:2] == ["slotwise", "serve"]:
        script = f"cd {folder} && exec {command.strip()} --port {{port}}"
        return Server(folder, "native", command=["bash", "-c", script], env={"PATH": PATH})
    if words[1:3] == ["vllm", "serve"]:  # with the flags that a CPU needs
        return vllm_serve(words[3], folder, env=dict([words[0].split("=")]))
    return None


def run(command, folder, server):
    if server:
        command = command.replace("http://127.0.0.1:8080", server.url)
    done = subprocess.run(
        ["bash", "-c", STRICT + command],
        cwd=folder,
        env={**os.environ, "PATH": PATH},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
    return done.stdout


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem, marks=[pytest.mark.vllm] * ("vllm" in page.stem))
        for page in (ROOT / "docs" / "first-walk.md", *sorted(ROOT.glob("docs/guides/*.md")))
    ],
)
def test_each_command_works_and_prints_what_the_page_shows(page, tmp_path):
    for name in ("properties", "examples"):
        (tmp_path / name).symlink_to(ROOT / name)
    (tmp_path / ".venv").symlink_to(sys.prefix)
    server, printed = None, ""
    with contextlib.ExitStack() as serving:
        for kind, block in re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL):
            if kind == "text":
                for line in block.splitlines():
                    assert re.search(".*".join(map(re.escape, line.split("..."))), printed), printed
            elif block.startswith("# Needs AWS") or OF_CODING_AGENTS.match(block):
                continue
            elif started := server_for(block, tmp_path):
                serving.close()
                server = serving.enter_context(started)
            else:
                printed = run(block, tmp_path, server)

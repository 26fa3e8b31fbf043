"""Suites that others wrote, against a real model that calls tools, on the torch engine."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support import servers

pytestmark = pytest.mark.timeout(3600)

MODEL = "ibm-granite/granite-4.0-350m"
ANTHROPICS = ["--auth-header", "x-api-key", "--no-bearer", "-H", "anthropic-version:2023-06-01"]
NO_PICTURES, NO_MODEL = "the model reads no pictures", "a request may leave out its model"
EXPECTED_FAILURES = {
    "open-responses": {"image-input": NO_PICTURES, "error-handling": NO_MODEL},
    "openai-chat": {"chat-image-input": NO_PICTURES, "chat-error-handling": NO_MODEL},
    "anthropic": {"anth-image-input": NO_PICTURES},
}


@pytest.fixture(scope="module")
def programs():
    return Path(os.environ["SLOTWISE_SUITES"], "bin")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = servers.write_model_dir(
        tmp_path_factory.mktemp("granite"),
        "async",
        model_id=MODEL,
        llm_engine="torch",
        dtype="fp32",
        max_model_len=2048,
    )
    with servers.Server(folder, "native") as started:
        yield started


@pytest.mark.parametrize("api", list(EXPECTED_FAILURES))
def test_llm_comply(server, programs, api):
    command = [programs / "llm-comply", "--format", api, "--base-url", f"{server.url}/v1", "--json"]
    command += ["--api-key", "made-up-key", "--model", "lmi", "--timeout", "300"]
    done = subprocess.run(
        command + (ANTHROPICS if api == "anthropic" else []), capture_output=True, text=True
    )
    results = json.loads(done.stdout)["results"]
    for result in results:
        print(result["status"], result["id"], *result.get("errors", ()))
    failed = {result["id"] for result in results if result["status"] == "failed"}
    assert results and failed == EXPECTED_FAILURES[api].keys()


def test_langchain(server, programs):
    suite = Path(__file__).with_name("langchain_suite.py")
    command = [programs / "pytest", "--noconftest", "--config-file", os.devnull, "--tb=short", "-v"]
    command += ["--asyncio-mode=auto", "-p", "no:cacheprovider", "--rootdir", suite.parent, suite]
    environment = {"PATH": os.environ["PATH"], "SLOTWISE_URL": f"{server.url}/v1"}
    assert subprocess.run(command, env=environment).returncode == 0

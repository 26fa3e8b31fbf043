"""The public Python names, and the commands with their flags."""

import inspect
import re
import subprocess
import sys

import pytest

import slotwise
from tests.released import command
from tests.support import djl

PARAMETERS = {
    "RequestContext": ["id", "adapter", "additional_information"],
    "current_request": [],
    "logits_processor": ["function"],
    "on_reply": ["function"],
    "on_request": ["function"],
}
HANDLER_NAMES = """
import inspect

from slotwise import handler

for name in ("handle", "register_adapter", "unregister_adapter", "update_adapter"):
    assert name in handler.__all__, name
    signature = inspect.signature(getattr(handler, name))
    signature.bind(None)
    signature.bind(inputs=None)
"""
FLAGS = {
    "check": "--env-file --json --strict",
    "serve": "--host --port",
    "package": "--output -o --python --machine",
    "deploy": "--endpoint --s3 --image --role --instance-type --instance-count --env --env-file "
    "--extra --region --timeout --dry-run",
    "invoke": "--chat --stream --no-stream --adapter --request-id --extra-inputs --component "
    "--region --api-key",
}
DEFAULTS_AND_VARIABLES = {
    "serve": ["default: 127.0.0.1]", "default: 8080]", "SAGEMAKER_BIND_TO_PORT"],
    "package": ["default: model.tar.gz]", "default: x86_64]"],
    "deploy": ["default: 3600]"],
    "invoke": ["default: stream]", "SLOTWISE_API_KEY"],
}


@pytest.mark.parametrize(("name", "released"), PARAMETERS.items(), ids=list(PARAMETERS))
def test_a_name_is_exported_and_takes_its_arguments(name, released):
    assert name in slotwise.__all__
    signature = inspect.signature(getattr(slotwise, name))
    assert list(signature.parameters)[: len(released)] == released
    signature.bind(*released)
    signature.bind(**dict.fromkeys(released))


@pytest.mark.djl
def test_the_handler_exports_what_djl_calls(tmp_path):
    """The handler imports djl_python, which must not stay in the process of the other tests."""
    words = [sys.executable, "-c", HANDLER_NAMES]
    done = subprocess.run(words, cwd=djl.unpack_python(tmp_path), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_request_context_has_its_fields_and_defaults():
    bare, full = slotwise.RequestContext("r"), slotwise.RequestContext("r", "a", {"k": 1})
    assert (bare.id, bare.adapter, bare.additional_information) == ("r", None, {})
    assert (full.id, full.adapter, full.additional_information) == ("r", "a", {"k": 1})


@pytest.mark.parametrize("name", ["on_request", "on_reply", "logits_processor"])
def test_a_marked_function_can_still_be_called(name):
    assert getattr(slotwise, name)(lambda *arguments: arguments)(1) == (1,)


def test_there_is_no_current_request_outside_a_hook():
    with pytest.raises(RuntimeError):
        slotwise.current_request()


def test_the_version_is_text():
    assert isinstance(slotwise.__version__, str)


@pytest.mark.parametrize("name", FLAGS)
def test_a_command_has_its_flags(name):
    code, out, err = command.slotwise(name, "--help")
    assert code == 0, err
    # Only the flags that start a row count, and not those that a description mentions.
    rows = re.findall(r"^[│| *]{1,6}((?:--?[a-z][\w-]*[ ,/]+)+)", out, re.MULTILINE)
    assert set(FLAGS[name].split()) <= set(re.findall(r"[\w-]+", " ".join(rows)))
    for text in DEFAULTS_AND_VARIABLES.get(name, ()):
        assert text in out

"""`slotwise check` and the real load are given the same directories, and must agree."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import slotwise
from slotwise.common.errors import LoadError
from tests.support import models
from tests.support.local import serving_for_real
from tests.support.servers import write_model_dir

HOOK = "import slotwise\n@slotwise.on_request\n"
WRAPPED = (
    "from slotwise import on_request as hook\ndef one(f): return lambda body: f(body, 1)\n"
    "@hook\n@one\ndef read(body, more): return body"
)
# Each has its options, its files, and words of the refusal if it is broken.
CASES = {
    "plain": ({}, {}, None),
    "a hook": ({}, {"model.py": HOOK + "def read(body: dict, more=int('1')): return body"}, None),
    "a wrapped hook": ({}, {"model.py": WRAPPED}, None),
    "a template file": ({"chat_template": "t.jinja"}, {"t.jinja": "{{ messages }}"}, None),
    "a syntax error": ({}, {"model.py": "def read(:"}, "model.py"),
    "return outside a function": ({}, {"model.py": "return 1"}, "outside function"),
    "an async hook": ({}, {"model.py": HOOK + "async def read(body): pass"}, "is async"),
    "a wrong signature": ({}, {"model.py": HOOK + "def read(a, b): pass"}, "takes (body)"),
    "two hooks": ({}, {"model.py": f"{HOOK}def a(x): pass\n{HOOK}def b(x): pass"}, "has two"),
    "model_fn": ({}, {"model.py": "def model_fn(folder): pass"}, "would never call"),
    "a plain handle": ({}, {"model.py": "def handle(inputs): pass"}, "must be async"),
    "handle when rolling": (
        {"rolling_batch": "torch", "async_mode": "false"},
        {"model.py": "async def handle(inputs): pass"},
        "only in async mode",
    ),
    "no such formatter": ({"output_formatter": "mine"}, {}, "nor a function"),
    "no template file": ({"chat_template": "t.jinja"}, {}, "readable UTF-8 file"),
    "a broken response template": ({"response_template": "r.json"}, {"r.json": "{"}, "JSON object"),
    "a wrong limit": ({"limit_mm_per_prompt": "[1]"}, {}, "must have the form"),
    "too long a context": ({"max_model_len": 513}, {}, "above the model's limit of 512"),
    "no model": ({}, {"config.json": None}, "has no config.json"),
    "no weights": ({}, {"model.safetensors": None}, "model"),
    "a broken config": ({}, {"config.json": "{"}, "config"),
    "an encoder-decoder": (
        {},
        {"config.json": '{"model_type": "t5", "is_encoder_decoder": true}'},
        "encoder-decoder",
    ),
    "an encoder": ({}, {"config.json": '{"model_type": "bert"}'}, "is an encoder"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
async def test_check_and_the_load_agree(run, tiny, tmp_path, name):
    options, files, words = CASES[name]
    folder = shutil.copytree(tiny.base, tmp_path / "model")
    write_model_dir(folder, "async", llm_engine="torch", **options)
    for file, text in files.items():
        (folder / file).unlink() if text is None else (folder / file).write_text(text)
    checked, refusal = run("check", folder), None
    try:
        async with serving_for_real(folder) as local:
            assert (await local.ask({"inputs": "Hi", "max_tokens": 1})).status == 200
    except LoadError as error:
        refusal = str(error)
    assert (checked.code == 0) == (refusal is None) == (words is None), (checked.out, refusal)
    assert words is None or (words in refusal and words in checked.out.partition("\nmode ")[0])


@pytest.mark.slow
async def test_they_agree_on_adapters(run, tiny, tmp_path):
    def resized(tensors):
        import torch

        return {**tensors, "base_model.model.model.embed_tokens.weight": torch.zeros(300, 128)}

    changes = {
        "dora": {"use_dora": True},
        "pissa": {"init_lora_weights": "pissa"},
        "resized": {"tensors": resized},
        "saved": {"tensors": resized, "modules_to_save": ["embed_tokens"]},
        "coded": {},
    }
    adapters = {name: models.altered(tiny.a, tmp_path / name, **changes[name]) for name in changes}
    (adapters["coded"] / "model.py").write_text(HOOK + "def read(): pass")
    folder = write_model_dir(
        tmp_path / "m",
        "async",
        llm_engine="torch",
        model_id=tiny.base,
        adapters={**adapters, "a": tiny.a},
    )
    found = json.loads(run("check", folder, "--json").out)["findings"]
    errors = {one["source"]: one["message"] for one in found if one["level"] == "error"}
    async with serving_for_real(folder) as local:
        reasons = {name: entry.reason for name, entry in local.adapters.entries.items()}
    assert reasons.pop("a") is None and reasons.keys() == changes.keys()
    assert errors == {
        f"adapters/{n}": f"the adapter is unusable: {why}" for n, why in reasons.items()
    }


def test_model_py_is_not_run(run, directory, tmp_path):
    touch = f"open({str(tmp_path / 'ran')!r}, 'w')"
    code = f"{touch}\n@{touch}\ndef a(x: {touch} = {touch}, *, y={touch}) -> {touch}: pass"
    assert run("check", directory("", {"model.py": code})).code == 0
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("lines", "files", "first_line"),
    [
        (
            "option.entryPoint=code/model.py",
            {},
            "error: serving.properties:2: option.entryPoint=code",
        ),
        ("", {"requirements.txt": "torch"}, "warning: requirements.txt: the container installs"),
        ("VLLM_LOGGING_LEVEL=DEBUG", {}, "--env VLLM_LOGGING_LEVEL=VALUE"),
        ("option.model_id=s3://b/model.tar.gz", {}, "name the prefix"),
        (
            "option.model_id=w",
            {"w/config.json": {}, "w/model.safetensors": 0},
            "DJL may not choose async mode",
        ),
        ("option.hf_token=x", {}, "DJL may not choose async mode"),
        ("retry_threshold=0", {}, "fails the model for good"),
        ("", {}, "mode    async"),
    ],
)
def test_findings_come_first(run, directory, lines, files, first_line):
    done = run("check", directory(f"option.entryPoint=slotwise.handler\n{lines}", files))
    assert first_line in done.out.splitlines()[0]


@pytest.mark.parametrize("flags", [[], ["--json"]])
@pytest.mark.parametrize("key", ["model_id", "chat_template", "served_model_name"])
def test_an_accent_under_an_ascii_locale(directory, key, flags):
    folder = directory(f"option.{key}=caf\\u00e9", {"adapters/a": None})
    (folder / "adapters" / "a").mkdir()
    env = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "slotwise", "check", folder, *flags]
    done = subprocess.run(command, env=env, capture_output=True)
    assert not done.stderr and b"caf" in done.stdout


def test_the_version(run):
    assert run("--version").out == f"slotwise {slotwise.__version__}\n"

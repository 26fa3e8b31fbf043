"""`slotwise adapters merge`."""

import contextlib
import os
import resource
import shlex
import signal
import subprocess
import sys

import psutil
import pytest
import torch
import transformers

from slotwise.merging.process import locked
from tests.support import models, tuned
from tests.support.djl import ROOT
from tests.support.hub import serving_hub
from tests.support.servers import eventually, is_running

SAMPLE = models.ids_of("Hello")


def assert_equals_peft(folder, model):
    merged = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = tuned.logits(model, SAMPLE)
    torch.testing.assert_close(tuned.logits(merged, SAMPLE), expected, atol=2e-3, rtol=0)


@contextlib.contextmanager
def merging(adapter, output, **options):
    command = [sys.executable, "-m", "slotwise", "adapters", "merge", adapter, "--output", output]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with psutil.Popen(command, **pipes, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.slow
def test_the_command_in_the_docs_makes_a_whole_model(dora, run, tmp_path, monkeypatch):
    page = (ROOT / "docs/reference/merging.md").read_text()
    (line,) = (line for line in page.splitlines() if line.startswith("slotwise adapters merge"))
    _, _, _, adapter, _, output = words = shlex.split(line)
    models.altered(dora.folder, tmp_path / adapter)
    monkeypatch.chdir(tmp_path)
    done = run(*words[1:])
    assert done.code == 0 and "logits differ from unmerged peft's by at most" in done.out
    assert "loading the base model" in done.err and "saving" in done.err
    assert sorted(os.listdir()) == sorted([adapter, output])
    assert not list((tmp_path / output).glob("adapter_*"))
    assert_equals_peft(output, dora.peft)


def test_a_base_that_has_moved_can_be_named(tiny, dora, run, tmp_path, merges):
    gone = str(tmp_path / "gone")
    folder = models.altered(dora.folder, tmp_path / "adapter", base_model_name_or_path=gone)
    command = ["adapters", "merge", folder, "--output", tmp_path / "new" / "out"]
    assert "give --base" in run(*command).err
    assert "is not a folder" in run(*command, "--base", gone).err
    assert run(*command, "--base", tiny.base).code == 0
    assert_equals_peft(tmp_path / "new" / "out", dora.peft)


def test_the_result_can_have_another_dtype(dora, run, tmp_path, merges):
    done = run("adapters", "merge", dora.folder, "-o", tmp_path / "out", "--dtype", "bfloat16")
    assert done.code == 0, done.err
    assert transformers.AutoModel.from_pretrained(tmp_path / "out").dtype == torch.bfloat16


def test_even_an_empty_folder_is_not_overwritten(dora, run, tmp_path, merges):
    done = run("adapters", "merge", dora.folder, "--output", tmp_path)
    assert done.code == 1 and "exists already" in done.err and not merges


def test_prompt_tuning_is_refused_by_name(tiny, run, tmp_path):
    import peft

    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    tuned.language_model(tiny.base, tmp_path / "adapter", config)
    done = run("adapters", "merge", tmp_path / "adapter", "--output", tmp_path / "out")
    assert done.code == 1 and "PROMPT_TUNING" in done.err and os.listdir(tmp_path) == ["adapter"]


def test_only_the_drafts_of_merges_that_have_ended_are_swept(dora, run, tmp_path, merges):
    ended, running = tmp_path / ".slotwise-merging-a", tmp_path / ".slotwise-merging-b"
    for draft in (ended, running):
        draft.mkdir()
        (draft / "model.safetensors").touch()
    with locked(running):
        assert run("adapters", "merge", dora.folder, "--output", tmp_path / "out").code == 0
    assert sorted(os.listdir(tmp_path)) == [running.name, "out"]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["Ctrl-C", "SIGKILL", "the child is killed"])
def test_an_interrupted_merge_leaves_nothing(dora, tmp_path, how):
    with merging(dora.folder, tmp_path / "out") as process:
        assert "importing peft" in process.stderr.readline()
        (child,) = process.children()
        assert os.listdir(tmp_path)
        if how == "Ctrl-C":
            os.killpg(process.pid, signal.SIGINT)
        else:
            (process if how == "SIGKILL" else child).kill()
        _, errors = process.communicate()
        eventually(lambda: not is_running(child))
    assert process.returncode and not os.listdir(tmp_path) and "Traceback" not in errors
    assert ("lack of memory" in errors) == (how == "the child is killed")


@pytest.mark.long
def test_a_write_that_fails_leaves_nothing(dora, tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))

    with merging(dora.folder, tmp_path / "out", preexec_fn=limit_files) as process:
        _, errors = process.communicate()
    assert process.returncode == 1 and "cannot be saved" in errors and not os.listdir(tmp_path)


@pytest.mark.long
def test_an_adapter_and_its_base_on_the_hub(tiny, tmp_path):
    model = tuned.added_tokens(tiny.base, tmp_path / "saved")
    folder = models.altered(tmp_path / "saved", tmp_path / "a", base_model_name_or_path="acme/base")
    with serving_hub({"acme/tuned": folder, "acme/base": tiny.base}) as url:
        variables = {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path / "hf"), "NO_PROXY": "127.0.0.1"}
        with merging("acme/tuned", tmp_path / "out", env={**os.environ, **variables}) as process:
            _, errors = process.communicate()
    assert process.returncode == 0, errors
    assert_equals_peft(tmp_path / "out", model)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").eos_token == "<done>"

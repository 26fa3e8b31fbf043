"""What `slotwise package` puts in a package, and what it leaves alone."""

import tarfile

import javaproperties
import pytest

from slotwise.sagemaker import archive
from tests.support import models


@pytest.fixture(autouse=True)
def no_pip(monkeypatch):
    """test_deploy.py runs the real download."""
    monkeypatch.setattr(archive, "_download", lambda target, *_: target.mkdir(parents=True))


def test_a_model_that_only_a_variable_names_is_written_down(run, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "endpoint.env").write_text("HF_MODEL_ID=org/model\nOPTION_MAX_LORAS=2\n")
    flags = ["-o", tmp_path / "m.tar.gz", "--env-file", tmp_path / "endpoint.env"]
    done = run("package", tmp_path / "empty", *flags)
    assert done.code == 0 and "OPTION_MAX_LORAS" in done.out
    with tarfile.open(tmp_path / "m.tar.gz") as packed:
        properties = javaproperties.load(packed.extractfile("serving.properties"))
    assert properties["option.model_id"] == "org/model"


def test_training_state_is_left_out_unless_it_is_served(run, directory, tiny, tmp_path):
    folder = directory("option.model_id=org/model\noption.tokenizer=checkpoint-2")
    for adapter in ("a", "a/checkpoint-100", "checkpoint-500"):
        models.altered(tiny.a, folder / "adapters" / adapter)
    state = ["adapters/a/optimizer.pt", "adapters/a/training_args.bin", "checkpoint-1/vocab.json"]
    for name in (*state, "checkpoint-2/vocab.json"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("{}")
    done = run("package", folder, "-o", tmp_path / "m.tar.gz")
    assert done.code == 0 and "adapters/a/checkpoint-100" in done.out
    with tarfile.open(tmp_path / "m.tar.gz") as packed:
        names = set(packed.getnames())
    assert not names & {*state, "adapters/a/checkpoint-100/adapter_model.safetensors"}
    assert names >= {
        "adapters/a/adapter_model.safetensors",
        "adapters/checkpoint-500/adapter_model.safetensors",
        "checkpoint-2/vocab.json",
    }


def test_a_failure_leaves_the_earlier_package(run, directory, tmp_path):
    folder, output = directory(), tmp_path / "m.tar.gz"
    output.write_text("earlier")
    (folder / "tokenizer.json").symlink_to(tmp_path / "gone")
    done = run("package", folder, "-o", output)
    assert done.code == 1 and "tokenizer.json" in done.err
    assert list(tmp_path.iterdir()) == [output] and output.read_text() == "earlier"

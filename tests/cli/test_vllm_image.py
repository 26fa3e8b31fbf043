"""`check`, `package` and `deploy` for AWS's vLLM image."""

import importlib.metadata
import json
import re
import tarfile

import boto3
import pytest
from botocore.validate import validate_parameters

from slotwise.sagemaker import archive
from tests.cli.conftest import IMAGE, NEW, ROLE
from tests.cli.test_deploy import sent
from tests.support.djl import ROOT

VLLM = "registry.example/vllm:0.33.0-gpu-py312-cu130-ubuntu22.04-sagemaker"
SWITCH = {"VLLM_PLUGINS": "slotwise", "PYTHONPATH": "/opt/ml/model"}
QUIET = {"OPT_OUT_TRACKING": "true", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
NO_MODEL = {"config.json": None, "model.safetensors": None}


@pytest.fixture(autouse=True)
def no_pip(monkeypatch):
    monkeypatch.setattr(archive, "_download", lambda target, *_: target.mkdir(parents=True))


@pytest.fixture
def check(run, tmp_path):
    def check_(folder, lines, *flags):
        (tmp_path / "env").write_text(lines.replace(" ", "\n"))
        return json.loads(
            run("check", folder, "--env-file", tmp_path / "env", "--json", *flags).out
        )

    return check_


def test_check_reads_the_containers_variables_as_flags(check, directory):
    lines = 'SM_VLLM_MAX_NUM_SEQS=7 SM_VLLM_SERVED_MODEL_NAME=["x","y"] SM_VLLM_ENFORCE_EAGER=false'
    lines += (
        ' SM_VLLM_LORA_MODULES=["a=/opt/ml/model/a"] SM_VLLM_MODEL=/opt/ml/model SM_VLLM_PORT=1'
    )
    folder = directory()
    (folder / "a").mkdir()
    report = check(folder, lines)
    values = {name: row["value"] for name, row in report["settings"].items()}
    assert report["findings"] == [] and "vLLM image" in report["assumption"]
    assert (values["option.max_num_seqs"], values["option.served_model_name"]) == (7, "x,y")
    assert values["option.enable_lora"] and "option.enforce_eager" not in values
    assert "LMI image" in check(directory(), lines, "--image", "lmi")["assumption"]


@pytest.mark.parametrize(
    ("lines", "files", "words"),
    [
        ("SM_VLLM_MAX_NUM_SEQS=7 OPTION_MAX_NUM_SEQS=8", {}, "contradicts"),
        ("SM_VLLM_API_SERVER_COUNT=2", {}, "its own limits"),
        ("SM_VLLM_LORA_MODULES=nameless", {}, "cannot read"),
        ("SM_VLLM_LORA_MODULES=a=/opt/ml/model/gone", {}, "not in the model data"),
        ("SM_VLLM_SKIP_TOKENIZER_INIT=true", {}, "cannot honour"),
        ("HF_MODEL_ID=org/model", NO_MODEL, "SM_VLLM_MODEL"),
        ("", {"model.py": "def custom_ping_handler(): pass"}, "never be called"),
    ],
)
def test_check_finds_what_would_stop_the_start(check, directory, lines, files, words):
    findings = check(directory(files=files), lines, "--image", "vllm")["findings"]
    assert any(one["level"] == "error" and words in one["message"] for one in findings), findings


@pytest.mark.parametrize(("name", "url"), [("m.tar.gz", "s3://b/m.tar.gz"), ("m", "s3://b/m/")])
def test_package_prints_a_container_that_sagemaker_takes(run, aws, directory, tmp_path, name, url):
    flags = ["-o", tmp_path / name, "--json", "--image", VLLM, "--model-data", url]
    flags += ["--env", "SM_VLLM_MODEL=org/model", "--env", "VLLM_PLUGINS=other"]
    done = run("package", directory(files=NO_MODEL), *flags)
    container = json.loads(done.out)
    assert "will need the network" in done.err and container["Image"] == VLLM and url in done.out
    given = {"SM_VLLM_MODEL": "org/model", "VLLM_PLUGINS": "other,slotwise"}
    assert container["Environment"] == {**QUIET, **SWITCH, **given}
    shape = boto3.client("sagemaker").meta.service_model.shape_for("ContainerDefinition")
    validate_parameters(container, shape)


def test_a_package_has_the_projects_entry_points_and_no_earlier_ones(run, directory, tmp_path):
    folder = directory("option.max_loras=2\n", {"slotwise-0.0.1.dist-info/METADATA": "stale"})
    assert run("package", folder, "-o", tmp_path / "out", "--image", "vllm").code == 0
    (found,) = importlib.metadata.distributions(path=[str(tmp_path / "out")])
    pattern = r'\[project\.entry-points\."(.*)"\]\n(\w+) = "(.*)"'
    declared = set(re.findall(pattern, (ROOT / "pyproject.toml").read_text()))
    assert {(one.group, one.name, one.value) for one in found.entry_points} == declared
    assert (tmp_path / "out" / "serving.properties").read_text() == "option.max_loras=2\n"


def test_deploy_moves_an_endpoint_between_the_images(run, aws, directory):
    def variables():
        return sent(aws, "create_model")["PrimaryContainer"]["Environment"]

    assert run("deploy", directory(), *NEW, "--image", VLLM, "--env", "A=1").code == 0
    assert variables() == {**QUIET, **SWITCH, "A": "1"}
    assert run("deploy", "--endpoint", "demo", "--image", IMAGE).code == 0
    assert variables()["OPTION_ENTRYPOINT"] == "slotwise.handler"
    assert not variables().keys() & SWITCH.keys()
    assert run("deploy", "--endpoint", "demo", "--image", VLLM).code == 0
    assert variables() == {**QUIET, **SWITCH, "A": "1", "OPTION_REQUEST_TIMEOUT": "480"}


def test_deploy_refuses_what_vllm_would_serve_without_slotwise(run, aws, directory, tmp_path):
    with tarfile.open(tmp_path / "earlier.tar.gz", "w:gz") as packed:
        packed.add(directory(), ".")  # it has slotwise/, but no dist-info
    for arguments, words in [
        ([tmp_path / "earlier.tar.gz", "--image", VLLM], "would not find Slotwise"),
        (["--env", "HF_MODEL_ID=org/model", "--image", VLLM], "would not find Slotwise"),
        ([directory(), "--image", VLLM.replace("0.33", "0.11")], "too old"),
    ]:
        done = run("deploy", *NEW, *arguments)
        assert done.code == 1 and words in done.out and not aws.calls


def test_an_image_that_has_slotwise_needs_no_model_data(run, aws):
    flags = ["--endpoint", "demo", "--role", ROLE, "--instance-type", "ml.g6.xlarge"]
    done = run("deploy", *flags, "--image", "own/image:1", "--env", "SM_VLLM_MODEL=org/model")
    assert done.code == 0
    variables = sent(aws, "create_model")["PrimaryContainer"]["Environment"]
    assert variables.pop("SM_VLLM_MODEL") == "org/model"
    dockerfile = (ROOT / "docker" / "vllm.Dockerfile").read_text().partition("ENV")[2]
    assert variables == dict(re.findall(r"(\w+)=(\S+)", dockerfile))

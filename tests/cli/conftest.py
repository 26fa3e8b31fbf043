import json
import tarfile

import boto3
import moto
import pytest

from tests.support import sagemaker

ROLE = "arn:aws:iam::123456789012:role/serving"
IMAGE = "registry.example/djl-inference:0.36.0-lmi27.0.0-cu130"
NEW = ["--endpoint", "demo", "--s3", "s3://bucket/models", "--image", IMAGE, "--role", ROLE]
NEW += ["--instance-type", "ml.g6.xlarge"]


@pytest.fixture
def aws(monkeypatch):
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setattr("slotwise.sagemaker.calls.POLL_SECONDS", 0)
    with moto.mock_aws():
        boto3.client("s3").create_bucket(Bucket="bucket")
        yield sagemaker.stand_in(monkeypatch)


@pytest.fixture
def directory(tmp_path_factory):
    """Write a model directory. A file is text, JSON, a sparse file's size, or None for none."""

    def write(lines="", files=None):
        folder = tmp_path_factory.mktemp("directory")
        usual = {"serving.properties": lines, "config.json": {}, "model.safetensors": 0}
        for name, content in {**usual, "slotwise/handler.py": "", **(files or {})}.items():
            (folder / name).parent.mkdir(exist_ok=True)
            if isinstance(content, int):
                with (folder / name).open("wb") as file:
                    file.truncate(content)
            elif content is not None:
                (folder / name).write_text(
                    content if isinstance(content, str) else json.dumps(content)
                )
        return folder

    return write


@pytest.fixture
def archive(directory, tmp_path):
    def pack(text="engine=Python\noption.entryPoint=slotwise.handler\n"):
        with tarfile.open(tmp_path / "model.tar.gz", "w:gz") as packed:
            packed.add(directory(text), ".")
        return tmp_path / "model.tar.gz"

    return pack

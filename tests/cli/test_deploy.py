"""`slotwise deploy` through real boto3, against moto."""

import io
import json
import tarfile

import boto3
import moto
import pytest

ROLE = "arn:aws:iam::123456789012:role/serving"
NEW = ["--endpoint", "demo", "--s3", "s3://bucket/models", "--image", "lmi:27", "--role", ROLE]
NEW += ["--instance-type", "ml.m5.2xlarge"]
VPC = {"SecurityGroupIds": ["sg-1"], "Subnets": ["subnet-1"]}


@pytest.fixture
def aws(monkeypatch):
    """Yield a SageMaker client. Its `calls` are those that change anything."""
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setattr("slotwise.sagemaker.endpoint._POLL_SECONDS", 0)
    with moto.mock_aws():
        from moto.sagemaker.responses import SageMakerResponse

        boto3.client("s3").create_bucket(Bucket="bucket")
        client = boto3.client("sagemaker")
        client.calls, client.states = [], []
        for name in ("create_model", "create_endpoint_config", "create_endpoint"):
            real = getattr(SageMakerResponse, name)

            def spy(self, name=name, real=real):
                client.calls.append((name, json.loads(self.body)))
                return real(self)

            monkeypatch.setattr(SageMakerResponse, name, spy)

        def update_endpoint(self):  # moto has none
            sent = json.loads(self.body)
            client.calls.append(("update_endpoint", sent))
            if not client.states:
                self.sagemaker_backend.endpoints["demo"].endpoint_config_name = sent[
                    "EndpointConfigName"
                ]
            return "{}"

        def describe_endpoint(self, real=SageMakerResponse.describe_endpoint):
            if client.states and client.calls[-1][0].endswith("_endpoint"):
                return json.dumps(
                    {"EndpointName": "demo", "EndpointConfigName": "old", **client.states.pop(0)}
                )
            return real(self)

        monkeypatch.setattr(SageMakerResponse, "update_endpoint", update_endpoint, raising=False)
        monkeypatch.setattr(SageMakerResponse, "describe_endpoint", describe_endpoint)
        yield client


@pytest.fixture
def archive(tmp_path):
    def pack(text="engine=Python\noption.entryPoint=slotwise.handler\n"):
        with tarfile.open(tmp_path / "model.tar.gz", "w:gz") as packed:
            member = tarfile.TarInfo("serving.properties")
            member.size = len(text)
            packed.addfile(member, io.BytesIO(text.encode()))
        return tmp_path / "model.tar.gz"

    return pack


def test_create_and_then_update_keeping_the_rest(run, aws, archive, tmp_path):
    extra = {"Model": {"VpcConfig": VPC}, "Variant": {"VolumeSizeInGB": 300}}
    (tmp_path / "extra.json").write_text(json.dumps(extra))
    flags = [
        "--extra",
        tmp_path / "extra.json",
        "--env",
        "A=1",
        "--env",
        "B=2",
        "--instance-count",
        3,
    ]
    done = run("deploy", archive(), *NEW, *flags)
    assert done.code == 0 and "demo is in service" in done.out and "Uploading" in done.err
    model, config, _ = (arguments for _, arguments in aws.calls)
    bucket, key = model["PrimaryContainer"]["ModelDataUrl"].removeprefix("s3://").split("/", 1)
    assert (
        boto3.client("s3").get_object(Bucket=bucket, Key=key)["Body"].read()
        == (tmp_path / "model.tar.gz").read_bytes()
    )
    assert model["PrimaryContainer"]["Environment"]["OPT_OUT_TRACKING"] == "true"

    aws.calls.clear()
    assert run("deploy", "--endpoint", "demo", "--image", "lmi:31", "--env", "A=").code == 0
    (_, new_model), (_, new_config), (last, _) = aws.calls
    del model["PrimaryContainer"]["Environment"]["A"]
    assert new_model["PrimaryContainer"] == {**model["PrimaryContainer"], "Image": "lmi:31"}
    assert (new_model["VpcConfig"], new_model["ExecutionRoleArn"], last) == (
        VPC,
        ROLE,
        "update_endpoint",
    )
    variant = {**config["ProductionVariants"][0], "ModelName": new_model["ModelName"]}
    assert new_config["ProductionVariants"] == [variant]
    assert (variant["VolumeSizeInGB"], variant["InitialInstanceCount"]) == (300, 3)


def test_a_failure_and_a_rolled_back_update_show_their_reason(run, aws):
    aws.states += [
        {"EndpointStatus": "Creating"},
        {"EndpointStatus": "Failed", "FailureReason": "No ping."},
    ]
    aws.calls.append(("nothing yet", {}))
    done = run("deploy", "s3://bucket/weights/", *NEW)
    assert done.code == 1 and "No ping." in done.err and "/aws/sagemaker/Endpoints/demo" in done.err
    assert (
        aws.calls[1][1]["PrimaryContainer"]["ModelDataSource"]["S3DataSource"]["CompressionType"]
        == "None"
    )
    aws.calls.append(("nothing yet", {}))
    aws.states += [{"EndpointStatus": "InService", "FailureReason": "No capacity."}]
    assert "No capacity." in run("deploy", "--endpoint", "demo", "--instance-count", 9).err


def test_a_dry_run_and_any_mistake_change_nothing(run, aws, archive, tmp_path):
    dry = run("deploy", archive(), *NEW, "--dry-run", "--env", "HF_TOKEN=hush")
    assert dry.code == 0 and "create_endpoint_config {" in dry.out and "hush" not in dry.out
    (tmp_path / "extra.json").write_text('{"Model": {"VpcConfg": {}}}')
    assert "VpcConfg" in run("deploy", archive(), *NEW, "--extra", tmp_path / "extra.json").err
    assert "max_loras=x" in run("deploy", archive("option.max_loras=x"), *NEW).out
    assert (
        "two models" in run("deploy", "s3://bucket/m.tar.gz", *NEW, "--env", "HF_MODEL_ID=a/b").err
    )
    assert "--image, --role" in run("deploy", "s3://bucket/m.tar.gz", "--endpoint", "demo").err
    assert not aws.calls and "Contents" not in boto3.client("s3").list_objects_v2(Bucket="bucket")


def start_up(aws):
    configs = [arguments for name, arguments in aws.calls if name == "create_endpoint_config"]
    return configs[-1]["ProductionVariants"][0]["ContainerStartupHealthCheckTimeoutInSeconds"]


@pytest.mark.parametrize(
    ("line", "flags", "seconds"),
    [
        ("", [], 1200),
        ("option.model_loading_timeout=300", [], 1200),
        ("option.model_loading_timeout=2400", ["--env", "MODEL_LOADING_TIMEOUT=3000"], 2400),
        ("option.model_loading_timeout=7200", [], 3600),
        ("", ["--env", "OPTION_MODEL_LOADING_TIMEOUT=1800"], 1800),
        ("", ["--env", "MODEL_LOADING_TIMEOUT=3000"], 3000),
    ],
)
def test_start_up_follows_the_loading_timeout(run, aws, archive, monkeypatch, line, flags, seconds):
    waits = []
    monkeypatch.setattr("slotwise.sagemaker.endpoint.wait", lambda *given: waits.append(given[-1]))
    done = run("deploy", archive(f"engine=Python\n{line}\n"), *NEW, *flags)
    assert done.code == 0 and start_up(aws) == seconds
    assert ("SageMaker waits at most 3600 s" in done.out) == ("7200" in line)
    assert waits == [2400 + seconds]


def test_an_update_never_shortens_start_up_unless_extra_does(run, aws, archive, tmp_path):
    assert run("deploy", archive(), *NEW).code == 0
    assert run("deploy", archive("option.model_loading_timeout=3000"), *NEW).code == 0
    assert start_up(aws) == 3000
    assert run("deploy", archive("option.model_loading_timeout=1500"), *NEW).code == 0
    assert start_up(aws) == 3000
    extra = tmp_path / "extra.json"
    extra.write_text('{"Variant": {"ContainerStartupHealthCheckTimeoutInSeconds": 900}}')
    done = run("deploy", archive("option.model_loading_timeout=3500"), *NEW, "--extra", extra)
    assert done.code == 0 and start_up(aws) == 900

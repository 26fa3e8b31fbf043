"""`slotwise deploy` through real boto3, against moto."""

import json
import tarfile

import boto3
import javaproperties
import pytest

from tests.cli.conftest import IMAGE, NEW, ROLE

VPC = {"SecurityGroupIds": ["sg-1"], "Subnets": ["subnet-1"]}


def put(key, text):
    boto3.client("s3").put_object(Bucket="bucket", Key=key, Body=text.encode())


def sent(aws, method):
    return [arguments for name, arguments in aws.calls if name == method][-1]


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
    done = run("deploy", archive(), *NEW, *flags, "--instance-type", "ml.p3.2xlarge")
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
    put("weights/config.json", "{}")
    put("weights/model.safetensors", "")
    put("weights/slotwise/handler.py", "")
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


def test_a_timeout_of_an_hour_is_kept(run, aws, archive, monkeypatch):
    waits = []
    monkeypatch.setattr("slotwise.sagemaker.endpoint.wait", lambda *given: waits.append(given[-1]))
    flags = ["--timeout", 3600, "--env", "MODEL_LOADING_TIMEOUT=3000"]
    assert run("deploy", archive(), *NEW, *flags).code == 0 and waits == [3600]


@pytest.mark.parametrize("key", ["model_id", "adapter_store"])
def test_a_path_outside_the_model_data_is_named(run, aws, directory, tiny, key):
    folder = directory(f"option.{key}={tiny.base}")
    assert f"option.{key}" in run("check", folder, "--strict").out.partition("\nmode ")[0]
    done = run("deploy", folder, *NEW, "--dry-run")
    assert done.code == 1 and f"option.{key}" in done.out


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


BIG = {"num_attention_heads": 12, "dtype": "bfloat16"}


@pytest.mark.parametrize(
    ("lines", "files", "flags", "words"),
    [
        ("option.tensor_parallel_degree=8", {}, "--instance-type ml.g5.xlarge", "needs 8 GPUs"),
        ("", {"config.json": BIG}, "--instance-type ml.g5.48xlarge", "12 attention heads"),
        ("", {"config.json": BIG, "model.safetensors": 25 << 30}, "", "the weights take 25 GiB"),
        ("", {}, "--image djl-inference:0.31.0-lmi13.0.0-cu124", "LMI 13 is too old"),
        ("", {}, "--instance-type ml.inf2.xlarge", "Neuron devices"),
        ("", {}, "--instance-type ml.m5.large", "has no GPU"),
        (
            "",
            {"config.json": BIG},
            "--instance-type ml.g5.48xlarge --env HF_MODEL_ID=/opt/ml/model",
            "heads",
        ),
        ("option.model_id=/opt/ml/model/weights", {}, "", "which has no config.json"),
        (
            "option.pipeline_parallel_degree=2",
            {},
            "--env TENSOR_PARALLEL_DEGREE=max",
            "each pipeline",
        ),
        ("option.n_positions=512", {}, "", "is for Neuron"),
        ("", {"model.py": "def broken(:"}, "", "cannot compile"),
        ("", {"config.json": None}, "", "has no config.json"),
        ("", {}, "--env option.a=1", "the name option.a in"),
        ("", {}, f"--env A={'x' * 3000}", "Environment.A has the size 3000; the most is 1024"),
        ("", {}, "--instance-type g6.xlarge", "must have the form ml.g6.xlarge"),
        ("", {}, "--role arn:aws:iam::12:role/serving-role", "ExecutionRoleArn must match"),
        ("", {}, "--ami newest", "InferenceAmiVersion must be one of"),
    ],
)
def test_what_cannot_start_is_refused(run, aws, directory, lines, files, flags, words):
    done = run("deploy", directory(lines, files), *NEW, *flags.split(), "--dry-run")
    assert done.code == 1 and words in done.out + done.err


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ({"Variant": {"ContainerStartupHealthCheckTimeoutInSeconds": 7200}}, "the most is 3600"),
        ({"Variant": {"VolumeSizeInGB": 200}}, "has a disk of its own"),
        (
            {"Container": {"Environment": {f"V{n}": "x" * 999 for n in range(40)}}},
            "bytes; the most",
        ),
    ],
)
def test_extra_fields_are_checked(run, aws, archive, tmp_path, extra, words):
    (tmp_path / "extra.json").write_text(json.dumps(extra))
    assert words in run("deploy", archive(), *NEW, "--extra", tmp_path / "extra.json").err
    assert not aws.calls


def test_what_can_start_passes(run, aws, directory, tiny, tmp_path):
    named = directory("option.chat_template=/opt/ml/model/t.jinja", {"t.jinja": "{{ messages }}"})
    in_image = directory("option.chat_template=/etc/t.jinja")
    with tarfile.open(peft := tmp_path / "peft.tar.gz", "w:gz") as packed:
        packed.add(directory("", {"config.json": None}), ".")
        packed.add(tiny.a, ".")
    for source in (named, in_image, peft):
        done = run("deploy", source, *NEW, "--dry-run")
        assert done.code == 0 and ("warning" in done.out) == (source == in_image), done.out


def test_what_is_not_known_is_a_warning(run, aws, directory):
    large = directory(
        "option.quantization=fp8", {"config.json": BIG, "model.safetensors": 25 << 30}
    )
    assert run("deploy", large, *NEW, "--dry-run").code == 0
    done = run(
        "deploy", large, *NEW, "--dry-run", "--image", "mine:1", "--instance-type", "ml.g9.large"
    )
    assert done.code == 0 and "its tag is not one" in done.out and "ml.g9.large are not" in done.out


def test_model_data_in_s3_is_looked_at(run, aws, archive):
    def refusal(url):
        done = run("deploy", url, *NEW)
        assert done.code == 1
        return done.out + done.err

    put("plain/config.json", "{}")
    put("plain/model.safetensors", "")
    assert "has Slotwise" in refusal("s3://bucket/plain/")
    assert "end it with /" in refusal("s3://bucket/plain") and "not exist" in refusal(
        "s3://bucket/x"
    )
    packed = archive("option.entryPoint=djl_python.huggingface").read_bytes()
    boto3.client("s3").put_object(Bucket="bucket", Key="m.tar.gz", Body=packed)
    assert "DJL would run djl_python.huggingface" in refusal("s3://bucket/m.tar.gz")


def test_the_driver_follows_the_images_cuda(run, aws, archive):
    def ami(*flags):
        assert run("deploy", *flags).code == 0
        return sent(aws, "create_endpoint_config")["ProductionVariants"][0].get(
            "InferenceAmiVersion"
        )

    assert ami(archive(), *NEW) == "al2023-ami-sagemaker-inference-gpu-4-1"
    assert ami("--endpoint", "demo", "--image", "mine:1-cu129") is None
    older = "al2-ami-sagemaker-inference-gpu-3-1"
    assert ami("--endpoint", "demo", "--ami", older) == ami("--endpoint", "demo") == older


def test_variables_and_time_limits(run, aws, archive, tmp_path):
    def variables(*flags):
        assert run("deploy", *flags).code == 0
        return sent(aws, "create_model")["PrimaryContainer"]["Environment"]

    own = ["--env", "JAVA_OPTS=-Xmx4g", "--env", "SAGEMAKER_MODEL_SERVER_VMARGS=-Da=1"]
    first = variables(archive(), *NEW, *own)
    assert (first["JAVA_OPTS"], first["OPTION_REQUEST_TIMEOUT"]) == ("-Xmx4g", "480")
    assert first["SAGEMAKER_MODEL_SERVER_VMARGS"].startswith(
        "-Da=1 -Djava.util.concurrent.ForkJoin"
    )
    assert variables("--endpoint", "demo") == first
    queued = {"AsyncInferenceConfig": {"OutputConfig": {"S3OutputPath": "s3://bucket/out"}}}
    (tmp_path / "extra.json").write_text(json.dumps({"EndpointConfig": queued}))
    slow = variables(archive(), *NEW, "--endpoint", "slow", "--extra", tmp_path / "extra.json")
    assert slow["SERVING_CHUNKED_READ_TIMEOUT"] == slow["OPTION_REQUEST_TIMEOUT"] == "3600"
    variables(*NEW, "--endpoint", "hub", "--image", "mine:1", "--env", "HF_MODEL_ID=a/b")
    assert start_up(aws) == 3600


def test_an_update_leaves_another_handlers_endpoint_as_it_is(run, aws, tmp_path):
    tags, environment = [{"Key": "team", "Value": "a"}], {"HF_MODEL_ID": "a/b"}
    source = {"S3Uri": "s3://bucket/m.tar.gz", "S3DataType": "S3Object", "CompressionType": "Gzip"}
    container = {"Image": IMAGE, "Environment": environment, "ModelDataUrl": source["S3Uri"]}
    described = {**container, "ModelDataSource": {"S3DataSource": {**source, "ETag": "1"}}}
    aws.create_model(ModelName="m", PrimaryContainer=described, ExecutionRoleArn=ROLE, Tags=tags)
    variant = {"VariantName": "v", "ModelName": "m", "InstanceType": "ml.g5.xlarge"}
    aws.create_endpoint_config(
        EndpointConfigName="old",
        ProductionVariants=[{**variant, "InitialInstanceCount": 1}],
        Tags=tags,
    )
    aws.create_endpoint(EndpointName="demo", EndpointConfigName="old")
    aws.described["LastDeploymentConfig"] = {"AutoRollbackConfiguration": {"Alarms": []}}
    (tmp_path / "extra.json").write_text(json.dumps({"Endpoint": {"Tags": tags}}))
    done = run(
        "deploy", "--endpoint", "demo", "--instance-count", 2, "--extra", tmp_path / "extra.json"
    )
    assert done.code == 0 and done.out.endswith("--endpoint-config-name old\n")
    assert sent(aws, "create_model")["PrimaryContainer"] == container
    for method in ("create_model", "create_endpoint_config", "add_tags"):
        assert sent(aws, method)["Tags"] == tags
    assert sent(aws, "update_endpoint")["RetainDeploymentConfig"] is True

    boto3.client("application-autoscaling").register_scalable_target(
        ServiceNamespace="sagemaker",
        ResourceId="endpoint/demo/variant/v",
        ScalableDimension="sagemaker:variant:DesiredInstanceCount",
        MinCapacity=1,
        MaxCapacity=2,
    )
    aws.calls.clear()
    refused = run("deploy", "--endpoint", "demo", "--instance-type", "ml.g5.2xlarge")
    assert "auto scaling target" in refused.err and not aws.calls


def test_stale_reads_are_tried_again(run, aws, archive):
    aws.stale.append("create_endpoint")
    aws.states += [{"EndpointStatus": "InService"}]
    assert run("deploy", archive(), *NEW).code == 0
    assert not aws.stale and not aws.states


@pytest.mark.slow
def test_the_package_fixes_the_mode_and_the_degree(run, aws, directory, tmp_path):
    def packed(lines, *flags):
        output = tmp_path / "packed.tar.gz"
        assert run("package", directory(lines), "-o", output, "--python", "3.12", *flags).code == 0
        with tarfile.open(output) as archive:
            return javaproperties.load(archive.extractfile("serving.properties"))

    always = {"engine": "Python", "option.entryPoint": "slotwise.handler"}
    written = packed("option.tensor_parallel_size=1", "--env", "OPTION_ROLLING_BATCH=vllm")
    assert written == {**always, "option.tensor_parallel_size": "1"}
    assert "option.tensor_parallel_degree" not in packed("option.pipeline_parallel_degree=2")
    assert packed("option.rolling_batch=auto\noption.revision=a\\") == {
        **always,
        "option.revision": "a",
        "option.rolling_batch": "disable",
        "option.async_mode": "true",
        "option.tensor_parallel_degree": "max",
    }
    done = run("deploy", tmp_path / "packed.tar.gz", *NEW, "--env", "TENSOR_PARALLEL_DEGREE=1")
    assert done.code == 1 and "package the model again" in done.out

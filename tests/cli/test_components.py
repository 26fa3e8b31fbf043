"""Inference components, `slotwise adapters` and `slotwise remove`, through real boto3."""

import io
import json
import tarfile

import boto3
import pytest

from tests.cli.conftest import NEW, ROLE
from tests.servers.conftest import deployment, new_server
from tests.support import models
from tests.support.client import lmi, post
from tests.support.servers import eventually, write_model_dir

BASE = [*NEW, "--component", "base", "--instance-type", "ml.g6.12xlarge"]
UPLOAD = ["--s3", "s3://bucket/models"]


def keys():
    return [
        item["Key"]
        for item in boto3.client("s3").list_objects_v2(Bucket="bucket").get("Contents", ())
    ]


def test_the_base_is_created_and_updated(run, aws, archive):
    done = run("deploy", archive(), *BASE, "--gpus", 2)
    assert done.code == 0 and "unless option.enable_lora=true" in done.out
    (_, model), (_, config), (third, _), (last, component) = aws.calls
    assert (third, last) == ("create_endpoint", "create_inference_component")
    assert config["ExecutionRoleArn"] == ROLE and "ModelName" not in config["ProductionVariants"][0]
    assert (component["VariantName"], component["RuntimeConfig"]) == (
        "AllTraffic",
        {"CopyCount": 1},
    )
    specification = component["Specification"]
    assert specification["ModelName"] == model["ModelName"]
    assert specification["ComputeResourceRequirements"]["NumberOfAcceleratorDevicesRequired"] == 2

    aws.calls.clear()
    assert run("deploy", "--endpoint", "demo", "--component", "base", "--env", "A=1").code == 0
    (_, new_model), (last, update) = aws.calls
    assert (
        new_model["PrimaryContainer"]["ModelDataUrl"] == model["PrimaryContainer"]["ModelDataUrl"]
    )
    assert last == "update_inference_component"
    assert update["Specification"] == {**specification, "ModelName": new_model["ModelName"]}
    assert "pass --component" in run("deploy", "--endpoint", "demo").err
    assert "AWS's own tools" in run("deploy", *BASE, "--instance-count", 5).err
    assert "needs 4 GPUs" in run("deploy", *BASE, "--env", "TENSOR_PARALLEL_DEGREE=4").out


def test_adapter_components_and_removing_everything(run, aws, archive, tiny, tmp_path):
    assert "has made nothing" in run("remove", "demo", "--yes").err
    assert run("deploy", archive(), *BASE).code == 0
    assert run("deploy", archive(), *NEW, "--endpoint", "demo-two").code == 0
    others = [key for key in keys() if "demo-two" in key]
    aws.calls.clear()
    dora = models.altered(tiny.a, tmp_path / "dora", use_dora=True)
    assert "use_dora" in run("adapters", "add", "demo", "x", dora, *UPLOAD).err
    assert "must match" in run("adapters", "add", "demo", "x_y", tiny.a, *UPLOAD).err
    assert "no adapter component" in run("adapters", "remove", "demo", "base").err
    assert not aws.calls

    for action, name, folder in (
        ("add", "x", tiny.a),
        ("add", "y", tiny.a),
        ("update", "x", tiny.b),
    ):
        assert run("adapters", action, "demo", name, folder, *UPLOAD).code == 0
        specification = aws.components[name]["Specification"]
        assert specification.keys() == {"BaseInferenceComponentName", "Container"}
        key = specification["Container"]["ArtifactUrl"].removeprefix("s3://bucket/")
        data = boto3.client("s3").get_object(Bucket="bucket", Key=key)["Body"].read()
        with tarfile.open(fileobj=io.BytesIO(data)) as packed:
            weights = packed.extractfile("adapter_model.safetensors").read()
        assert weights == (folder / "adapter_model.safetensors").read_bytes()
    assert run("adapters", "remove", "demo", "y").code == 0
    assert run("adapters", "list", "demo").out == f"x\tInService\ts3://bucket/{key}\n"
    aws.component_failure = True
    assert "Broken." in run("adapters", "add", "demo", "z", tiny.a, *UPLOAD).err

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sys.stdin", io.StringIO("n\n"))
        declined = run("remove", "demo")
    assert declined.code == 1 and "component base" in declined.out and aws.components
    assert run("remove", "demo", "--yes").code == 0
    assert not aws.components and keys() == others
    assert [one["EndpointName"] for one in aws.list_endpoints()["Endpoints"]] == ["demo-two"]
    assert (
        len(aws.list_models()["Models"]) == len(aws.list_endpoint_configs()["EndpointConfigs"]) == 1
    )


@pytest.mark.parametrize(
    "where", [deployment("native", "async", "scripted"), deployment("djl", "async", "scripted")]
)
def test_adapters_on_a_url(run, tiny, tmp_path, where):
    def answers(text):
        return eventually(lambda: text in post(server, lmi("Hi", adapters="new")).body.decode())

    folder = tmp_path / "model"
    wide = models.build_adapter(tiny.base, tmp_path / "wide", 5, r=16)
    roots = f"{tiny.a.parent},{tmp_path}"
    with new_server(tiny, folder, *where, adapter_roots=roots, max_lora_rank=8) as server:
        assert run("adapters", "add", server.url, "new", tiny.a, "--model-dir", folder).code == 0
        assert answers("11:Hi")
        assert run("adapters", "update", server.url, "new", tiny.b).code == 0
        assert answers("22:Hi")
        assert f"new\tregistered\t{tiny.b}" in run("adapters", "list", server.url).out
        narrow = write_model_dir(tmp_path / "narrow", model_id=tiny.base, max_lora_rank=4)
        refused = run("adapters", "update", server.url, "new", tiny.c, "--model-dir", narrow)
        assert "its rank 8 is above" in refused.err and answers("22:Hi")
        # Without --model-dir, only the server knows that the rank is too high.
        for action, name in (("update", "new"), ("add", "wide")):
            refused = run("adapters", action, server.url, name, wide)
            assert refused.code == 1 and "max_lora_rank" in refused.err and answers("22:Hi")
        listed = run("adapters", "list", server.url).out
        assert f"registered\t{wide}" not in listed and "wide\t" not in listed
        assert run("adapters", "add", server.url, "wide", tiny.a).code == 0
        assert run("adapters", "remove", server.url, "new").code == 0
        assert answers("is not registered")


def test_an_update_keeps_a_components_policy_alarms_and_variables(run, aws, archive, tiny):
    policy = {
        "RollingUpdatePolicy": {
            "MaximumBatchSize": {"Type": "COPY_COUNT", "Value": 1},
            "WaitIntervalInSeconds": 60,
        },
        "AutoRollbackConfiguration": {"Alarms": [{"AlarmName": "errors"}]},
    }
    assert run("deploy", archive(), *BASE).code == 0
    assert run("adapters", "add", "demo", "x", tiny.a, *UPLOAD).code == 0
    for component in aws.components.values():
        component["LastDeploymentConfig"] = policy
        container = component["Specification"].setdefault("Container", {})
        container["Environment"] = {"KEPT": "1", "CHANGED": "1"}

    update = ["--endpoint", "demo", "--component", "base", "--env", "CHANGED=2"]
    assert run("deploy", *update).code == 0
    assert run("adapters", "update", "demo", "x", tiny.b, *UPLOAD).code == 0
    for (_, sent), changed in zip(aws.calls[-2:], "21", strict=True):
        assert sent["DeploymentConfig"] == policy
        variables = sent["Specification"]["Container"]["Environment"]
        assert variables == {"KEPT": "1", "CHANGED": changed}


def test_several_specifications_and_instance_pools_are_refused(run, aws, archive, tmp_path):
    assert run("deploy", archive(), *BASE).code == 0
    aws.components["base"]["Specifications"] = [aws.components["base"].pop("Specification")]
    pools = [{"InstanceType": "ml.g6.xlarge", "Priority": 1}]
    aws.create_endpoint_config(
        EndpointConfigName="pooled",
        ProductionVariants=[{"VariantName": "v", "InstancePools": pools}],
    )
    aws.create_endpoint(EndpointName="pooled", EndpointConfigName="pooled")
    (tmp_path / "extra.json").write_text(json.dumps({"Variant": {"InstancePools": pools}}))
    aws.calls.clear()
    for flags, field in (
        (["--endpoint", "demo", "--component", "base"], "Specifications"),
        (["--endpoint", "pooled"], "InstancePools"),
        (
            [archive(), *NEW, "--endpoint", "new", "--extra", tmp_path / "extra.json"],
            "InstancePools",
        ),
    ):
        done = run("deploy", *flags)
        assert done.code == 1 and field in done.err
    assert not aws.calls


def test_listing_the_adapters_of_no_endpoint_fails(run, aws):
    assert run("adapters", "list", "misspelt").code == 1

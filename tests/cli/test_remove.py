"""`slotwise remove` leaves whatever is in use."""

import pytest

from tests.cli.conftest import IMAGE, NEW, ROLE
from tests.cli.test_components import BASE, keys


@pytest.fixture
def deployed(run, aws, archive):
    """Deploy the endpoint `demo`, and return the name of its model and its config."""
    assert run("deploy", archive(), *NEW).code == 0
    return aws.calls[0][1]["ModelName"]


def models(aws):
    return [model["ModelName"] for model in aws.list_models()["Models"]]


def make_config(aws, name, **variant):
    variants = [{"VariantName": "v", **variant}]
    aws.create_endpoint_config(EndpointConfigName=name, ProductionVariants=variants)


def test_remove_leaves_what_another_endpoint_uses(run, aws, archive):
    assert run("deploy", archive(), *NEW).code == 0
    (key,) = keys()
    assert run("deploy", f"s3://bucket/{key}", *NEW, "--endpoint", "prod").code == 0
    assert run("remove", "demo", "--yes").code == 0 and keys() == [key]
    variants = aws.calls[-2][1]["ProductionVariants"]
    aws.create_endpoint_config(EndpointConfigName="own", ProductionVariants=variants)
    aws.update_endpoint(EndpointName="prod", EndpointConfigName="own")
    assert "nothing for prod that can be deleted" in run("remove", "prod", "--yes").err
    assert len(aws.list_models()["Models"]) == len(aws.list_endpoints()["Endpoints"]) == 1


@pytest.mark.parametrize("reference", ["pool", "specifications", "pending", "idle config"])
def test_every_kind_of_reference_keeps_the_model_and_its_data(run, aws, deployed, reference):
    pool = {"InstanceType": "ml.g6.xlarge", "Priority": 1, "ModelNameOverride": deployed}
    make_config(aws, "other", **({"InstancePools": [pool]} if reference == "pool" else {}))
    aws.create_endpoint(EndpointName="other", EndpointConfigName="other")
    if reference == "specifications":
        aws.components["c"] = {
            "InferenceComponentName": "c",
            "EndpointName": "other",
            "Specifications": [{"InstanceType": "ml.g6.xlarge", "ModelName": deployed}],
            "states": [],
        }
    elif reference == "pending":
        aws.described["PendingDeploymentSummary"] = {"EndpointConfigName": deployed}
    elif reference == "idle config":
        make_config(aws, "for-rolling-back", ModelName=deployed)
    assert run("remove", "demo", "--yes").code == 0
    assert [one["EndpointName"] for one in aws.list_endpoints()["Endpoints"]] == ["other"]
    assert models(aws) == [deployed] and len(keys()) == 1


def test_another_model_keeps_the_data_that_it_names(run, aws, deployed):
    (key,) = keys()
    container = {"Image": IMAGE, "ModelDataUrl": f"s3://bucket/{key}"}
    aws.create_model(ModelName="batch", PrimaryContainer=container, ExecutionRoleArn=ROLE)
    assert run("remove", "demo", "--yes").code == 0
    assert models(aws) == ["batch"] and keys() == [key]


def test_nothing_is_deleted_during_a_deployment(run, aws, deployed):
    make_config(aws, "own")
    aws.update_endpoint(EndpointName="demo", EndpointConfigName="own")
    aws.described.update(
        EndpointStatus="Updating", PendingDeploymentSummary={"EndpointConfigName": deployed}
    )
    assert run("remove", "demo", "--yes").code == 1
    assert models(aws) == [deployed] and len(keys()) == 1


def test_a_component_that_deploy_did_not_make_stops_it(run, aws, archive):
    assert run("deploy", archive(), *BASE).code == 0
    aws.components["theirs"] = {
        **aws.components["base"],
        "InferenceComponentName": "theirs",
        "Specification": {"ModelName": "their-model"},
    }
    done = run("remove", "demo", "--yes")
    assert done.code == 1 and "theirs" in done.err and len(aws.components) == 2

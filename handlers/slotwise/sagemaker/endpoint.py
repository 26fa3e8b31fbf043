"""The SageMaker calls that create an endpoint, or update one while keeping what is not changed."""

import re
import time
import uuid
from dataclasses import dataclass, field
from typing import Any

from slotwise.common.errors import LoadError
from slotwise.common.logs import log
from slotwise.common.types import Json
from slotwise.sagemaker import calls, environment
from slotwise.sagemaker.calls import Call
from slotwise.settings import images
from slotwise.settings.traps import ENTRY_POINT

START_UP = "ContainerStartupHealthCheckTimeoutInSeconds"
DOWNLOAD = "ModelDataDownloadTimeoutInSeconds"
USUAL_START_UP = 1200  # the LMI image's own limit for loading a model
LONGEST_START_UP = 3600  # the most that SageMaker accepts
STAMP = r"\d{8}-\d{6}-[0-9a-f]{4}"
_LONGEST_PREFIX = 42  # of a name that, with a stamp, has SageMaker's 63 characters
_CUDA_13_AMI = "al2023-ami-sagemaker-inference-gpu-4-1"
_HAS_OWN_DISK = re.compile(r"ml\.(g[5-7]|p[5-6]|[a-z]+\d+[a-z]*d)")


@dataclass
class EndpointSpec:
    """What was asked for. None keeps what the endpoint has."""

    name: str
    model_data: str | None = None
    image: str | None = None
    role: str | None = None
    instance_type: str | None = None
    instance_count: int | None = None
    ami: str | None = None
    variables: dict[str, str] = field(default_factory=dict)
    extra: dict[str, Json] = field(default_factory=dict)

    def more(self, section: str) -> Json:
        return self.extra.get(section, {})


@dataclass
class Current:
    """What exists. `model` and `config` have only the fields that their create calls take."""

    endpoint: Json = field(default_factory=dict)
    config: Json = field(default_factory=dict)
    model: Json = field(default_factory=dict)

    @property
    def container(self) -> Json:
        return dict(self.model.get("PrimaryContainer", {}))

    @property
    def variant(self) -> Json:
        return dict(self.config.get("ProductionVariants", [{}])[0])


def new_stamp() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{uuid.uuid4().hex[:4]}"


def name_prefix(endpoint: str) -> str:
    return endpoint[:_LONGEST_PREFIX].rstrip("-") + "-"


def _for_creating(client: Any, kind: str, described: Json) -> Json:
    """Keep the fields of a description that the matching create call takes, and add its tags."""
    members = client.meta.service_model.operation_model(f"Create{kind}").input_shape.members
    try:
        tags = client.list_tags(ResourceArn=described[f"{kind}Arn"])["Tags"]
    except client.exceptions.ClientError as error:  # a role may deploy without this permission
        log.warning("warning: the tags of %s are not kept: %s", described[f"{kind}Name"], error)
        tags = []
    described = {**described, "Tags": [tag for tag in tags if not tag["Key"].startswith("aws:")]}
    return {name: value for name, value in described.items() if name in members and value}


def describe_model(client: Any, name: str) -> Json:
    model = client.describe_model(ModelName=name)
    container, *others = model.pop("Containers", None) or [model.get("PrimaryContainer")]
    if others or not container:
        raise LoadError(f"the model {name} has several containers; update it with AWS's own tools")
    if container.get("ModelDataUrl"):  # a description may have both, and a new model may not
        container.pop("ModelDataSource", None)
    container.get("ModelDataSource", {}).get("S3DataSource", {}).pop("ETag", None)
    return _for_creating(client, "Model", {**model, "PrimaryContainer": container})


def describe(client: Any, name: str) -> Current:
    endpoint = calls.describe(client, "describe_endpoint", EndpointName=name)
    if endpoint is None:
        return Current()
    if (status := endpoint["EndpointStatus"]) not in ("InService", "UpdateRollbackFailed"):
        fix = "delete it first" if status == "Failed" else "wait until it is in service"
        raise LoadError(f"the endpoint {name} is {status}; {fix}")
    config = client.describe_endpoint_config(EndpointConfigName=endpoint["EndpointConfigName"])
    variant, *others = config["ProductionVariants"]
    if others:
        raise LoadError(f"the endpoint {name} has several variants; update it with AWS's own tools")
    if variant.get("InstancePools"):
        raise LoadError(f"the endpoint {name} has InstancePools; update it with AWS's own tools")
    # Scaling changes these without touching the config, and an update must not undo it.
    live = (endpoint.get("ProductionVariants") or [{}])[0]
    if count := live.get("DesiredInstanceCount") or live.get("CurrentInstanceCount"):
        variant["InitialInstanceCount"] = count
    model = describe_model(client, variant["ModelName"]) if "ModelName" in variant else {}
    return Current(endpoint, _for_creating(client, "EndpointConfig", config), model)


def refuse_change_under_scaling(scaling: Any, spec: EndpointSpec, current: Current) -> None:
    if not current.endpoint or spec.instance_type in (None, current.variant.get("InstanceType")):
        return
    variant = f"endpoint/{spec.name}/variant/{current.variant['VariantName']}"
    try:
        found = scaling.describe_scalable_targets(
            ServiceNamespace="sagemaker", ResourceIds=[variant]
        )
    except scaling.exceptions.ClientError:  # SageMaker will then say so itself
        return
    if found["ScalableTargets"]:
        raise LoadError(
            f"the instance type cannot change while {variant} is an auto scaling target; "
            "deregister it first, and register it again afterwards"
        )


def merged(*layers: Json) -> Json:
    """Lay each over the last. Objects merge, and a null removes."""
    result: Json = {}
    for layer in layers:
        for name, value in layer.items():
            if value is None:
                result.pop(name, None)
            elif isinstance(value, dict):
                result[name] = merged(result.get(name) or {}, value)
            else:
                result[name] = value
    return result


def _given(**values: Any) -> Json:
    return {name: value for name, value in values.items() if value is not None}


def data_fields(url: str) -> Json:
    """Return the fields of a container that name an archive, or a prefix that ends with /."""
    if not url.endswith("/"):
        return {"ModelDataUrl": url}
    source = {"S3Uri": url, "S3DataType": "S3Prefix", "CompressionType": "None"}
    return {"ModelDataSource": {"S3DataSource": source}}


def data_of(container: Json) -> str | None:
    source = container.get("ModelDataSource", {}).get("S3DataSource", {})
    return container.get("ModelDataUrl") or source.get("S3Uri") or None


def is_async(spec: EndpointSpec, current: Current) -> bool:
    return "AsyncInferenceConfig" in merged(current.config, spec.more("EndpointConfig"))


def _environment(spec: EndpointSpec, current: Current, container: Json) -> dict[str, str]:
    """An empty value removes a variable. Another handler's endpoint gets none of Slotwise's."""
    kept = current.container.get("Environment", {})
    asked = {**(spec.more("Container").get("Environment") or {}), **spec.variables}
    variables = {**kept, **asked}
    in_vllm = images.runs_vllm(container.get("Image"), variables)
    has_plugin = images.names_plugin(variables)
    has_slotwise = has_plugin or variables.get("OPTION_ENTRYPOINT") == ENTRY_POINT
    if spec.model_data or not current.model or has_slotwise:
        if in_vllm:
            variables = environment.for_vllm(variables, bool(data_of(container)))
        else:
            variables = environment.for_lmi(kept, asked, is_async(spec, current))
    return {name: value for name, value in variables.items() if value}


def new_model(spec: EndpointSpec, current: Current, stamp: str) -> Json:
    container = current.container
    if spec.model_data:
        container = merged(container, {"ModelDataUrl": None, "ModelDataSource": None})
        container.update(data_fields(spec.model_data))
    container = merged(container, spec.more("Container"), _given(Image=spec.image))
    container["Environment"] = _environment(spec, current, container)
    model = merged(current.model, spec.more("Model"), _given(ExecutionRoleArn=spec.role))
    return {**model, "ModelName": name_prefix(spec.name) + stamp, "PrimaryContainer": container}


def new_variant(spec: EndpointSpec, current: Current, model: Json) -> Json:
    """Return the variant without its model and its time limits."""
    asked = _given(
        InstanceType=spec.instance_type,
        InitialInstanceCount=spec.instance_count,
        InferenceAmiVersion=spec.ami,
    )
    kept = current.variant or {"VariantName": "AllTraffic", "InitialInstanceCount": 1}
    variant = merged(kept, spec.more("Variant"), asked)
    image, instance_type = model["PrimaryContainer"].get("Image"), variant.get("InstanceType", "")
    needed = {
        "--image": image,
        "--role": model.get("ExecutionRoleArn"),
        "--instance-type": instance_type or variant.get("ServerlessConfig"),
    }
    if missing := [flag for flag, value in needed.items() if not value]:
        raise LoadError(f"a new endpoint needs {', '.join(missing)}")
    if _HAS_OWN_DISK.match(instance_type) and "VolumeSizeInGB" in variant:
        raise LoadError(f"{instance_type} has a disk of its own; remove Variant.VolumeSizeInGB")
    # The default driver is too old for CUDA 13, and an image for CUDA 12 may hang on the new one.
    is_chosen = spec.ami or "InferenceAmiVersion" in spec.more("Variant")
    is_changed = spec.image or spec.instance_type
    if is_changed and not is_chosen and instance_type.startswith(("ml.g", "ml.p")):
        if re.search(r":.*cu13\d", image):
            variant["InferenceAmiVersion"] = _CUDA_13_AMI
        elif re.search(r":.*cu12\d", image) and variant.get("InferenceAmiVersion") == _CUDA_13_AMI:
            del variant["InferenceAmiVersion"]
    return variant


def time_limits(kept: Json, start_up: int) -> Json:
    """Give the container at least `start_up` seconds to start, but never less than it has."""
    wanted = max(min(start_up, LONGEST_START_UP), kept.get(START_UP, USUAL_START_UP))
    return {START_UP: wanted, DOWNLOAD: kept.get(DOWNLOAD, LONGEST_START_UP)}


def endpoint_calls(spec: EndpointSpec, current: Current, name: str, config: Json) -> list[Call]:
    """`config` has the fields of the endpoint config that are not simply kept."""
    config = {**merged(current.config, spec.more("EndpointConfig")), **config}
    create: Call = ("create_endpoint_config", {**config, "EndpointConfigName": name})
    endpoint = {**spec.more("Endpoint"), "EndpointName": spec.name, "EndpointConfigName": name}
    if not current.endpoint:
        return [create, ("create_endpoint", endpoint)]
    if current.endpoint.get("LastDeploymentConfig") and "DeploymentConfig" not in endpoint:
        endpoint.setdefault("RetainDeploymentConfig", True)  # its canary and its rollback alarms
    tags = {"ResourceArn": current.endpoint["EndpointArn"], "Tags": endpoint.pop("Tags", None)}
    tagging: list[Call] = [("add_tags", tags)] if tags["Tags"] else []
    return [create, *tagging, ("update_endpoint", endpoint)]


def plan(
    spec: EndpointSpec, current: Current, model: Json, variant: Json, start_up: int
) -> list[Call]:
    variant = {**variant, "ModelName": model["ModelName"]}
    if "ServerlessConfig" not in variant:
        variant = merged(variant, time_limits(variant, start_up))
        variant.update({k: v for k, v in spec.more("Variant").items() if k == START_UP and v})
    config = {"ProductionVariants": [variant]}
    return [("create_model", model), *endpoint_calls(spec, current, model["ModelName"], config)]


def wait(client: Any, name: str, config_name: str, timeout: float) -> None:
    def is_new(endpoint: Json) -> bool:
        return bool(endpoint["EndpointConfigName"] == config_name)

    endpoint = calls.settle(
        lambda: client.describe_endpoint(EndpointName=name), "EndpointStatus", is_new, timeout
    )
    assert endpoint
    # A failed update rolls back and is in service again, on its old config.
    if endpoint["EndpointStatus"] != "InService" or not is_new(endpoint):
        raise LoadError(
            f"the deployment failed: {calls.reason(endpoint, 'EndpointStatus')}\n"
            f"the container's log is in the CloudWatch group /aws/sagemaker/Endpoints/{name}"
        )


def delete(client: Any, name: str, timeout: float) -> None:
    """Return once the endpoint is gone. Until then, its config and its model are in use."""

    def look() -> Json | None:
        return calls.describe(client, "describe_endpoint", EndpointName=name)

    client.delete_endpoint(EndpointName=name)
    if left := calls.settle(look, "EndpointStatus", lambda _: False, timeout):
        raise LoadError(f"{name} was not deleted: {calls.reason(left, 'EndpointStatus')}")

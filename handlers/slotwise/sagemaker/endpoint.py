"""The SageMaker calls that create an endpoint, or update one while keeping what is not changed."""

import time
from dataclasses import dataclass, field
from typing import Any

from slotwise.common.errors import LoadError
from slotwise.common.types import Json
from slotwise.sagemaker.environment import VARIABLES

SECTIONS = ("Model", "Container", "EndpointConfig", "Variant", "Endpoint")
_BUSY = ("Creating", "Updating", "SystemUpdating", "RollingBack")
_POLL_SECONDS = 15
START_UP = "ContainerStartupHealthCheckTimeoutInSeconds"
USUAL_START_UP = 1200  # the LMI image's own limit for loading a model
LONGEST_START_UP = 3600  # the most that SageMaker accepts


@dataclass
class EndpointSpec:
    """What was asked for. None keeps what the endpoint has."""

    name: str
    model_data: str | None = None
    image: str | None = None
    role: str | None = None
    instance_type: str | None = None
    instance_count: int | None = None
    variables: dict[str, str] = field(default_factory=dict)
    extra: dict[str, Json] = field(default_factory=dict)


@dataclass
class Current:
    model: Json = field(default_factory=dict)
    config: Json = field(default_factory=dict)

    @property
    def variables(self) -> dict[str, str]:
        return dict(self.model.get("PrimaryContainer", {}).get("Environment", {}))


def _inputs_only(client: Any, operation: str, described: Json) -> Json:
    """Keep the fields of a description that the matching create call takes."""
    members = client.meta.service_model.operation_model(operation).input_shape.members
    return {name: value for name, value in described.items() if name in members and value}


def describe(client: Any, name: str) -> Current | None:
    try:
        endpoint = client.describe_endpoint(EndpointName=name)
    except client.exceptions.ClientError as error:
        if "could not find" in str(error).lower():
            return None
        raise
    if (status := endpoint["EndpointStatus"]) not in ("InService", "UpdateRollbackFailed"):
        fix = "delete it first" if status == "Failed" else "wait until it is in service"
        raise LoadError(f"the endpoint {name} is {status}; {fix}")
    config = client.describe_endpoint_config(EndpointConfigName=endpoint["EndpointConfigName"])
    variant, *others = config["ProductionVariants"]
    model = client.describe_model(ModelName=variant["ModelName"]) if "ModelName" in variant else {}
    containers = model.pop("Containers", None) or [model.get("PrimaryContainer")]
    if others or len(containers) != 1 or not containers[0]:
        raise LoadError(
            f"the endpoint {name} has several variants, containers or inference components; "
            "update it with AWS's own tools"
        )
    # Scaling changes these without touching the config, and an update must not undo it.
    live = (endpoint.get("ProductionVariants") or [{}])[0]
    if count := live.get("DesiredInstanceCount") or live.get("CurrentInstanceCount"):
        variant["InitialInstanceCount"] = count
    return Current(
        _inputs_only(client, "CreateModel", {**model, "PrimaryContainer": containers[0]}),
        _inputs_only(client, "CreateEndpointConfig", config),
    )


def _merged(*layers: Json) -> Json:
    """Lay each over the last. Objects merge, and a null removes."""
    result: Json = {}
    for layer in layers:
        for name, value in layer.items():
            if value is None:
                result.pop(name, None)
            elif isinstance(value, dict):
                result[name] = _merged(result.get(name) or {}, value)
            else:
                result[name] = value
    return result


def _given(**values: Any) -> Json:
    return {name: value for name, value in values.items() if value is not None}


def _data(uri: str | None) -> Json:
    if uri is None:
        return {}
    if not uri.endswith("/"):
        return {"ModelDataUrl": uri, "ModelDataSource": None}
    source = {"S3Uri": uri, "S3DataType": "S3Prefix", "CompressionType": "None"}
    return {"ModelDataUrl": None, "ModelDataSource": {"S3DataSource": source}}


def environment(spec: EndpointSpec, current: Current | None) -> dict[str, str]:
    """Return the container's variables. An empty value removes one."""
    kept = current.variables if current else {}
    extra = spec.extra.get("Container", {}).get("Environment") or {}
    entry_point = {"OPTION_ENTRYPOINT": VARIABLES["OPTION_ENTRYPOINT"]} if spec.model_data else {}
    merged = {**VARIABLES, **kept, **entry_point, **extra, **spec.variables}
    return {name: value for name, value in merged.items() if value}


def _start_up(variant: Json, loading_timeout: int) -> Json:
    """Give the container as long to start as DJL gives the model to load, but never less time."""
    wanted = min(loading_timeout, LONGEST_START_UP)
    if "ServerlessConfig" in variant or wanted <= variant.get(START_UP, USUAL_START_UP):
        return {}
    return {START_UP: wanted}


def plan(
    spec: EndpointSpec, current: Current | None, stamp: str, loading_timeout: int = 0
) -> list[tuple[str, Json]]:
    """Return the calls to make, as boto3's method names with their arguments.

    `loading_timeout` is DJL's limit in seconds, or 0 if the settings do not name one.
    """
    extra = {section: spec.extra.get(section, {}) for section in SECTIONS}
    old = current or Current()
    name = f"{spec.name[: 62 - len(stamp)].rstrip('-')}-{stamp}"
    container = _merged(
        old.model.get("PrimaryContainer", {}),
        extra["Container"],
        _given(Image=spec.image),
        _data(spec.model_data),
    )
    container["Environment"] = environment(spec, current)
    model = _merged(old.model, extra["Model"], _given(ExecutionRoleArn=spec.role))
    model.update(ModelName=name, PrimaryContainer=container)
    defaults = {
        "VariantName": "AllTraffic",
        "InitialInstanceCount": 1,
        START_UP: USUAL_START_UP,
    }
    kept = old.config.get("ProductionVariants", [defaults])[0]
    variant = _merged(
        kept,
        _start_up(kept, loading_timeout),
        extra["Variant"],
        _given(InstanceType=spec.instance_type, InitialInstanceCount=spec.instance_count),
        {"ModelName": name},
    )
    config = _merged(old.config, extra["EndpointConfig"])
    config.update(EndpointConfigName=name, ProductionVariants=[variant])
    needed = {
        "--image": container.get("Image"),
        "--role": model.get("ExecutionRoleArn"),
        "--instance-type": variant.get("InstanceType") or variant.get("ServerlessConfig"),
    }
    if missing := [flag for flag, value in needed.items() if not value]:
        raise LoadError(f"a new endpoint needs {', '.join(missing)}")
    endpoint = {**extra["Endpoint"], "EndpointName": spec.name, "EndpointConfigName": name}
    return [
        ("create_model", model),
        ("create_endpoint_config", config),
        ("update_endpoint" if current else "create_endpoint", endpoint),
    ]


def validate(client: Any, calls: list[tuple[str, Json]]) -> None:
    """Find a misspelt field before anything is uploaded or created."""
    from botocore.validate import validate_parameters

    for method, arguments in calls:
        operation = client.meta.service_model.operation_model(
            client.meta.method_to_api_mapping[method]
        )
        validate_parameters(arguments, operation.input_shape)


def wait(client: Any, name: str, config_name: str, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while (endpoint := client.describe_endpoint(EndpointName=name))["EndpointStatus"] in _BUSY:
        if time.monotonic() > deadline:
            raise LoadError(f"time is up, and the endpoint is still {endpoint['EndpointStatus']}")
        time.sleep(_POLL_SECONDS)
    # A failed update rolls back and is in service again, on its old config.
    if endpoint["EndpointStatus"] != "InService" or endpoint["EndpointConfigName"] != config_name:
        reason = endpoint.get("FailureReason") or endpoint["EndpointStatus"]
        raise LoadError(
            f"the deployment failed: {reason}\n"
            f"the container's log is in the CloudWatch group /aws/sagemaker/Endpoints/{name}"
        )

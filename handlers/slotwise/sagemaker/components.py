"""Inference components: one for the base model, and one for each adapter."""

from typing import Any

from slotwise.common.errors import LoadError
from slotwise.common.types import Json
from slotwise.sagemaker import calls, endpoint
from slotwise.sagemaker.calls import Call
from slotwise.sagemaker.endpoint import Current, EndpointSpec

_STATUS, _GPUS = "InferenceComponentStatus", "NumberOfAcceleratorDevicesRequired"
_LEAST_MEMORY_MB = 1024  # it decides only where a copy fits, and is no limit on the container
_WEIGHTS_AND_IMAGE = ("ArtifactUrl", "DeployedImage")  # the part of a container that is replaced


def describe(client: Any, name: str, endpoint_name: str | None = None) -> Json | None:
    found = calls.describe(client, "describe_inference_component", InferenceComponentName=name)
    if found and endpoint_name not in (None, found["EndpointName"]):
        raise LoadError(f"the component {name} is on another endpoint, {found['EndpointName']}")
    return found


def on_endpoint(client: Any, endpoint_name: str) -> list[Json]:
    pages = client.get_paginator("list_inference_components").paginate(
        EndpointNameEquals=endpoint_name
    )
    names = [one["InferenceComponentName"] for page in pages for one in page["InferenceComponents"]]
    return [found for name in names if (found := describe(client, name))]


def specifications(component: Json) -> list[Json]:
    """A component has one specification, or else one for each instance type."""
    return component.get("Specifications") or [component.get("Specification", {})]


def base_of(component: Json) -> str | None:
    """Return None if the component is not an adapter."""
    return specifications(component)[0].get("BaseInferenceComponentName") or None


def artifact_of(component: Json) -> str:
    urls = (one.get("Container", {}).get("ArtifactUrl", "") for one in specifications(component))
    return ",".join(dict.fromkeys(urls))


def require_one_specification(component: Json) -> None:
    if component.get("Specifications") or "Specification" not in component:
        raise LoadError(
            f"the component {component['InferenceComponentName']} has Specifications, one for "
            "each instance type; update it with AWS's own tools"
        )


def variables_of(component: Json | None) -> dict[str, str]:
    return dict(_kept(component).get("Container", {}).get("Environment", {}))


def _kept(existing: Json | None) -> Json:
    """Return what an update keeps of a specification: all but the model, weights and image."""
    kept = dict(existing["Specification"]) if existing else {}
    kept.pop("ModelName", None)
    container = {
        key: value
        for key, value in kept.pop("Container", {}).items()
        if value and key not in _WEIGHTS_AND_IMAGE
    }
    return {**kept, "Container": container} if container else kept


def _arguments(name: str, specification: Json, existing: Json | None) -> Json:
    arguments: Json = {"InferenceComponentName": name, "Specification": specification}
    # Unlike an endpoint's update, a component's has no flag that keeps its policy and alarms.
    if existing and existing.get("LastDeploymentConfig"):
        arguments["DeploymentConfig"] = existing["LastDeploymentConfig"]
    return arguments


def gpus_of(component: Json | None) -> int | None:
    needs = component["Specification"].get("ComputeResourceRequirements", {}) if component else {}
    return int(needs[_GPUS]) if _GPUS in needs else None


def plan_base(
    spec: EndpointSpec,
    current: Current,
    model: Json,
    variant: Json,
    name: str,
    existing: Json | None,
    gpus: int,
    start_up: int,
) -> list[Call]:
    old = _kept(existing)
    needs: Json = {"MinMemoryRequiredInMb": _LEAST_MEMORY_MB}
    needs.update(old.get("ComputeResourceRequirements", {}))
    needs.update({_GPUS: gpus} if gpus else {})
    specification = {
        **old,
        "ModelName": model["ModelName"],
        "StartupParameters": endpoint.time_limits(old.get("StartupParameters", {}), start_up),
        "ComputeResourceRequirements": needs,
    }
    if own := variables_of(existing):
        # The component's own variables would hide the new model's, so they change with those.
        variables = model["PrimaryContainer"]["Environment"]
        specification["Container"]["Environment"] = {
            variable: variables[variable] for variable in own if variable in variables
        }
    component = _arguments(name, specification, existing)
    planned: list[Call] = [("create_model", model)]
    if not current.endpoint:
        config = {"ExecutionRoleArn": model["ExecutionRoleArn"], "ProductionVariants": [variant]}
        planned += endpoint.endpoint_calls(spec, current, model["ModelName"], config)
    elif variant != current.variant or spec.more("EndpointConfig") or spec.more("Endpoint"):
        raise LoadError(
            f"this needs a change to the instances or the config of {spec.name}, which has "
            "inference components; make that with AWS's own tools first"
        )
    if not existing:
        component.update(EndpointName=spec.name, VariantName=variant["VariantName"])
        component["RuntimeConfig"] = {"CopyCount": variant.get("InitialInstanceCount", 1)}
    method = "update_inference_component" if existing else "create_inference_component"
    return [*planned, (method, endpoint.merged(component, spec.more("Component")))]


def adapter_call(endpoint_name: str, name: str, base: str, url: str, existing: Json | None) -> Call:
    container = {**_kept(existing).get("Container", {}), "ArtifactUrl": url}
    specification = {"BaseInferenceComponentName": base, "Container": container}
    arguments = _arguments(name, specification, existing)
    if existing:
        return "update_inference_component", arguments
    return "create_inference_component", {**arguments, "EndpointName": endpoint_name}


def wait(client: Any, call: Call, seconds: float) -> None:
    name, sent = call[1]["InferenceComponentName"], call[1]

    def is_new(component: Json) -> bool:
        if model := sent["Specification"].get("ModelName"):
            return bool(specifications(component)[0].get("ModelName") == model)
        return artifact_of(component) == artifact_of(sent)

    component = calls.settle(lambda: describe(client, name), _STATUS, is_new, seconds)
    if not component or component[_STATUS] != "InService" or not is_new(component):
        reason = component and calls.reason(component, _STATUS)
        raise LoadError(
            f"the component {name} failed: {reason or 'it is gone'}\nthe container's log is in the "
            "CloudWatch group of its base, under /aws/sagemaker/InferenceComponents/"
        )


def delete(client: Any, name: str, seconds: float) -> None:
    client.delete_inference_component(InferenceComponentName=name)
    if left := calls.settle(lambda: describe(client, name), _STATUS, lambda _: False, seconds):
        raise LoadError(f"{name} was not deleted: {left.get('FailureReason') or left[_STATUS]}")

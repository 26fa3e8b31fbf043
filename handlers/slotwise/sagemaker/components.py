"""Inference components: one for the base model, and one for each adapter."""

from typing import Any

from slotwise.common.errors import LoadError
from slotwise.common.types import Json
from slotwise.sagemaker import calls, endpoint
from slotwise.sagemaker.calls import Call
from slotwise.sagemaker.endpoint import Current, EndpointSpec

_STATUS, _GPUS = "InferenceComponentStatus", "NumberOfAcceleratorDevicesRequired"
_LEAST_MEMORY_MB = 1024  # it decides only where a copy fits, and is no limit on the container
_KEPT = ("StartupParameters", "ComputeResourceRequirements", "DataCacheConfig", "SchedulingConfig")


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


def base_of(component: Json) -> str | None:
    """Return None if the component is not an adapter."""
    return component.get("Specification", {}).get("BaseInferenceComponentName") or None


def artifact_of(component: Json) -> str:
    return str(component.get("Specification", {}).get("Container", {}).get("ArtifactUrl", ""))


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
    old = existing["Specification"] if existing else {}
    needs: Json = {"MinMemoryRequiredInMb": _LEAST_MEMORY_MB}
    needs.update(old.get("ComputeResourceRequirements", {}))
    needs.update({_GPUS: gpus} if gpus else {})
    specification = {
        **{key: old[key] for key in _KEPT if key in old},
        "ModelName": model["ModelName"],
        "StartupParameters": endpoint.time_limits(old.get("StartupParameters", {}), start_up),
        "ComputeResourceRequirements": needs,
    }
    component: Json = {"InferenceComponentName": name, "Specification": specification}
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


def adapter_call(endpoint_name: str, name: str, base: str, url: str, is_new: bool) -> Call:
    specification = {"BaseInferenceComponentName": base, "Container": {"ArtifactUrl": url}}
    arguments = {"InferenceComponentName": name, "Specification": specification}
    if is_new:
        return "create_inference_component", {**arguments, "EndpointName": endpoint_name}
    return "update_inference_component", arguments


def wait(client: Any, call: Call, seconds: float) -> None:
    name, sent = call[1]["InferenceComponentName"], call[1]

    def is_new(component: Json) -> bool:
        models = {one["Specification"].get("ModelName") for one in (component, sent)}
        return len(models) == 1 and artifact_of(component) == artifact_of(sent)

    component = calls.settle(lambda: describe(client, name), _STATUS, is_new, seconds)
    if not component or component[_STATUS] != "InService" or not is_new(component):
        reason = component and (component.get("FailureReason") or component[_STATUS])
        raise LoadError(
            f"the component {name} failed: {reason or 'it is gone'}\nthe container's log is in the "
            "CloudWatch group of its base, under /aws/sagemaker/InferenceComponents/"
        )


def delete(client: Any, name: str, seconds: float) -> None:
    client.delete_inference_component(InferenceComponentName=name)
    if left := calls.settle(lambda: describe(client, name), _STATUS, lambda _: False, seconds):
        raise LoadError(f"{name} was not deleted: {left.get('FailureReason') or left[_STATUS]}")

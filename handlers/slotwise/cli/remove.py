"""`slotwise remove`."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import typer

from slotwise.common.errors import LoadError
from slotwise.common.s3 import split
from slotwise.common.types import Json
from slotwise.sagemaker import aws, calls, components, endpoint

_WAIT_SECONDS = 1800
Deletion = tuple[str, Callable[[], object]]  # what it is, and the call that deletes it


def _names(client: Any, kind: str, method: str, **filters: str) -> list[str]:
    pages = client.get_paginator(method).paginate(**filters)
    return [item[f"{kind}Name"] for page in pages for item in page[f"{kind}s"]]


def _stamped(client: Any, kind: str, method: str, name: str, running: str | None) -> list[str]:
    """List the models or configs that deploy named for this endpoint."""
    prefix = endpoint.name_prefix(name)
    names = _names(client, kind, method, NameContains=prefix)
    names = [one for one in names if re.fullmatch(re.escape(prefix) + endpoint.STAMP, one)]
    # A name that was shortened may be shared with another endpoint.
    return names if prefix == f"{name}-" else [one for one in names if one == running]


def _data_of(client: Any, model_name: str) -> list[str]:
    model = calls.describe(client, "describe_model", ModelName=model_name) or {}
    containers = [model.get("PrimaryContainer") or {}, *(model.get("Containers") or ())]
    return [url for container in containers if (url := endpoint.data_of(container))]


def _used_by(client: Any, name: str) -> tuple[set[str], list[Json]]:
    """Return the config, models and URLs that an endpoint needs, and also its components."""
    config_name = client.describe_endpoint(EndpointName=name)["EndpointConfigName"]
    config = (
        calls.describe(client, "describe_endpoint_config", EndpointConfigName=config_name) or {}
    )
    variants = [
        *config.get("ProductionVariants", ()),
        *(config.get("ShadowProductionVariants") or ()),
    ]
    found = (
        [] if all("ModelName" in one for one in variants) else components.on_endpoint(client, name)
    )
    holders = [*variants, *(one.get("Specification", {}) for one in found)]
    models = [one["ModelName"] for one in holders if "ModelName" in one]
    urls = [url for model in models for url in _data_of(client, model)]
    return {config_name, *models, *urls, *map(components.artifact_of, found)}, found


def _uploads(s3: Any, name: str, urls: list[str]) -> Iterator[tuple[str, str]]:
    """List the archives beside those in use too: an adapter's earlier ones are named nowhere."""
    stamped = rf"{endpoint.STAMP}/[\w-]+\.tar\.gz"
    matches = (re.fullmatch(rf"(s3://.*/{re.escape(name)}/){stamped}", url) for url in urls)
    for bucket, prefix in sorted({split(match[1]) for match in matches if match}):
        for page in s3.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix):
            for item in page.get("Contents", ()):
                if re.fullmatch(stamped, item["Key"].removeprefix(prefix)):
                    yield bucket, item["Key"]


def _deletions(session: Any, name: str) -> Iterator[Deletion]:
    client, s3 = session.client("sagemaker"), session.client("s3")
    running = (calls.describe(client, "describe_endpoint", EndpointName=name) or {}).get(
        "EndpointConfigName"
    )
    configs = _stamped(client, "EndpointConfig", "list_endpoint_configs", name, running)
    models = _stamped(client, "Model", "list_models", name, running)
    goes = running in configs  # otherwise deploy did not make what it runs, or it was rolled back
    needed: set[str] = set()  # by the endpoints that stay
    for other in _names(client, "Endpoint", "list_endpoints"):
        if not (goes and other == name):
            needed |= _used_by(client, other)[0]
    urls = [url for model in models for url in _data_of(client, model)]
    if goes:
        found = _used_by(client, name)[1]
        urls += map(components.artifact_of, found)
        for component in sorted(found, key=lambda one: components.base_of(one) is None):
            each = component["InferenceComponentName"]
            yield (
                f"component {each}",
                functools.partial(components.delete, client, each, _WAIT_SECONDS),
            )
        yield f"endpoint {name}", functools.partial(client.delete_endpoint, EndpointName=name)
    for each in sorted({*configs} - needed):
        delete = functools.partial(client.delete_endpoint_config, EndpointConfigName=each)
        yield f"endpoint config {each}", delete
    for each in sorted({*models} - needed):
        yield f"model {each}", functools.partial(client.delete_model, ModelName=each)
    for bucket, key in _uploads(s3, name, urls):
        if (url := f"s3://{bucket}/{key}") not in needed:
            yield f"upload {url}", functools.partial(s3.delete_object, Bucket=bucket, Key=key)


def remove(
    name: Annotated[str, typer.Argument(help="The endpoint.")],
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
    region: str | None = None,
) -> None:
    """Delete what deploy made for an endpoint, after showing it."""
    with aws.session(region) as session:
        deletions = list(_deletions(session, name))
        if not deletions:
            raise LoadError(f"deploy has made nothing for {name} that can be deleted")
        for what, _ in deletions:
            typer.echo(what)
        if not yes:
            typer.confirm("Delete these?", abort=True)
        for _, delete in deletions:
            delete()
    typer.echo("Deleted. The logs are still in CloudWatch.")

"""`slotwise remove`."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import typer

from slotwise.common.errors import LoadError
from slotwise.common.s3 import split
from slotwise.sagemaker import aws, calls, components, endpoint

_WAIT_SECONDS = 1800
Deletion = tuple[str, Callable[[], object]]  # what it is, and the call that deletes it


def _stamped(client: Any, kind: str, method: str, name: str, in_use: set[str]) -> list[str]:
    """List the models or configs that deploy named for this endpoint."""
    prefix = endpoint.name_prefix(name)
    pages = client.get_paginator(method).paginate(NameContains=prefix)
    names = [item[f"{kind}Name"] for page in pages for item in page[f"{kind}s"]]
    names = [one for one in names if re.fullmatch(re.escape(prefix) + endpoint.STAMP, one)]
    # A name that was shortened may be shared with another endpoint.
    return names if prefix == f"{name}-" else [one for one in names if one in in_use]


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
    described = calls.describe(client, "describe_endpoint", EndpointName=name)
    in_use = {described["EndpointConfigName"]} if described else set()
    configs = _stamped(client, "EndpointConfig", "list_endpoint_configs", name, in_use)
    models, urls = _stamped(client, "Model", "list_models", name, in_use), []
    if in_use & {*configs}:  # otherwise deploy did not make what it runs, or it was rolled back
        config = client.describe_endpoint_config(EndpointConfigName=next(iter(in_use)))
        has_components = "ModelName" not in config["ProductionVariants"][0]
        found = components.on_endpoint(client, name) if has_components else []
        for component in sorted(found, key=lambda one: components.base_of(one) is None):
            each = component["InferenceComponentName"]
            urls.append(components.artifact_of(component))
            yield (
                f"component {each}",
                functools.partial(components.delete, client, each, _WAIT_SECONDS),
            )
        yield f"endpoint {name}", functools.partial(client.delete_endpoint, EndpointName=name)
    elif described:
        running = client.describe_endpoint_config(EndpointConfigName=next(iter(in_use)))
        if "ModelName" not in running["ProductionVariants"][0]:
            raise LoadError(f"deploy did not create {name}; remove its components with AWS's tools")
    for each in configs:
        delete = functools.partial(client.delete_endpoint_config, EndpointConfigName=each)
        yield f"endpoint config {each}", delete
    for each in models:
        urls.append(
            endpoint.data_of(endpoint.describe_model(client, each)["PrimaryContainer"]) or ""
        )
        yield f"model {each}", functools.partial(client.delete_model, ModelName=each)
    for bucket, key in _uploads(s3, name, urls):
        delete = functools.partial(s3.delete_object, Bucket=bucket, Key=key)
        yield f"upload s3://{bucket}/{key}", delete


def remove(
    name: Annotated[str, typer.Argument(help="The endpoint.")],
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
    region: str | None = None,
) -> None:
    """Delete what deploy made for an endpoint, after showing it."""
    with aws.session(region) as session:
        deletions = list(_deletions(session, name))
        if not deletions:
            raise LoadError(f"deploy has made nothing for {name}")
        for what, _ in deletions:
            typer.echo(what)
        if not yes:
            typer.confirm("Delete these?", abort=True)
        for _, delete in deletions:
            delete()
    typer.echo("Deleted. The logs are still in CloudWatch.")

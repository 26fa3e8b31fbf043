"""`slotwise remove`."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, NamedTuple

import typer

from slotwise.common.errors import LoadError
from slotwise.common.s3 import split
from slotwise.common.types import Json
from slotwise.sagemaker import aws, calls, components, endpoint, usage

_WAIT_SECONDS = 1800


class _Resource(NamedTuple):
    label: str
    delete: Callable[[], object]
    is_needed: bool = False


def _is_stamped(resource: str, name: str) -> bool:
    return bool(re.fullmatch(re.escape(endpoint.name_prefix(name)) + endpoint.STAMP, resource))


def _made_by_deploy(names: Iterable[str], name: str, running: str | None) -> list[str]:
    """Choose the models or configs that deploy named for this endpoint."""
    stamped = sorted(one for one in names if _is_stamped(one, name))
    if endpoint.name_prefix(name) == f"{name}-":
        return stamped
    return [one for one in stamped if one == running]  # a shortened name may be another's too


def _uploads(s3: Any, name: str, urls: set[str]) -> Iterator[str]:
    """List the archives in `urls` that deploy or `adapters` uploaded, and adapters' earlier ones.

    Those earlier ones are named nowhere. Model data that is not in `urls` is left, since it may
    belong to another account's endpoint of the same name.
    """
    stamped = rf"{endpoint.STAMP}/[\w-]+\.tar\.gz"
    matches = (re.fullmatch(rf"(s3://.*/{re.escape(name)}/){stamped}", url) for url in urls)
    for bucket, prefix in sorted({split(match[1]) for match in matches if match}):
        for page in s3.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix):
            for key in (item["Key"] for item in page.get("Contents", ())):
                url = f"s3://{bucket}/{key}"
                is_ours = url in urls or not key.endswith("/model.tar.gz")
                if is_ours and re.fullmatch(stamped, key.removeprefix(prefix)):
                    yield url


def _own_components(client: Any, name: str) -> list[Json]:
    """Return the endpoint's components, each adapter before its base."""
    found = components.on_endpoint(client, name)
    for component in found:
        models = [one.get("ModelName", "") for one in components.specifications(component)]
        if not (components.base_of(component) or all(_is_stamped(one, name) for one in models)):
            raise LoadError(
                f"{name} also runs the component {component['InferenceComponentName']}, whose "
                "model deploy did not make; delete that component first"
            )
    return sorted(found, key=lambda one: components.base_of(one) is None)


def _resources(session: Any, name: str) -> Iterator[_Resource]:
    """List what deploy made, in the order in which it can be deleted."""
    client, s3 = session.client("sagemaker"), session.client("s3")
    described = calls.describe(client, "describe_endpoint", EndpointName=name) or {}
    if (status := described.get("EndpointStatus")) in calls.BUSY:
        raise LoadError(f"the endpoint {name} is {status}; wait until that has ended")
    running = described.get("EndpointConfigName")
    all_configs, all_models = usage.list_configs(client), usage.list_models(client)
    configs = _made_by_deploy(all_configs, name, running)
    models = _made_by_deploy(all_models, name, running)
    if not (configs or models):
        return
    goes = running in configs  # otherwise deploy did not make what it runs, or it was rolled back
    used = usage.Usage(client, name if goes else None, all_configs, all_models, {*configs, *models})
    found = _own_components(client, name) if goes else []
    for each in (component["InferenceComponentName"] for component in found):
        delete = functools.partial(components.delete, client, each, _WAIT_SECONDS)
        yield _Resource(f"component {each}", delete)
    if described:
        delete = functools.partial(endpoint.delete, client, name, _WAIT_SECONDS)
        yield _Resource(f"endpoint {name}", delete, is_needed=not goes)
    for each in configs:
        delete = functools.partial(client.delete_endpoint_config, EndpointConfigName=each)
        yield _Resource(f"endpoint config {each}", delete, used.needs(each))
    for each in models:
        delete = functools.partial(client.delete_model, ModelName=each)
        yield _Resource(f"model {each}", delete, used.needs(each))
    holders = [*found, *(calls.describe(client, "describe_model", ModelName=m) for m in models)]
    for url in _uploads(s3, name, set(usage.strings_in(holders))):
        bucket, key = split(url)
        delete = functools.partial(s3.delete_object, Bucket=bucket, Key=key)
        yield _Resource(f"upload {url}", delete, used.needs(url))


def remove(
    name: Annotated[str, typer.Argument(help="The endpoint.")],
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
    region: str | None = None,
) -> None:
    """Delete what deploy made for an endpoint, after showing it."""
    with aws.session(region) as session:
        resources = list(_resources(session, name))
        for resource in resources:
            if resource.is_needed:
                typer.echo(f"Leaving the {resource.label}, which is in use.")
        unused = [resource for resource in resources if not resource.is_needed]
        if not unused:
            raise LoadError(f"deploy has made nothing for {name} that can be deleted")
        labels = [resource.label for resource in unused]
        typer.echo("\n".join(labels))
        if not yes:
            typer.confirm("Delete these?", abort=True)
            if labels != [one.label for one in _resources(session, name) if not one.is_needed]:
                raise LoadError("the list has changed meanwhile; nothing was deleted, run it again")
        for resource in unused:
            resource.delete()
            typer.echo(f"Deleted the {resource.label}.")
    typer.echo("The logs are still in CloudWatch.")

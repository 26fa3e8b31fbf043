"""`slotwise deploy`."""

import json
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from slotwise.cli import deploy_checks
from slotwise.cli.options import Env, EnvFile, Uploads, read_variables
from slotwise.cli.package import report_left_out
from slotwise.common.errors import LoadError
from slotwise.common.s3 import split
from slotwise.common.types import Json
from slotwise.preflight import target
from slotwise.sagemaker import archive, aws, calls, components, endpoint
from slotwise.sagemaker.calls import Call
from slotwise.sagemaker.endpoint import Current, EndpointSpec
from slotwise.sagemaker.environment import LONGEST_ASYNC_CALL, LONGEST_STREAM
from slotwise.sagemaker.extra import read_extra
from slotwise.settings.findings import masked

_SECONDS_BEFORE_START_UP = 2400  # for SageMaker to find instances and fetch the image and model


def _upload(s3: Any, source: Path, recipe: archive.Recipe, uri: str) -> None:
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    bucket, key = split(uri)
    with (
        tempfile.TemporaryDirectory() as folder,
        Progress(
            *Progress.get_default_columns(), DownloadColumn(), console=Console(stderr=True)
        ) as bar,
    ):
        file = source
        if source.is_dir():
            packing, file = bar.add_task("Packing", total=None), Path(folder, "model.tar.gz")
            left_out = archive.build(
                source,
                recipe,
                file,
                advance=lambda done, total: bar.update(packing, completed=done, total=total),
            )
            report_left_out(left_out)
        task = bar.add_task("Uploading", total=file.stat().st_size)
        s3.upload_file(str(file), bucket, key, Callback=lambda size: bar.advance(task, size))


def _without_secrets(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _without_secrets(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_secrets(item, key) for item in value]
    return masked(key, value) if isinstance(value, str) else value


def _existing_component(client: Any, name: str | None, current: Current) -> Json | None:
    """Return the base component if it exists, and put its model into `current`."""
    has_components = bool(current.endpoint) and not current.model
    if current.endpoint and has_components != bool(name):
        fix = "pass --component" if has_components else "deploy the component to a new endpoint"
        has = "has" if has_components else "has no"
        raise LoadError(f"the endpoint {has} inference components; {fix}")
    if not (name and has_components):
        return None
    existing = components.describe(client, name, current.endpoint["EndpointName"])
    if existing is None:
        return None
    components.require_one_specification(existing)
    if "ModelName" not in existing["Specification"]:
        raise LoadError(f"the component {name} has no model, so deploy cannot update it")
    current.model = endpoint.describe_model(client, existing["Specification"]["ModelName"])
    own = {"PrimaryContainer": {"Environment": components.variables_of(existing)}}
    current.model = endpoint.merged(current.model, own)
    return existing


def _component_gpus(asked: int | None, existing: Json | None, instance_type: str) -> int:
    known = target.gpus_of(instance_type)
    if number := asked or components.gpus_of(existing):
        return number
    if known is None:
        raise LoadError(f"the GPUs of {instance_type} are not known; pass --gpus")
    return known.number


def _carry_out(client: Any, spec: EndpointSpec, planned: list[Call], timeout: int) -> None:
    for call in planned:
        calls.make(client, call)
        method, arguments = call
        if method in ("create_endpoint", "update_endpoint"):
            config = arguments["EndpointConfigName"]
            typer.echo(f"Created the model and the endpoint config {config}. Waiting ...")
            endpoint.wait(client, spec.name, config, timeout)
        elif method.endswith("_inference_component"):
            typer.echo(f"Waiting for the component {arguments['InferenceComponentName']} ...")
            components.wait(client, call, timeout)


def _say_how_to_roll_back(current: Current, existing: Json | None) -> None:
    if existing:
        typer.echo(f"Its previous model was {existing['Specification']['ModelName']}.")
    elif current.model:
        name, config = (current.endpoint[key] for key in ("EndpointName", "EndpointConfigName"))
        typer.echo(
            "To roll back: aws sagemaker update-endpoint "
            f"--endpoint-name {name} --endpoint-config-name {config}"
        )


def deploy(
    name: Annotated[str, typer.Option("--endpoint", help="The endpoint to create or update.")],
    source: Annotated[
        str | None,
        typer.Argument(
            help="A model directory, an archive from package, or an s3:// archive or prefix/. "
            "Without it, an update keeps the model data."
        ),
    ] = None,
    s3: Uploads = None,
    image: Annotated[str | None, typer.Option(help="The URI of an LMI or vLLM image.")] = None,
    role: Annotated[str | None, typer.Option(help="The execution role's ARN.")] = None,
    instance_type: Annotated[str | None, typer.Option(help="Such as ml.g6.2xlarge.")] = None,
    instance_count: Annotated[int | None, typer.Option(min=1)] = None,
    ami: Annotated[
        str | None, typer.Option(help="InferenceAmiVersion, if the image's tag hides its CUDA.")
    ] = None,
    component: Annotated[
        str | None, typer.Option(help="Deploy the model as an inference component of this name.")
    ] = None,
    gpus: Annotated[int | None, typer.Option(min=1, help="The component's GPUs; else all.")] = None,
    env: Env = None,
    env_file: EnvFile = None,
    extra: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="JSON with more fields.")
    ] = None,
    region: str | None = None,
    timeout: Annotated[
        int | None,
        typer.Option(min=1, help="Seconds to wait. Unset, 2,400 plus the start-up limit."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the calls and stop.")] = False,
) -> None:
    """Check the settings, upload the model, and create or update a SageMaker endpoint."""
    stamp = endpoint.new_stamp()
    if gpus and not component:
        raise LoadError("--gpus needs --component")
    local = Path(source) if source and not source.startswith("s3://") else None
    if local and not local.exists():
        raise LoadError(f"{local} does not exist")
    if local and not (s3 or "").startswith("s3://"):
        raise LoadError("uploading needs --s3 s3://bucket/prefix")
    data = f"{(s3 or '').rstrip('/')}/{name}/{stamp}/model.tar.gz" if local else source
    spec = EndpointSpec(name, data, image, role, instance_type, instance_count, ami)
    spec.variables, spec.extra = read_variables(env_file, env), read_extra(extra, bool(component))
    with aws.session(region) as session:
        client, current = session.client("sagemaker"), Current()
        if dry_run and session.get_credentials() is None:
            typer.echo("There are no AWS credentials, so these are the calls for a new endpoint.")
        else:
            current = endpoint.describe(client, name)
        existing = _existing_component(client, component, current)
        endpoint.refuse_change_under_scaling(
            session.client("application-autoscaling"), spec, current
        )
        model = endpoint.new_model(spec, current, stamp)
        variant, container = endpoint.new_variant(spec, current, model), model["PrimaryContainer"]
        if component:
            gpus = _component_gpus(gpus, existing, variant.get("InstanceType", ""))
        deployment = deploy_checks.Deployment(
            container, variant.get("InstanceType"), local, bool(source), gpus
        )
        checked = deploy_checks.check(session.client("s3"), deployment)
        if checked.needs_deadline and "OPTION_REQUEST_TIMEOUT" not in spec.variables:
            # DJL never reports that a caller has left, so its request would keep its slot.
            seconds = LONGEST_ASYNC_CALL if endpoint.is_async(spec, current) else LONGEST_STREAM
            container["Environment"]["OPTION_REQUEST_TIMEOUT"] = str(seconds)
        if component:
            planned = components.plan_base(
                spec, current, model, variant, component, existing, gpus or 0, checked.start_up
            )
        else:
            planned = endpoint.plan(spec, current, model, variant, checked.start_up)
        calls.validate(client, planned)
        if dry_run:
            if local:
                typer.echo(f"upload {local} to {data}")
            for method, arguments in planned:
                typer.echo(f"{method} {json.dumps(_without_secrets(arguments), indent=2)}")
            return
        if local and data:
            _upload(session.client("s3"), local, checked.recipe, data)
        if timeout is None:
            limits = endpoint.time_limits(variant, checked.start_up)
            timeout = _SECONDS_BEFORE_START_UP + limits[endpoint.START_UP]
        _carry_out(client, spec, planned, timeout)
    flag = f" --component {component}" if component else ""
    typer.echo(
        f'{name} is in service. Try: slotwise invoke {name}{flag} "The capital of France is"'
    )
    _say_how_to_roll_back(current, existing)

"""`slotwise deploy`."""

import contextlib
import json
import tarfile
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from slotwise.cli.package import require_sound
from slotwise.common.errors import LoadError
from slotwise.common.types import Json
from slotwise.preflight.inspection import inspect
from slotwise.sagemaker import archive, aws, endpoint
from slotwise.settings import sources
from slotwise.settings.findings import Findings, masked

_USUAL_WAIT = 3600
_SECONDS_BEFORE_START_UP = 2400  # for SageMaker to find instances and fetch the image and model


def _read_extra(file: Path | None) -> dict[str, Json]:
    try:
        extra = json.loads(file.read_bytes()) if file else {}
    except ValueError as error:
        raise LoadError(f"{file} is not JSON: {error}") from None
    if not isinstance(extra, dict) or not all(
        name in endpoint.SECTIONS and isinstance(fields, dict) for name, fields in extra.items()
    ):
        raise LoadError(f"{file} must hold objects named {', '.join(endpoint.SECTIONS)}")
    return extra


def _read_variables(file: Path | None, pairs: list[str]) -> dict[str, str]:
    findings = Findings()
    variables = sources.read_env_file(file, findings) if file else {}
    if findings.errors:
        raise LoadError(str(findings.errors[0]))
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not (name and equals):
            raise LoadError("--env takes NAME=value")
        variables[name] = value
    return variables


@contextlib.contextmanager
def _settings_folder(source: Path | None) -> Iterator[Path | None]:
    """Yield a folder with the source's serving.properties, or None if the source is not local."""
    if source is None or source.is_dir():
        yield source
        return
    with tempfile.TemporaryDirectory() as folder:
        try:
            with tarfile.open(source) as packed:
                file = next(m for m in packed if m.name.removeprefix("./") == sources.FILE_NAME)
                content = packed.extractfile(file)
                Path(folder, sources.FILE_NAME).write_bytes(content.read() if content else b"")
        except (tarfile.TarError, StopIteration):
            raise LoadError(f"{source} is not an archive from slotwise package") from None
        yield Path(folder)


def _loading_timeout(folder: Path | None, variables: dict[str, str]) -> int:
    """Return the seconds that DJL allows for loading, or 0 if nothing that is at hand sets them."""
    entries = inspect(folder, None, variables, packaged=True).entries
    entry = entries.get("option.model_loading_timeout")
    text = entry.value if entry else variables.get("MODEL_LOADING_TIMEOUT", "")
    seconds = int(text) if text.isdecimal() else 0
    if seconds > endpoint.LONGEST_START_UP:
        typer.echo(
            f"warning: the model may take {seconds} s to load, "
            f"but SageMaker waits at most {endpoint.LONGEST_START_UP} s for a container to start"
        )
    return seconds


def _upload(s3: Any, source: Path, uri: str) -> None:
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    bucket, _, key = uri.removeprefix("s3://").partition("/")
    with (
        tempfile.TemporaryDirectory() as folder,
        Progress(
            *Progress.get_default_columns(), DownloadColumn(), console=Console(stderr=True)
        ) as bar,
    ):
        file = source
        if source.is_dir():
            packing, file = bar.add_task("Packing", total=None), Path(folder, "model.tar.gz")
            archive.build(
                source,
                file,
                advance=lambda done, total: bar.update(packing, completed=done, total=total),
            )
        task = bar.add_task("Uploading", total=file.stat().st_size)
        s3.upload_file(str(file), bucket, key, Callback=lambda size: bar.advance(task, size))


def _without_secrets(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _without_secrets(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_secrets(item, key) for item in value]
    return masked(key, value) if isinstance(value, str) else value


def _existing_file(text: str) -> Any:
    return typer.Option(exists=True, dir_okay=False, help=text)


def deploy(
    name: Annotated[str, typer.Option("--endpoint", help="The endpoint to create or update.")],
    source: Annotated[
        str | None,
        typer.Argument(
            help="A model directory, an archive from package, or an s3:// archive or prefix/. "
            "Without it, an update keeps the model data."
        ),
    ] = None,
    s3: Annotated[str | None, typer.Option(help="s3://bucket/prefix to upload under.")] = None,
    image: Annotated[str | None, typer.Option(help="The LMI image's URI.")] = None,
    role: Annotated[str | None, typer.Option(help="The execution role's ARN.")] = None,
    instance_type: Annotated[str | None, typer.Option(help="Such as ml.g6.2xlarge.")] = None,
    instance_count: Annotated[int | None, typer.Option(min=1)] = None,
    env: Annotated[list[str] | None, typer.Option(help="NAME=value; NAME= removes one.")] = None,
    env_file: Annotated[Path | None, _existing_file("NAME=value lines.")] = None,
    extra: Annotated[Path | None, _existing_file("JSON with more fields for the calls.")] = None,
    region: str | None = None,
    timeout: Annotated[
        int, typer.Option(help="Seconds to wait for the endpoint. A slow load extends the default.")
    ] = _USUAL_WAIT,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the calls and stop.")] = False,
) -> None:
    """Check the settings, upload the model, and create or update a SageMaker endpoint."""
    stamp = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{uuid.uuid4().hex[:4]}"
    local = Path(source) if source and not source.startswith("s3://") else None
    if local and not local.exists():
        raise LoadError(f"{local} does not exist")
    if local and not (s3 or "").startswith("s3://"):
        raise LoadError("uploading needs --s3 s3://bucket/prefix")
    data = f"{(s3 or '').rstrip('/')}/{name}/{stamp}/model.tar.gz" if local else source
    variables = _read_variables(env_file, env or [])
    spec = endpoint.EndpointSpec(
        name, data, image, role, instance_type, instance_count, variables, _read_extra(extra)
    )
    with aws.session(region) as session:
        client = session.client("sagemaker")
        if dry_run and session.get_credentials() is None:
            typer.echo("There are no AWS credentials, so these are the calls for a new endpoint.")
            current = None
        else:
            current = endpoint.describe(client, name)
        effective = endpoint.environment(spec, current)
        with _settings_folder(local) as folder:
            require_sound(folder, effective)
            loading_timeout = _loading_timeout(folder, effective)
        calls = endpoint.plan(spec, current, stamp, loading_timeout)
        container = calls[0][1]["PrimaryContainer"]
        has_data = "ModelDataUrl" in container or "ModelDataSource" in container
        if has_data and effective.get("HF_MODEL_ID", "/opt/ml/model") != "/opt/ml/model":
            raise LoadError(
                "HF_MODEL_ID beside model data loads two models; pass --env HF_MODEL_ID="
            )
        if not (has_data or current):
            raise LoadError("a new endpoint needs a SOURCE")
        endpoint.validate(client, calls)
        if dry_run:
            if local:
                typer.echo(f"upload {local} to {data}")
            for method, arguments in calls:
                typer.echo(f"{method} {json.dumps(_without_secrets(arguments), indent=2)}")
            return
        if local and data:
            _upload(session.client("s3"), local, data)
        for method, arguments in calls:
            getattr(client, method)(**arguments)
        config_name = calls[-1][1]["EndpointConfigName"]
        typer.echo(
            f"Created the model and the endpoint config {config_name}. Waiting for {name} ..."
        )
        if timeout == _USUAL_WAIT:
            start_up = calls[1][1]["ProductionVariants"][0].get(endpoint.START_UP, 0)
            timeout = _SECONDS_BEFORE_START_UP + max(start_up, endpoint.USUAL_START_UP)
        endpoint.wait(client, name, config_name, timeout)
    typer.echo(f'{name} is in service. Try: slotwise invoke {name} "The capital of France is"')

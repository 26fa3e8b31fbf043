"""`slotwise adapters`: on a server's URL, or as inference components of an endpoint."""

import contextlib
import os
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from slotwise.adapters.checkpoint import Checkpoint
from slotwise.adapters.files import BadAdapterError
from slotwise.adapters.sources import ARCHIVE, Rules, is_remote, open_source
from slotwise.adapters.vetting import vet
from slotwise.cli.adapter_routes import AdapterRoutes
from slotwise.cli.options import ApiKey, Target, Uploads
from slotwise.common.errors import LoadError, printable
from slotwise.common.s3 import S3Error, split
from slotwise.common.types import Json
from slotwise.preflight.inspection import inspect
from slotwise.sagemaker import aws, calls, components, endpoint
from slotwise.sagemaker.client import is_url
from slotwise.settings.model import Settings

app = typer.Typer(help="Add, update, remove and list adapters.", no_args_is_help=True)

_WAIT_SECONDS = 1800
_ANY_RANK = 1 << 16
Name = Annotated[str, typer.Argument(help="The adapter's name.")]
Src = Annotated[
    str,
    typer.Argument(help="A folder, a .tar.gz, s3:// or hf://. A DJL server's URL takes a folder."),
]
ModelDir = Annotated[
    Path | None, typer.Option(exists=True, help="The served model, to vet the adapter against.")
]
Base = Annotated[str | None, typer.Option(help="The base component, if there are several.")]


@contextlib.contextmanager
def _vetted(src: str, model_dir: Path | None) -> Iterator[Path]:
    """Yield a folder with the files that serving needs."""
    settings, base = Settings(engine="vllm", max_lora_rank=_ANY_RANK), None
    if model_dir:
        settings = inspect(model_dir, None, os.environ).settings
        base = Checkpoint.open(settings.model, settings.revision)
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "adapter")).mkdir()
        try:
            open_source(src).copy_to(folder, Rules())
            vet(folder, settings, base)
        except (BadAdapterError, S3Error, OSError) as error:
            raise LoadError(f"the adapter is unusable: {error}") from None
        if base is None:
            typer.echo("note: its layers were not compared with the model's; see --model-dir")
        yield folder


def _source_for_server(src: str, model_dir: Path | None) -> str:
    """Vet the adapter if this machine can read it, and return the `src` to send."""
    if not (is_remote(src) or os.path.exists(src)):
        typer.echo(f"note: {src} is not on this machine, so only the server vets it")
        return src
    if is_remote(src):
        typer.echo("note: only the native host fetches a URL; DJL needs a folder that it can read")
    with _vetted(src, model_dir):
        return src if is_remote(src) else os.path.abspath(src)


def _adapter_component(client: Any, endpoint_name: str, name: str) -> Json:
    component = components.describe(client, name, endpoint_name)
    if not (component and components.base_of(component)):
        raise LoadError(f"{endpoint_name} has no adapter component named {name}")
    return component


def _only_base(client: Any, endpoint_name: str) -> str:
    found = components.on_endpoint(client, endpoint_name)
    bases = [one["InferenceComponentName"] for one in found if not components.base_of(one)]
    if len(bases) != 1:
        fix = "choose one with --base" if bases else "see slotwise deploy --component"
        raise LoadError(f"{endpoint_name} has {len(bases)} base components; {fix}")
    return str(bases[0])


def _send_to_endpoint(
    session: Any, target: str, name: str, folder: Path, s3: str | None, base: str, old: Json | None
) -> None:
    """The upload is the vetted copy, with its files at the root as SageMaker wants them."""
    if not (s3 or "").startswith("s3://"):
        raise LoadError("uploading needs --s3 s3://bucket/prefix")
    url = f"{(s3 or '').rstrip('/')}/{target}/{endpoint.new_stamp()}/{name}{ARCHIVE}"
    client, call = (
        session.client("sagemaker"),
        components.adapter_call(target, name, base, url, old),
    )
    calls.validate(client, [call])
    packed = folder.with_suffix(ARCHIVE)
    with tarfile.open(packed, "w:gz", compresslevel=1) as archive:
        for file in sorted(folder.iterdir()):
            archive.add(file, file.name)
    session.client("s3").upload_file(str(packed), *split(url))
    calls.make(client, call)
    components.wait(client, call, _WAIT_SECONDS)


@app.command()
def add(
    target: Target,
    name: Name,
    src: Src,
    model_dir: ModelDir = None,
    s3: Uploads = None,
    base: Base = None,
    region: str | None = None,
    api_key: ApiKey = None,
) -> None:
    """Vet an adapter and register it."""
    if is_url(target):
        AdapterRoutes(target, api_key).add(name, _source_for_server(src, model_dir))
    else:
        with _vetted(src, model_dir) as folder, aws.session(region) as session:
            base = base or _only_base(session.client("sagemaker"), target)
            _send_to_endpoint(session, target, name, folder, s3, base, old=None)
    typer.echo(f"Added {name}.")


@app.command()
def update(
    target: Target,
    name: Name,
    src: Src,
    model_dir: ModelDir = None,
    s3: Uploads = None,
    region: str | None = None,
    api_key: ApiKey = None,
) -> None:
    """Vet new weights for an adapter, and replace the old ones."""
    if is_url(target):
        AdapterRoutes(target, api_key).update(name, _source_for_server(src, model_dir))
    else:
        with _vetted(src, model_dir) as folder, aws.session(region) as session:
            old = _adapter_component(session.client("sagemaker"), target, name)
            components.require_one_specification(old)
            _send_to_endpoint(session, target, name, folder, s3, str(components.base_of(old)), old)
    typer.echo(f"Updated {name}.")


@app.command()
def remove(target: Target, name: Name, region: str | None = None, api_key: ApiKey = None) -> None:
    """Unregister an adapter."""
    if is_url(target):
        AdapterRoutes(target, api_key).remove(name)
    else:
        with aws.session(region) as session:
            client = session.client("sagemaker")
            _adapter_component(client, target, name)
            components.delete(client, name, _WAIT_SECONDS)
    typer.echo(f"Removed {name}.")


def _component_rows(target: str, region: str | None) -> Iterator[tuple[str, str, str]]:
    with aws.session(region) as session:
        client = session.client("sagemaker")
        client.describe_endpoint(EndpointName=target)  # a misspelt name would list nothing
        for one in components.on_endpoint(client, target):
            if components.base_of(one):
                state = one.get("FailureReason") or one["InferenceComponentStatus"]
                yield one["InferenceComponentName"], state, components.artifact_of(one)


@app.command("list")
def list_(target: Target, region: str | None = None, api_key: ApiKey = None) -> None:
    """Print each adapter's name, state and source."""
    is_server = is_url(target)
    rows = AdapterRoutes(target, api_key).rows() if is_server else _component_rows(target, region)
    for row in rows:
        typer.echo("\t".join(map(printable, row)))


@app.command()
def forget(
    model_dir: Annotated[Path, typer.Argument(help="As it is given to slotwise serve.")],
) -> None:
    """Delete the live changes that the native host has kept for a model directory."""
    from slotwise.adapters.lasting import LastingChanges

    lasting = LastingChanges(model_dir.parent if model_dir.is_file() else model_dir)
    try:
        had_changes = lasting.forget()
    except OSError as error:
        raise LoadError(f"the changes were not deleted: {error}") from None
    if had_changes:
        typer.echo(f"Deleted the changes in {lasting.folder}. The next start is without them.")
    else:
        typer.echo(f"No changes are kept in {lasting.folder}.")

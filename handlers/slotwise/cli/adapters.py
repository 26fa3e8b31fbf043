"""`slotwise adapters`: on a server's URL, or as inference components of an endpoint."""

import contextlib
import os
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import typer

from slotwise.adapters.checkpoint import Checkpoint
from slotwise.adapters.files import BadAdapterError
from slotwise.adapters.sources import ARCHIVE, Rules, is_remote, open_source
from slotwise.adapters.vetting import vet
from slotwise.cli.options import ApiKey, Target, Uploads
from slotwise.common.errors import LoadError, printable
from slotwise.common.s3 import S3Error, split
from slotwise.common.types import Json
from slotwise.preflight.inspection import inspect
from slotwise.sagemaker import aws, calls, components, endpoint
from slotwise.sagemaker.client import is_url, refusal
from slotwise.settings.model import Settings

app = typer.Typer(help="Add, update, remove and list adapters.", no_args_is_help=True)

_WAIT_SECONDS = 1800
_ANY_RANK = 1 << 16
Name = Annotated[str, typer.Argument(help="The adapter's name.")]
Src = Annotated[str, typer.Argument(help="A folder, a .tar.gz, s3:// or hf://.")]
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


def _ask(url: str, key: str | None, method: str, path: str = "", **query: str) -> Json:
    import httpx

    headers = {"Authorization": f"Bearer {key}"} if key else {}
    address = f"{url.rstrip('/')}/adapters{path}"
    try:
        reply = httpx.request(method, address, params=query, headers=headers, timeout=600)
        if reply.status_code != 200:
            raise refusal(reply.status_code, reply.content)
        return dict(reply.json()) if method == "GET" else {}
    except (httpx.HTTPError, ValueError) as error:
        raise LoadError(f"the request to {address} failed: {error}") from None


def _send_to_url(
    url: str, name: str, src: str, model_dir: Path | None, key: str | None, is_new: bool
) -> None:
    if is_remote(src) or os.path.exists(src):
        with _vetted(src, model_dir):
            src = src if is_remote(src) else os.path.abspath(src)
    else:
        typer.echo(f"note: {src} is not on this machine, so only the server vets it")
    if is_new:
        _ask(url, key, "POST", name=name, src=src)
    else:
        _ask(url, key, "POST", f"/{quote(name, safe='')}/update", src=src)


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
    session: Any, target: str, name: str, folder: Path, s3: str | None, base: str, is_new: bool
) -> None:
    """The upload is the vetted copy, with its files at the root as SageMaker wants them."""
    if not (s3 or "").startswith("s3://"):
        raise LoadError("uploading needs --s3 s3://bucket/prefix")
    url = f"{(s3 or '').rstrip('/')}/{target}/{endpoint.new_stamp()}/{name}{ARCHIVE}"
    client, call = (
        session.client("sagemaker"),
        components.adapter_call(target, name, base, url, is_new),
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
        _send_to_url(target, name, src, model_dir, api_key, is_new=True)
    else:
        with _vetted(src, model_dir) as folder, aws.session(region) as session:
            base = base or _only_base(session.client("sagemaker"), target)
            _send_to_endpoint(session, target, name, folder, s3, base, is_new=True)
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
        _send_to_url(target, name, src, model_dir, api_key, is_new=False)
    else:
        with _vetted(src, model_dir) as folder, aws.session(region) as session:
            base = components.base_of(_adapter_component(session.client("sagemaker"), target, name))
            _send_to_endpoint(session, target, name, folder, s3, str(base), is_new=False)
    typer.echo(f"Updated {name}.")


@app.command()
def remove(target: Target, name: Name, region: str | None = None, api_key: ApiKey = None) -> None:
    """Unregister an adapter."""
    if is_url(target):
        _ask(target, api_key, "DELETE", f"/{quote(name, safe='')}")
    else:
        with aws.session(region) as session:
            client = session.client("sagemaker")
            _adapter_component(client, target, name)
            components.delete(client, name, _WAIT_SECONDS)
    typer.echo(f"Removed {name}.")


def _rows(target: str, region: str | None, key: str | None) -> Iterator[tuple[str, str, str]]:
    if not is_url(target):
        with aws.session(region) as session:
            for one in components.on_endpoint(session.client("sagemaker"), target):
                if components.base_of(one):
                    state = one.get("FailureReason") or one["InferenceComponentStatus"]
                    yield one["InferenceComponentName"], state, components.artifact_of(one)
        return
    token = "0"
    while token:
        page = _ask(target, key, "GET", next_page_token=token)
        for one in page["adapters"]:
            yield one["name"], one.get("error", "registered"), one.get("src", "")
        token = page.get("nextPageToken", "")


@app.command("list")
def list_(target: Target, region: str | None = None, api_key: ApiKey = None) -> None:
    """Print each adapter's name, state and source."""
    for row in _rows(target, region, api_key):
        typer.echo("\t".join(map(printable, row)))

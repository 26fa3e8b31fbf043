"""The pre-flight of `slotwise deploy`: the model data, variables, image and instance."""

import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import typer

from slotwise.cli.package import recipe_for, require_sound
from slotwise.common.errors import LoadError
from slotwise.common.types import Json
from slotwise.preflight import paths, pinning, target
from slotwise.preflight.inspection import inspect
from slotwise.sagemaker import archive, endpoint, model_data
from slotwise.settings import images, mode, sources
from slotwise.settings.findings import Findings
from slotwise.settings.resolve import Resolution
from slotwise.settings.traps import ENTRY_POINT


class Deployment(NamedTuple):
    container: Json
    instance_type: str | None
    local: Path | None  # the model data, if it has yet to be uploaded
    is_new_data: bool
    component_gpus: int | None  # None if it is not an inference component


class Checked(NamedTuple):
    start_up: int = 0  # seconds that the container may need, if more than usual
    needs_deadline: bool = False  # it runs under DJL, and is known to have none
    recipe: archive.Recipe = archive.Recipe()  # for packaging a local directory


def _look_at(s3: Any, deployment: Deployment, scratch: Path) -> Path | None:
    """Return the model data as a folder, or None if there is none or it cannot be read."""
    local, url = deployment.local, endpoint.data_of(deployment.container)
    if local and local.is_dir():
        return local
    if local:
        with local.open("rb") as stream:
            model_data.unpack(stream, str(local), scratch)
    elif url:
        try:
            model_data.download(s3, url, scratch)
        except model_data.NotReadError as error:
            typer.echo(f"warning: {url} was not checked: {error}")
            return None
    if (scratch / "adapters").is_dir():
        typer.echo("note: adapters/ was not checked; slotwise check does that on the directory")
    return scratch if local or url else None


def _check_handler(resolution: Resolution, folder: Path | None, image: str) -> None:
    """For model data that deploy does not package itself."""
    findings, point = resolution.findings, resolution.entries.get("option.entryPoint")
    if resolution.settings.in_vllm_server:
        # vLLM says nothing of a plugin that it does not find, and serves without it.
        if images.is_stock(image) and not (folder and any(folder.glob(archive.DIST_INFO))):
            advice = "build the model data with slotwise package --image vllm"
            findings.error(None, f"vLLM would not find Slotwise; {advice}")
        return
    if point and point.value != ENTRY_POINT and not point.value.endswith(".py"):
        findings.error(point, f"DJL would run {point.value}; build it with slotwise package")
    if images.is_stock(image) and not (folder and (folder / "slotwise").is_dir()):
        findings.error(
            None, "neither the image nor the model data has Slotwise; see slotwise package"
        )


def _check_pins(resolution: Resolution, folder: Path, variables: dict[str, str]) -> None:
    file = folder / sources.FILE_NAME
    added = file.read_text("latin-1").partition(pinning.HEADING)[2] if file.is_file() else ""
    for entry in sources.from_environment(variables, Findings()):
        if f"\n{entry.key}=" in added and resolution.entries[entry.key].value != entry.value:
            resolution.findings.error(
                entry,
                f"slotwise package wrote {resolution.entries[entry.key]}, which would win; "
                "package the model again with this variable in --env",
            )


def _start_up(resolution: Resolution, variables: dict[str, str]) -> int:
    text = mode.raw(resolution.entries, "option.model_loading_timeout").strip()
    text = text or variables.get("MODEL_LOADING_TIMEOUT", "")
    seconds, longest = int(text) if text.isdecimal() else 0, endpoint.LONGEST_START_UP
    if seconds > longest:
        message = f"the model may take {seconds} s to load, but SageMaker waits at most {longest} s"
        resolution.findings.warn(None, f"{message} for a container to start")
    # DJL's own limit does not count the time in which the container downloads the weights.
    return seconds if resolution.settings.model.startswith("/") else longest


def check(s3: Any, deployment: Deployment) -> Checked:
    container, local = deployment.container, deployment.local
    variables, image = container["Environment"], container["Image"]
    has_data, is_packed_here = bool(endpoint.data_of(container)), bool(local and local.is_dir())
    under_djl = not images.runs_vllm(image, variables)
    if not (under_djl or images.names_plugin(variables)):
        typer.echo(f"note: {images.PLUGINS} does not name Slotwise, so no setting was checked")
        return Checked()
    is_other_handler = under_djl and variables.get("OPTION_ENTRYPOINT") != ENTRY_POINT
    if is_other_handler and not deployment.is_new_data:
        typer.echo(f"note: OPTION_ENTRYPOINT is not {ENTRY_POINT}, so no setting was checked")
        return Checked()
    if under_djl and has_data and variables.get("HF_MODEL_ID", images.MOUNT) != images.MOUNT:
        raise LoadError("HF_MODEL_ID beside model data loads two models; pass --env HF_MODEL_ID=")
    with tempfile.TemporaryDirectory() as scratch:
        folder = _look_at(s3, deployment, Path(scratch))
        resolution = inspect(folder, None, variables, packaged=is_packed_here, image=image)
        is_known = folder is not None or not has_data
        if not (has_data or resolution.settings.model_id):
            raise LoadError("a new endpoint needs a SOURCE, or a variable that names its model")
        if is_known and not is_packed_here:
            _check_handler(resolution, folder, image)
        if folder and under_djl:
            _check_pins(resolution, folder, variables)
        target.check_image(resolution, image)
        if images.is_stock(image):
            paths.refuse_outside(resolution)
        if deployment.instance_type and is_known:
            gpus = deployment.component_gpus
            target.check_instance(resolution, deployment.instance_type, image, gpus)
        is_component = deployment.component_gpus is not None
        if is_component and is_known and not mode.is_true(resolution.entries, "option.enable_lora"):
            message = "adapter components are refused unless option.enable_lora=true is written"
            resolution.findings.warn(None, message)
        start_up = _start_up(resolution, variables)
        require_sound(resolution)
        needs_deadline = under_djl and is_known and "request_timeout" not in resolution.given
        return Checked(start_up, needs_deadline, recipe_for(resolution))

"""`slotwise package`."""

import contextlib
import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from slotwise.cli.check import report_findings
from slotwise.cli.options import Env, EnvFile, Image, check_image_option, read_variables
from slotwise.common.errors import LoadError, printable
from slotwise.preflight import paths, pinning, target
from slotwise.preflight.inspection import inspect
from slotwise.sagemaker import archive, endpoint, environment
from slotwise.settings import images
from slotwise.settings.resolve import Resolution
from slotwise.settings.sources import FILE_NAME


def require_sound(resolution: Resolution) -> None:
    """Add what matters only on an endpoint, show the findings, and stop at any error."""
    settings, given, findings = resolution.settings, resolution.given, resolution.findings
    if "model_id" in given and not settings.model.startswith(("s3://", "/")):
        findings.warn(given["model_id"], "the endpoint will need the network to download the model")
    for name in ("hf_token", "api_key", "admin_key"):
        if name in given and not given[name].source.startswith("environment"):
            findings.warn(given[name], f"option.{name} travels in the package")
    report_findings(resolution)
    if findings.errors:
        raise LoadError("the settings have errors; nothing was done")


def recipe_for(resolution: Resolution) -> archive.Recipe:
    file = resolution.settings.model_dir / FILE_NAME
    properties = file.read_bytes() if file.is_file() else b""
    if not resolution.settings.in_vllm_server:
        properties = pinning.pinned(
            properties, pinning.pins(resolution.entries, resolution.settings)
        )
    return archive.Recipe(properties, paths.named_inside(resolution))


def report_left_out(left_out: list[Path]) -> None:
    if left_out:
        typer.echo(f"Left out as training state: {printable(', '.join(map(str, left_out)))}")


def _variables(given: dict[str, str], in_vllm: bool) -> dict[str, str]:
    """Return all that the endpoint needs. Beside model data, neither image wants HF_MODEL_ID."""
    if in_vllm:
        variables = environment.for_vllm(given, has_data=True)
    else:
        variables = environment.for_lmi(given, {}, is_async=False)
    return {name: value for name, value in variables.items() if value and name != "HF_MODEL_ID"}


def _print_variables(output: Path, given: dict[str, str], in_vllm: bool) -> None:
    """Only the names of the operator's own are shown, since their values may be secrets."""
    typer.echo(f"Wrote {output}. Give the endpoint these variables, and do not set HF_MODEL_ID:\n")
    variables, ours = _variables(given, in_vllm), _variables({}, in_vllm)
    for name, value in variables.items():
        if name in ours:
            typer.echo(f"{name}={value}")
    if others := [name for name in variables if name not in ours]:
        typer.echo(f"\nThe package does not hold {', '.join(others)}, so set those too.")


def _check_model_data(url: str, output: Path) -> None:
    is_archive = output.name.endswith(archive.SUFFIXES)
    if not url.startswith("s3://") or url.endswith("/") == is_archive:
        wanted = (
            "s3://bucket/key for an archive" if is_archive else "s3://bucket/prefix/ for a folder"
        )
        raise LoadError(f"--model-data takes {wanted}")


def package(
    model_dir: Annotated[
        Path, typer.Argument(exists=True, file_okay=False, help="The model directory.")
    ],
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", help="A .tar.gz, or a folder to lay over uncompressed weights in S3."
        ),
    ] = Path("model.tar.gz"),
    python: Annotated[
        list[str] | None, typer.Option(help="The image's Python; repeatable. [3.12 and 3.13]")
    ] = None,
    machine: Annotated[str, typer.Option(help="The instance's processor.")] = "x86_64",
    env: Env = None,
    env_file: EnvFile = None,
    image: Image = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print SageMaker's definition of the container.")
    ] = False,
    model_data: Annotated[
        str | None, typer.Option(help="For --json: the s3:// URI to which you will upload it.")
    ] = None,
) -> None:
    """Build model data that runs on a stock LMI or vLLM image, with no network.

    Pass the variables that the endpoint will have, if they choose the mode or a parallel degree.
    """
    from rich.console import Console
    from rich.progress import Progress

    given = read_variables(env_file, env)
    check_image_option(image)
    if model_data:
        _check_model_data(model_data, output)
    in_vllm, uri = images.runs_vllm(image, given), None if image in ("lmi", "vllm") else image
    variables = {**given, **_variables(given, in_vllm)}
    resolution = inspect(
        model_dir, None, variables, packaged=True, model_may_follow=True, image=image
    )
    if uri:
        target.check_image(resolution, uri)
    messages = sys.stderr if as_json else sys.stdout
    with contextlib.redirect_stdout(messages):
        require_sound(resolution)
    with Progress(console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("Packing", total=None)
        left_out = archive.build(
            model_dir,
            recipe_for(resolution),
            output,
            python or archive.DEFAULT_PYTHONS,
            machine,
            lambda done, total: progress.update(task, completed=done, total=total),
        )
    with contextlib.redirect_stdout(messages):
        report_left_out(left_out)
    if not as_json:
        return _print_variables(output, given, in_vllm)
    data = endpoint.data_fields(model_data or f"{output}{'/' if output.is_dir() else ''}")
    container = {"Image": uri, **data, "Environment": _variables(given, in_vllm)}
    typer.echo(json.dumps(container, indent=2))

"""`slotwise package`."""

from pathlib import Path
from typing import Annotated

import typer

from slotwise.cli.check import report_findings
from slotwise.cli.options import Env, EnvFile, read_variables
from slotwise.common.errors import LoadError, printable
from slotwise.preflight import paths, pinning
from slotwise.preflight.inspection import inspect
from slotwise.sagemaker import archive
from slotwise.sagemaker.environment import VARIABLES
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
    model_dir = resolution.settings.model_dir
    file, lines = model_dir / FILE_NAME, pinning.pins(resolution.entries, resolution.settings)
    properties = pinning.pinned(file.read_bytes() if file.is_file() else b"", lines)
    return archive.Recipe(properties, paths.named_inside(resolution))


def report_left_out(left_out: list[Path]) -> None:
    if left_out:
        typer.echo(f"Left out as training state: {printable(', '.join(map(str, left_out)))}")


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
) -> None:
    """Build model data that runs on a stock LMI image, with no network.

    Pass the variables that the endpoint will have, if they choose the mode or a parallel degree.
    """
    from rich.console import Console
    from rich.progress import Progress

    given = read_variables(env_file, env)
    variables = {**VARIABLES, **given}
    resolution = inspect(model_dir, None, variables, packaged=True, model_may_follow=True)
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
    report_left_out(left_out)
    typer.echo(f"Wrote {output}. Give the endpoint these variables, and do not set HF_MODEL_ID:\n")
    for name, value in VARIABLES.items():
        typer.echo(f"{name}={value}")
    if others := [
        name for name in given if given[name] and name not in ("HF_MODEL_ID", *VARIABLES)
    ]:
        typer.echo(f"\nThe package does not hold {', '.join(others)}, so set those too.")

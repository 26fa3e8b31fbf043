"""`slotwise package`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from slotwise.cli.check import report_findings
from slotwise.common.errors import LoadError
from slotwise.preflight.inspection import inspect
from slotwise.sagemaker import archive
from slotwise.sagemaker.environment import VARIABLES


def require_sound(model_dir: Path | None, variables: Mapping[str, str]) -> None:
    """Check the settings as the endpoint will see them, and stop at any error."""
    resolution = inspect(model_dir, None, variables, packaged=True)
    settings = resolution.settings
    if settings.model_id and not settings.model.startswith(("s3://", "/")):
        resolution.findings.warn(
            resolution.given["model_id"], "the endpoint will need the network to download the model"
        )
    for name in ("hf_token", "api_key"):
        if name in resolution.given and not resolution.given[name].source.startswith("environment"):
            resolution.findings.warn(
                resolution.given[name], f"option.{name} travels in the package"
            )
    report_findings(resolution)
    if resolution.findings.errors:
        raise LoadError("the settings have errors; nothing was done")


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
) -> None:
    """Build model data that runs on a stock LMI image, with no network."""
    from rich.console import Console
    from rich.progress import Progress

    require_sound(model_dir, VARIABLES)
    with Progress(console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("Packing", total=None)
        archive.build(
            model_dir,
            output,
            python or archive.DEFAULT_PYTHONS,
            machine,
            lambda done, total: progress.update(task, completed=done, total=total),
        )
    typer.echo(f"Wrote {output}. Give the endpoint these variables, and do not set HF_MODEL_ID:\n")
    for name, value in VARIABLES.items():
        typer.echo(f"{name}={value}")

"""`slotwise check`."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from slotwise.cli.options import Image, check_image_option
from slotwise.preflight.formats import check_formats
from slotwise.preflight.inspection import inspect
from slotwise.settings import keys
from slotwise.settings.findings import masked
from slotwise.settings.model import Options
from slotwise.settings.resolve import Resolution


def _assumption(resolution: Resolution) -> str:
    image = "vLLM" if resolution.settings.in_vllm_server else "LMI"
    return (
        f"This assumes the {image} image and a text-generation model. "
        "It also assumes the variables that deploy sets."
    )


def _effective(resolution: Resolution) -> dict[str, dict[str, Any]]:
    settings, given = resolution.settings, resolution.given
    values = {name: getattr(settings, name) for name in Options.model_fields}
    values.update(
        max_num_seqs=settings.batch_size,
        max_cpu_loras=settings.max_cpu_loras or settings.max_loras,
        tensor_parallel_degree=settings.tensor_parallel_degree or "max",
        **settings.engine_args,
    )
    if settings.in_vllm_server and not settings.max_num_seqs:
        values["max_num_seqs"] = None  # vLLM chooses by the device
    rows = {}
    for name, value in values.items():
        if not isinstance(value, bool | int | float | None):
            value = masked(name, value)
        rows[f"option.{name}"] = {
            "value": value,
            "source": given[name].source if name in given else "default",
        }
    for entry in resolution.entries.values():
        if entry.name in keys.JAVA:
            rows[entry.key] = {"value": masked(entry.key, entry.value), "source": entry.source}
    return rows


def report_findings(resolution: Resolution) -> None:
    for finding in sorted(resolution.findings, key=lambda finding: finding.level):
        colour = "red" if finding.level == "error" else "yellow"
        typer.echo(f"{typer.style(finding.level, fg=colour)}: {finding}")


def _print(resolution: Resolution, rows: dict[str, dict[str, Any]], formats: list[str]) -> None:
    settings = resolution.settings
    report_findings(resolution)
    if resolution.findings:
        typer.echo()
    typer.echo(f"mode    {settings.mode} ({resolution.decision.reason})")
    typer.echo("\n".join([f"engine  {settings.engine}", *formats, _assumption(resolution), ""]))
    for name, row in sorted(rows.items(), key=lambda item: item[1]["source"] == "default"):
        value = row["value"]
        shown = (
            "(unset)"
            if value is None
            else str(value).lower()
            if value is True or value is False
            else value
        )
        typer.echo(f"{f'{name}={shown}':<60} {row['source']}")
    typer.echo()
    errors = len(resolution.findings.errors)
    typer.echo(f"errors: {errors}, warnings: {len(resolution.findings) - errors}")


def check(
    path: Annotated[
        Path | None, typer.Argument(help="A model directory or a properties file.")
    ] = None,
    env_file: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="NAME=value lines, as for Docker."),
    ] = None,
    image: Image = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too.")] = False,
    s3: Annotated[
        bool, typer.Option("--s3", help="Read a store in S3, to check its aliases.")
    ] = False,
) -> None:
    """Show what the image and Slotwise will make of the settings, and what is wrong with them."""
    if path is None and env_file is None:
        raise typer.BadParameter("give a PATH, --env-file, or both")
    check_image_option(image)
    resolution = inspect(path, env_file, os.environ, image=image, reads_s3=s3)
    formats = check_formats(resolution)
    findings, rows = resolution.findings, _effective(resolution)
    failed = bool(findings if strict else findings.errors)
    if as_json:
        result = {
            "ok": not failed,
            "assumption": _assumption(resolution),
            "mode": resolution.settings.mode,
            "mode_reason": resolution.decision.reason,
            "engine": resolution.settings.engine,
            "formats": formats,
            "settings": rows,
            "findings": [dataclasses.asdict(finding) for finding in findings],
        }
        typer.echo(json.dumps(result, indent=2))
    else:
        _print(resolution, rows, formats)
    raise typer.Exit(int(failed))

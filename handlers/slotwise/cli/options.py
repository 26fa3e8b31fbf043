"""Options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

from slotwise.common.errors import LoadError
from slotwise.settings import sources
from slotwise.settings.findings import Findings

Env = Annotated[list[str] | None, typer.Option(help="NAME=value; NAME= removes one.")]
EnvFile = Annotated[
    Path | None, typer.Option(exists=True, dir_okay=False, help="NAME=value lines.")
]
Image = Annotated[
    str | None, typer.Option(help="lmi, vllm or the image's URI. Unset, the variables decide.")
]
ApiKey = Annotated[str | None, typer.Option(envvar="SLOTWISE_API_KEY")]
Target = Annotated[str, typer.Argument(help="A URL, or the name of a SageMaker endpoint.")]
Uploads = Annotated[str | None, typer.Option("--s3", help="s3://bucket/prefix to upload under.")]


def check_image_option(image: str | None) -> None:
    if image and image not in ("lmi", "vllm") and not {"/", ":"} & set(image):
        raise LoadError("--image takes lmi, vllm or an image's URI")


def read_variables(file: Path | None, pairs: list[str] | None) -> dict[str, str]:
    findings = Findings()
    variables = sources.read_env_file(file, findings) if file else {}
    if findings.errors:
        raise LoadError(str(findings.errors[0]))
    for finding in findings:
        typer.echo(f"warning: {finding}")
    for pair in pairs or ():
        name, equals, value = pair.partition("=")
        if not (name and equals):
            raise LoadError("--env takes NAME=value")
        variables[name] = value
    return variables

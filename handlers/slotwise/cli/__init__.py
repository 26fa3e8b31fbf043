"""The `slotwise` command: one module for each subcommand."""

import sys
from typing import Annotated

import typer

import slotwise
from slotwise.cli import adapters
from slotwise.cli.batch import batch
from slotwise.cli.check import check
from slotwise.cli.deploy import deploy
from slotwise.cli.invoke import invoke
from slotwise.cli.merge import merge
from slotwise.cli.package import package
from slotwise.cli.remove import remove
from slotwise.cli.replay import replay
from slotwise.cli.serve import serve
from slotwise.common.errors import LoadError

app = typer.Typer(
    help="Check, serve, package, deploy and call a model directory.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # its tracebacks show local variables, secrets among them
)
for command in (check, serve, package, deploy, invoke, replay, batch, remove):
    app.command()(command)
adapters.app.command()(merge)
app.add_typer(adapters.app, name="adapters")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"slotwise {slotwise.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """The options that come before a command."""


def main() -> None:
    try:
        app()
    except LoadError as error:
        for line in str(error).splitlines():
            print(f"error: {line}", file=sys.stderr)
        sys.exit(1)

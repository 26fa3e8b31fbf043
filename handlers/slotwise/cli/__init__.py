"""The `slotwise` command: one module for each subcommand."""

import sys

import typer

from slotwise.cli.check import check
from slotwise.cli.deploy import deploy
from slotwise.cli.invoke import invoke
from slotwise.cli.package import package
from slotwise.cli.serve import serve
from slotwise.common.errors import LoadError

app = typer.Typer(
    help="Check, serve, package, deploy and call a model directory.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # its tracebacks show local variables, secrets among them
)
for command in (check, serve, package, deploy, invoke):
    app.command()(command)


def main() -> None:
    try:
        app()
    except LoadError as error:
        for line in str(error).splitlines():
            print(f"error: {line}", file=sys.stderr)
        sys.exit(1)

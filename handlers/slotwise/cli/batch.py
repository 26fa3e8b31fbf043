"""`slotwise batch`."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from slotwise.cli.options import ApiKey, Target
from slotwise.common.errors import LoadError, printable
from slotwise.sagemaker.client import connect
from slotwise.sending.replies import NO_ANSWER

if TYPE_CHECKING:
    from slotwise.batch.output import Output

_LOG_SECONDS = 30  # between lines of progress, where there is no terminal to draw a bar on


def _counts(output: "Output", total: int) -> str:
    return f"{output.rows} of {total} rows are in the output, and {output.failed} of them failed"


@contextlib.contextmanager
def _progress(output: "Output", total: int) -> Iterator[Callable[[], None]]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console, logged_at = Console(stderr=True), time.monotonic()
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task(f"{output.failed} failed", total=total, completed=output.rows)

        def show() -> None:
            nonlocal logged_at
            if console.is_terminal:
                bar.update(task, completed=output.rows, description=f"{output.failed} failed")
            elif time.monotonic() - logged_at >= _LOG_SECONDS:
                logged_at = time.monotonic()
                typer.echo(_counts(output, total), err=True)

        yield show


def batch(
    file: Annotated[Path, typer.Argument(help="JSON Lines of OpenAI's batch lines, or of bodies.")],
    target: Target,
    output: Annotated[Path, typer.Option(help="The answers. The job resumes from this file.")],
    concurrency: Annotated[int, typer.Option(min=1, max=1024, help="Requests at once.")] = 8,
    retry_seconds: Annotated[
        float, typer.Option(min=0, help="How long to retry a row while the target is busy or down.")
    ] = 300,
    region: str | None = None,
    api_key: ApiKey = None,
) -> None:
    """Send a file of requests, and keep the answers. Run it again to resume.

    Exit with 1 if a row failed or is missing.
    """
    # These need sqlite3 and fcntl, which the other commands can do without.
    from slotwise.batch import job
    from slotwise.batch.output import appending
    from slotwise.batch.retries import Retrier
    from slotwise.batch.rows import Input

    if not file.is_file():
        raise LoadError(f"{file} does not exist, or is not a regular file")
    if output.exists() and output.samefile(file):
        raise LoadError(f"{output} is the input; name another --output")
    try:
        with contextlib.ExitStack() as stack:
            source = Input(str(file), stack.enter_context(file.open("rb")), target)
            client = stack.enter_context(connect(target, region, api_key, concurrency))
            answers = stack.enter_context(appending(output, source))
            if answers.rows:
                typer.echo(f"Resuming: {_counts(answers, source.rows)}", err=True)
            show = stack.enter_context(_progress(answers, source.rows))
            given_up = job.run(source, answers, Retrier(client, retry_seconds), concurrency, show)
    except OSError as error:
        raise LoadError(f"a file cannot be read or written: {error}") from None
    typer.echo(f"{_counts(answers, source.rows)}.")
    if answers.failed:
        typer.echo(printable(f"The first failure is that of {answers.first_failure}"))
    if given_up:
        status = "no answer" if given_up.status == NO_ANSWER else given_up.status
        raise LoadError(
            f"the target gave {status}: {printable(given_up.reason[:300])}\n"
            f"{source.rows - answers.rows} rows are missing; run this again to send them"
        )
    raise typer.Exit(int(answers.failed > 0))

"""`slotwise replay`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Annotated

import typer

from slotwise.cli.options import ApiKey, Target
from slotwise.common.errors import LoadError
from slotwise.replay import capture, report
from slotwise.replay.capture import Broken, Exchange, Recording
from slotwise.replay.run import Replayer
from slotwise.replay.summary import Summary
from slotwise.sagemaker.client import connect
from slotwise.settings.findings import masked

_TIE_TOLERANCE = 0.15  # a little more than one step of a large logit in bfloat16


def _create(file: Path, recording: Recording) -> IO[str]:
    if recording.has(file):
        raise LoadError(f"{file} is being replayed; write to another file")
    try:
        return file.open("w", encoding="utf-8", errors="replace")
    except OSError as error:
        raise LoadError(f"{file} cannot be written: {error.strerror}") from None


def _with_progress(recording: Recording, summary: Summary) -> Iterator[Exchange]:
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("Replaying", total=recording.size)
        for size, line in recording:
            if isinstance(line, Broken):
                summary.skip(line)
            else:
                yield line
            progress.advance(task, size)


def replay(
    file: Annotated[
        str,
        typer.Argument(help="Data capture or JSON Lines of bodies: a file, a folder or s3://."),
    ],
    target: Target,
    against: Annotated[
        str | None, typer.Option(help="Compare with this URL or endpoint, not with the capture.")
    ] = None,
    concurrency: Annotated[int, typer.Option(min=1, max=1024, help="Requests at once.")] = 8,
    tolerance: Annotated[
        float, typer.Option(min=0, help="The largest gap in logprob that is a near tie.")
    ] = _TIE_TOLERANCE,
    report_file: Annotated[
        Path | None, typer.Option("--report", help="Write an HTML page.")
    ] = None,
    output: Annotated[Path | None, typer.Option(help="Keep the answers, as data capture.")] = None,
    region: str | None = None,
    api_key: ApiKey = None,
) -> None:
    """Send recorded requests, and compare the replies. Exit with 1 on a real difference."""
    recording, summary = Recording(file, region), Summary()
    with contextlib.ExitStack() as stack:
        new = stack.enter_context(connect(target, region, api_key, concurrency))
        old = (
            stack.enter_context(connect(against, region, api_key, concurrency)) if against else None
        )
        answers = stack.enter_context(_create(output, recording)) if output else None
        page = stack.enter_context(_create(report_file, recording)) if report_file else None
        replayer = Replayer(new, old, tolerance)
        for result in replayer.run(_with_progress(recording, summary), concurrency):
            summary.add(result)
            if answers:
                print(capture.as_line(result.exchange, result.new), file=answers)
        if page:
            about = f"{file}, sent to {target}" + (f" and against {against}" if against else "")
            page.write(report.page(summary, masked("", about)))
    for line in summary.lines():
        typer.echo(line)
    if not summary.requests:
        raise LoadError(f"{file} has no request that can be read")
    raise typer.Exit(int(summary.has_failed))

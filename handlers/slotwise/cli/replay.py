"""`slotwise replay`."""

import contextlib
from collections.abc import Generator
from pathlib import Path
from typing import Annotated

import typer

from slotwise.cli.options import ApiKey, Target
from slotwise.common.errors import LoadError
from slotwise.replay import capture, files, report
from slotwise.replay.capture import Broken, Exchange, Recording
from slotwise.replay.run import Replayer
from slotwise.replay.summary import Summary
from slotwise.sagemaker.client import connect
from slotwise.sending.send import in_order
from slotwise.settings.findings import masked

_TIE_TOLERANCE = 0.15  # a little more than one step of a large logit in bfloat16


def _check_destinations(recording: Recording, *given: Path | None) -> None:
    destinations = [file for file in given if file]
    for file in destinations:
        if recording.has(file):
            raise LoadError(f"{file} is being replayed; write to another file")
    if len({file.resolve() for file in destinations}) < len(destinations):
        raise LoadError("--output and --report name the same file; give each its own")


def _with_progress(recording: Recording, summary: Summary) -> Generator[Exchange, None, None]:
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
    """Send recorded requests, and compare the replies.

    Exit with 1 on a failure or a real difference, or if nothing could be compared.
    """
    recording, summary = Recording(file, region), Summary(keeps_answers=output is not None)
    _check_destinations(recording, output, report_file)
    try:
        with contextlib.ExitStack() as stack:
            new = stack.enter_context(connect(target, region, api_key, concurrency))
            old = None
            if against:
                old = stack.enter_context(connect(against, region, api_key, concurrency))
            answers = stack.enter_context(files.writing(output)) if output else None
            page = stack.enter_context(files.writing(report_file)) if report_file else None
            exchanges = stack.enter_context(contextlib.closing(_with_progress(recording, summary)))
            for result in in_order(Replayer(new, old, tolerance).replay, exchanges, concurrency):
                summary.add(result)
                if answers:
                    print(capture.as_line(result.exchange, result.new), file=answers, flush=True)
            if not summary.requests:
                reasons = "".join(f"\na line was skipped: {reason}" for reason in summary.broken)
                raise LoadError(f"{file} has no request that can be read{reasons}")
            if page:
                page.write(report.page(summary, masked("", against or file), masked("", target)))
    except OSError as error:
        raise LoadError(f"a file cannot be read or written: {error}") from None
    for line in summary.lines():
        typer.echo(line)
    raise typer.Exit(int(summary.has_failed))

"""Sends the rows that the output lacks."""

import contextlib
from collections.abc import Callable

from slotwise.batch.output import Output
from slotwise.batch.retries import Retrier, is_about_row
from slotwise.batch.rows import Input, Row
from slotwise.sending.replies import Reply
from slotwise.sending.send import as_completed


def run(
    source: Input, output: Output, retrier: Retrier, concurrency: int, on_row: Callable[[], None]
) -> Reply | None:
    """Return the reply of the last row that was given up, if any was."""

    def answer(row: Row) -> tuple[Row, Reply | None]:
        return row, retrier.send(row.request) if row.request else None

    last_given_up, given_up_in_a_row = None, 0
    with contextlib.closing(source.read()) as rows:
        missing = (row for row in rows if not output.has(row.line))
        for row, reply in as_completed(answer, missing, concurrency):
            if reply and not is_about_row(reply):
                last_given_up = reply
                given_up_in_a_row += 1
                if given_up_in_a_row > concurrency:
                    break  # more than all the rows that were in flight, so the target is down
                continue
            if reply:
                given_up_in_a_row = 0
            output.add(row, reply)
            on_row()
    return last_given_up

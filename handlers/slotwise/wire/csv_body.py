"""Reads the prompts of a text/csv body, as spreadsheets save it. No row may be lost or merged."""

import contextlib
import csv
import io
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from slotwise.common.errors import RequestError
from slotwise.wire.value_count import check_csv

_COLUMNS = ("inputs", "question", "context")  # LMI's
_SEPARATORS = ",;\t"
_MAX_TITLE_ROWS = 10
# Beside one of these, as in Dolly's data, the column `context` is only a part of the prompt.
_LIKE_PROMPTS = ("input", "instruction", "prompt", "query")

csv.field_size_limit(2**31 - 1)  # the default is less than a long prompt


class _Row(NamedTuple):
    first_line: int
    last_line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


class _Header(NamedTuple):
    row: _Row
    separator: str
    names: list[str]
    above: list[_Row]


def _rows(text: str, separator: str, spaced: bool = False) -> Iterator[_Row]:
    """Yield each row that is not blank. With `spaced`, a space after a separator is dropped.

    A line of only `""` is not blank: it is how a table of one column is saved with an empty cell.
    """
    lines = io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=True)
    first_line = 1
    try:
        for cells in reader:
            row = _Row(first_line, reader.line_num, cells)
            first_line = reader.line_num + 1
            if row.filled or (cells == [""] and not spaced):
                yield row
    except csv.Error as error:
        raise RequestError(
            f"line {first_line} of the CSV is broken ({error}); put quotes around a text that "
            "has a quote in it, and write that quote twice"
        ) from None


def _find_header(text: str) -> _Header:
    found = []
    for separator in _SEPARATORS:
        above: list[_Row] = []
        with contextlib.suppress(RequestError):  # quotes look wrong with the wrong separator
            for row in itertools.islice(_rows(text, separator), _MAX_TITLE_ROWS):
                names = [cell.strip(' \t\xa0"').lower() for cell in row.cells]
                if set(names) & set(_COLUMNS):
                    found.append(_Header(row, separator, names, above))
                    break
                above.append(row)
    if not found:
        raise RequestError("a text/csv body needs a header row with the column inputs")
    return min(found, key=lambda header: header.row.first_line)


def _prompt_column(header: _Header) -> str:
    named = [name for name in header.names if name in _COLUMNS]
    if "inputs" in named:
        named = [name for name in named if name == "inputs"]
    if named == ["context"]:
        named += [name for name in header.names if name in _LIKE_PROMPTS]
    if len(named) > 1:
        raise RequestError(
            f"the CSV has the columns {named[0]} and {named[1]}, and a prompt comes from only one; "
            "put the whole prompt in one column named inputs"
        )
    return named[0]


def _check_title(header: _Header, column: str) -> None:
    """Rows above the header are skipped only if they cannot be rows of a table without one."""
    if not header.above:
        return
    is_narrower = all(row.filled < header.row.filled for row in header.above)
    is_set_apart = header.above[-1].last_line + 1 < header.row.first_line
    # "Question" and "Context" are likely enough as prompts, so they need both signs.
    is_title = (is_narrower or is_set_apart) if column == "inputs" else is_narrower and is_set_apart
    if not is_title:
        raise RequestError(
            f"line {header.row.first_line} of the CSV looks like its header, but the rows above it "
            "may be prompts; begin the file with a header row that has the column inputs"
        )


def read_csv(text: str) -> list[str]:
    check_csv(text.encode())
    header = _find_header(text)
    name, separator = _prompt_column(header), header.separator
    _check_title(header, name)
    column, cells = header.names.index(name), header.row.cells
    prompts, widest = [], 0
    for row in _rows(text, separator, spaced=len(cells) > 1 and cells[1].startswith(" ")):
        line = row.first_line
        if line <= header.row.first_line:
            continue
        beyond, widest = row.cells[len(cells) :], max(widest, len(row.cells))
        # In a table of one column, even a separator at the end of the line belongs to the text.
        if any(cell.strip() for cell in beyond) or (beyond and len(cells) == 1):
            advice = f"put quotes around a text that has {separator!r} in it"
            raise RequestError(f"line {line} of the CSV has more cells than the header; {advice}")
        if column >= len(row.cells) or not row.cells[column]:
            raise RequestError(f"line {line} of the CSV has nothing in the column {name}")
        prompts.append(row.cells[column])
    if 0 < widest < header.row.filled and (header.above or name != "inputs"):
        raise RequestError(
            f"line {header.row.first_line} of the CSV looks like its header, but no row has as "
            "many cells; begin the file with a header row that has the column inputs"
        )
    return prompts

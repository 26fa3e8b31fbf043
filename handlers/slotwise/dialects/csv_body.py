"""Reads the prompts of a text/csv body, as spreadsheets save it."""

import csv
import io
import itertools
from collections.abc import Iterator

from slotwise.common.errors import RequestError
from slotwise.dialects.value_count import check_csv

_COLUMNS = ("inputs", "question", "context")  # LMI's; the first that the header has is read
_SEPARATORS = ",;\t"
_MOST_TITLE_ROWS = 10


def _rows(text: str, separator: str, spaced: bool = False) -> Iterator[tuple[int, list[str]]]:
    """Yield each row that is not blank, with the number of its last line."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=spaced)
    for row in reader:
        if any(cell.strip() for cell in row):
            yield reader.line_num, row


def _find_header(text: str) -> tuple[int, str, bool, list[str]]:
    """Return the header's line, the separator, whether a space follows it, and the names."""
    found = []
    for separator in _SEPARATORS:
        for line, row in itertools.islice(_rows(text[: 1 << 16], separator), _MOST_TITLE_ROWS):
            names = [cell.strip(' \t\xa0"').lower() for cell in row]
            if set(names) & set(_COLUMNS):
                spaced = len(row) > 1 and row[1].startswith(" ")
                found.append((line, separator, spaced, names))
    if not found:
        raise RequestError("a text/csv body needs a header row with the column inputs")
    return min(found, key=lambda header: header[0])


def read_csv(text: str) -> list[str]:
    check_csv(text.encode())
    prompts = []
    try:
        header_line, separator, spaced, names = _find_header(text)
        name = next(name for name in _COLUMNS if name in names)
        column = names.index(name)
        for line, row in _rows(text, separator, spaced):
            if line <= header_line:
                continue
            if any(cell.strip() for cell in row[len(names) :]):
                advice = f"put quotes around a text that has {separator!r} in it"
                raise RequestError(
                    f"line {line} of the CSV has more cells than the header; {advice}"
                )
            if column >= len(row) or not row[column]:
                raise RequestError(f"line {line} of the CSV has nothing in the column {name}")
            prompts.append(row[column])
    except csv.Error as error:
        raise RequestError(f"the CSV is broken: {error}") from None
    return prompts

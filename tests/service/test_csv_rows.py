"""No row of a CSV, and no part of a prompt, is lost in silence."""

import csv
import io

import pytest

from slotwise.common.errors import RequestError
from slotwise.wire.csv_body import read_csv


def saved(*rows):
    file = io.StringIO()
    csv.writer(file).writerows(rows)
    return file.getvalue()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (saved(["inputs"], ["a"], [""], ["c"]), "line 3 of the CSV has nothing"),
        ("inputs\nDear Sir,\nb", "line 2 of the CSV has more cells"),
        (saved(["instruction", "context"], ["Who?", "A text"]), "columns context and instruction"),
        ("Context, please\nsecond\nthird", "line 1 of the CSV looks like its header"),
        ("a\nb\nInputs, outputs and more\nc", "line 3 of the CSV looks like its header"),
    ],
)
def test_what_would_be_lost_is_refused(text, message):
    with pytest.raises(RequestError, match=message):
        read_csv(text)


def test_a_long_prompt_is_read():
    assert read_csv(saved(["inputs"], ["a" * 200_000])) == ["a" * 200_000]

"""The bulk reader that stands in for djl_python's, which is the reference here."""

import io
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

pytestmark = [pytest.mark.djl, pytest.mark.usefixtures("djl_python")]

ITEMS = st.lists(
    st.tuples(
        st.sampled_from(["batch_000.data", "batch_001.data"]), st.sampled_from([b"", b"", b"x"])
    ),
    max_size=2,
)


class Connection(io.BytesIO):
    recv = io.BytesIO.read

    def makefile(self, *_):
        return io.BufferedReader(self, 64)  # so small that some calls do not fit


def sized(data):
    return struct.pack(">i", len(data)) + data


@given(st.lists(st.tuples(ITEMS, st.integers(1, 4)), max_size=8))
def test_it_reads_any_run_of_calls_as_djl_python_does(runs):
    from djl_python.inputs import Input

    from slotwise.hosts.djl import compat

    calls = [items for items, repeats in runs for _ in range(repeats)]
    data = b"".join(
        struct.pack(">hh", 0, len(items)) + b"".join(sized(k.encode()) + sized(v) for k, v in items)
        for items in calls
    )
    ours, theirs = Connection(data), Connection(data)
    for _ in calls:
        mine, reference = Input(), Input()
        compat._read(mine, ours)
        reference.read(theirs)
        assert vars(mine.content) == vars(reference.content)

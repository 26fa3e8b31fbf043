"""The torch engine's batched cache, against a plain list for each row."""

import itertools

import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from slotwise.engines.torch.cache import BatchCache

ACTIONS = st.lists(
    st.one_of(
        st.tuples(st.just("join"), st.integers(1, 90)),
        st.tuples(st.just("drop"), st.integers(0, 9)),
        st.tuples(st.just("decode"), st.sampled_from([1, 2, 70])),
    ),
    max_size=25,
)


def states(rows):
    """Return keys of the shape rows, one head, columns, one feature."""
    return torch.tensor(rows, dtype=torch.float32)[:, None, :, None]


@settings(max_examples=150)
@given(ACTIONS)
def test_each_row_sees_its_own_tokens_and_nothing_else(actions):
    cache, rows, numbers = BatchCache(), [], itertools.count(1)
    for action, value in actions:
        if action == "join":
            rows.append([next(numbers) for _ in range(value)])
            alone = transformers.DynamicCache()
            alone.update(states(rows[-1:]), -states(rows[-1:]), 0)
            cache.join(alone)
        elif action == "drop" and rows:
            cache.drop(value % len(rows))
            rows[value % len(rows)] = rows[-1]
            rows.pop()
        for _ in range(value if action == "decode" and rows else 0):
            mask, positions = cache.prepare(torch.device("cpu"))
            assert positions[:, 0].tolist() == [len(row) for row in rows]
            for row in rows:
                row.append(next(numbers))
            new = states([row[-1:] for row in rows])
            keys, values = cache.cache.update(new, -new, 0)
            cache.advance()
            keys = keys[:, 0, :, 0]
            assert [keys[at][mask[at]].tolist() for at in range(len(rows))] == rows
            assert not keys[~mask].any() and torch.equal(values[:, 0, :, 0], -keys)
            assert mask[:, 0].any(), "a column of padding alone was kept"

"""The comparison itself, since a lax one would let every replay pass."""

import pytest

from tests.released.compare import trim_body

RECORDED = 'data: {"a": [1, {"b": 0.5}], "error": "bad"}\n\ndata: [DONE]\n\n'


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('{"a"', '{"new": {"a": 2}, "a"'),
        ("0.5", '0.5, "new": null'),
        ('"bad"', '"too bad; try this"'),
    ],
)
def test_a_gain_is_allowed(old, new):
    assert trim_body(RECORDED.replace(old, new), RECORDED) == RECORDED


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"a": [1, {"b": 0.5}], "error": "bad"', '"error": "bad", "a": [1, {"b": 0.5}]'),
        ('"b": 0.5', ""),
        ('"b": ', '"b":'),
        (', "error"', ',"error"'),
        ("0.5", "0.50"),
        ("}]", "}, 2]"),
        ("[1, ", "["),
        ('"bad"', '"wrong"'),
        ('"bad"', '{"message": "bad"}'),
        ("}\n\n", "}\n"),
        ("data: [DONE]\n\n", ""),
        ("[DONE]\n\n", "[DONE]\n\ndata: {}\n\n"),
    ],
)
def test_any_other_change_is_seen(old, new):
    assert trim_body(RECORDED.replace(old, new), RECORDED) != RECORDED

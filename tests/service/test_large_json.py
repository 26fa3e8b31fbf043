"""Large bodies and replies are handled in pieces, with the result of handling them whole."""

import gc
import json

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slotwise.common.errors import RequestError
from slotwise.wire import framing, large_json

TEXTS = st.text('a[]{},:"\\ é\u2028', max_size=6)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | TEXTS,
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(TEXTS, inner, max_size=5),
    max_leaves=25,
)
EDITS = st.lists(st.tuples(st.integers(0, 200), st.sampled_from(["", *'[]{},:"\\ 1'])), max_size=2)


def outcome(read, data):
    try:
        return json.dumps(read(data))
    except orjson.JSONDecodeError as error:
        return str(error)


@settings(max_examples=600, deadline=None, derandomize=True)
@given(VALUES, EDITS, st.sampled_from([None, 1]), st.integers(3, 9))
def test_sound_and_broken_json_read_in_pieces_as_they_do_whole(value, edits, indent, marks):
    text = json.dumps(value, indent=indent, ensure_ascii=False)
    for at, instead in edits:
        at %= len(text) + 1
        text = text[:at] + instead + text[at + 1 :]
    data = text.encode() or b" "
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(large_json, "PIECE_MARKS", marks)
        assert outcome(large_json.loads_in_pieces, data) == outcome(orjson.loads, data)
        if not edits:  # and the pieces did the work
            assert large_json._Pieces(data).whole() == value


def test_deep_nesting_is_refused_in_pieces_too():
    assert large_json.loads_in_pieces(b"[" * 64 + b"]" * 64)
    with pytest.raises(RequestError, match="nested more than 64"):
        large_json.loads_in_pieces(b"[" * 65 + b"]" * 65)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(VALUES, st.sampled_from([framing.compact, framing.spaced]))
def test_a_reply_written_in_pieces_has_the_same_bytes(value, encode):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(framing, "_PIECE_CHARACTERS", 2)
        patch.setattr(framing, "is_on_pool", lambda: True)
        assert framing.in_pieces(value, encode) == encode(value)


@pytest.mark.parametrize("more", [{"unknown": 1}, {"temperature": -1}, {"adapter": "none"}, {}])
async def test_a_decoded_body_is_freed_without_the_garbage_collector(local, more):
    body = {"prompt": "hi", "metadata": {"rows": [["needle"]] * 3000}, "max_tokens": 1, **more}
    body = json.dumps(body).encode()
    async with local("async") as service:
        gc.collect()
        gc.disable()
        try:
            await service.ask(body)
            await service.ask({"prompt": "hi", "max_tokens": 1})
            firsts = [each[0] for each in gc.get_objects() if type(each) is list and each]
        finally:
            gc.enable()
    assert sum(type(first) is str and first == "needle" for first in firsts) <= 1

"""Large replies are written in pieces, and large bodies are freed at once."""

import gc
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slotwise.wire import framing
from tests.support.local import until

TEXTS = st.text('a[]{},:"\\ é\u2028', max_size=6)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | TEXTS,
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(TEXTS, inner, max_size=5),
    max_leaves=25,
)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(VALUES, st.sampled_from([framing.compact, framing.spaced]))
def test_a_reply_written_in_pieces_has_the_same_bytes(value, encode):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(framing, "_PIECE_CHARACTERS", 2)
        patch.setattr(framing, "is_on_pool", lambda: True)
        assert framing.in_pieces(value, encode) == encode(value)


def needles():
    firsts = [each[0] for each in gc.get_objects() if type(each) is list and each]
    return sum(type(first) is str and first == "needle" for first in firsts)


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
            await until(lambda: needles() <= 1)  # the pool's thread may not have returned yet
        finally:
            gc.enable()

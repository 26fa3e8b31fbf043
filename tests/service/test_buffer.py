"""The reply buffer, under any order of writes and reads."""

from hypothesis import given
from hypothesis import strategies as st

from slotwise.service.buffer import ReplyBuffer

SIZES = st.integers(4, 40)  # a character has at most four bytes


@given(st.lists(st.text(min_size=1, max_size=30) | SIZES), st.text(max_size=30), SIZES)
def test_the_bytes_come_out_whole_in_order_and_in_whole_characters(actions, ending, size):
    buffer, written, read = ReplyBuffer(lambda _: None), "", ""
    for action in actions:
        if isinstance(action, str):
            buffer.add(action.encode())
            written += action
        else:
            data, last = buffer.take(action)
            assert len(data) <= action and not last
            assert data or read == written
            read += data.decode()
        assert buffer.unsent == len(written.encode()) - len(read.encode())
    buffer.close(ending.encode())
    last = False
    while not last:
        data, last = buffer.take(size)
        assert len(data) <= size and (data or last)
        read += data.decode()
    assert read == written + ending and not buffer.unsent


def test_a_long_reply_is_not_copied_again_for_each_part():
    buffer, reply = ReplyBuffer(lambda _: None), b"x" * 1000
    buffer.close(reply)
    for _ in range(3):
        buffer.take(10)
        assert buffer.chunks[0].obj is reply


def test_bytes_that_are_not_utf_8_come_out_too():
    buffer = ReplyBuffer(lambda _: None)
    buffer.close(b"\x80" * 300_000)
    assert [buffer.take(200_000), buffer.take(200_000)] == [
        (b"\x80" * 200_000, False),
        (b"\x80" * 100_000, True),
    ]

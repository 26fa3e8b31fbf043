"""What depends on djl_python's private wire format, including a monkeypatch of `Input.read`.

djl_python reads each field with system calls of its own, three for every slot at every step, and
they cost more than all the rest of a token's way. So both directions are done here in bulk, but
only after a sample has shown that the installed djl_python means the same by the same bytes.
"""

import io
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from djl_python.inputs import Input
from djl_python.outputs import Output

from slotwise.common.logs import log
from slotwise.hosts.djl.wire import INT, NOTHING, SHORT, encode_message, encode_text, piece, plain


def _read(self: Any, connection: Any) -> None:
    """Stand in for Input.read, on the one connection that a worker has."""
    global _reader
    if _reader is None or _reader[0] is not connection:
        _reader = connection, connection.makefile("rb", 1 << 16)
    read, unpack = _reader[1].read, INT.unpack

    def text() -> str | None:
        (size,) = unpack(read(4))
        return None if size < 0 else read(size).decode()

    try:
        for _ in range(*SHORT.unpack(read(2))):
            key = text()
            self.properties[key] = text()
        keys, values = self.content.keys, self.content.values
        for _ in range(*SHORT.unpack(read(2))):
            keys.append(text())
            (size,) = unpack(read(4))
            values.append(read(size) if size > 0 else b"")
    except struct.error:
        raise ValueError("Connection disconnected") from None
    self.function_name = self.properties.get("handler")


_reader: tuple[Any, Any] | None = None


class _Sample(io.BytesIO):
    """A connection that holds a sample."""

    recv, sendall = io.BytesIO.read, io.BytesIO.write

    def makefile(self, *_: object) -> "_Sample":
        return self


def _agrees_with_djl() -> bool:
    properties, items = {"handler": "handle", "é": ""}, [piece("é".encode(), True), NOTHING]
    request = SHORT.pack(2) + b"".join(map(encode_text, ("handler", "handle", "é", "")))
    request += SHORT.pack(2) + b"".join(map(encode_text, ("data", "é", "seed", "")))

    def state(inputs: Any) -> object:
        return {**vars(inputs), "content": vars(inputs.content)}

    try:
        sent, theirs, ours = _Sample(), Input(), Input()
        plain(properties, [(None, item) for item in items]).send(sent)
        theirs.read(_Sample(request))
        _read(ours, _Sample(request))
        return sent.getvalue() == encode_message(properties, items) and state(theirs) == state(ours)
    except Exception:
        return False


BULK = _agrees_with_djl()


class _Encoded(Output):  # type: ignore[misc]
    """Messages that are ready to send."""

    def __init__(self, data: bytes) -> None:
        super().__init__()
        self._data = data

    def send(self, connection: Any) -> None:
        connection.sendall(self._data)


def messages(replies: Iterable[tuple[Mapping[str, str], Sequence[bytes]]]) -> Any:
    """Return one Output for these (properties, items) pairs. Several need BULK."""
    if BULK:
        return _Encoded(
            b"".join([encode_message(properties, items) for properties, items in replies])
        )
    ((properties, items),) = replies
    return plain(properties, [(None, item) for item in items])


def install() -> None:
    if BULK:
        Input.read = _read
        log.info("djl_python's wire format is the known one, so calls are read and written in bulk")
    else:
        log.warning("djl_python's wire format has changed, so its own slower code is used")

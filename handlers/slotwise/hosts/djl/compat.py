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


class _Reader:
    """Reads calls from the one connection that a worker has."""

    def __init__(self, connection: Any) -> None:
        self.connection, self._file = connection, connection.makefile("rb", 1 << 16)
        # A rolling batch sends the same empty items at each step, until a request comes or goes.
        self._usual_keys: list[str | None] = []
        self._usual_bytes = b""
        self._last_count = 0

    def _text(self) -> str | None:
        (size,) = INT.unpack(self._file.read(4))
        return None if size < 0 else self._file.read(size).decode()

    def read_into(self, inputs: Any) -> None:
        read, text = self._file.read, self._text
        for _ in range(*SHORT.unpack(read(2))):
            key = text()
            inputs.properties[key] = text()
        keys, values = inputs.content.keys, inputs.content.values
        (count,) = SHORT.unpack(read(2))
        if count and count == len(self._usual_keys) and self._skip_usual_items():
            keys += self._usual_keys
            values += [b""] * count
            return
        for _ in range(count):
            keys.append(text())
            (size,) = INT.unpack(read(4))
            values.append(read(size) if size > 0 else b"")
        # Only once a size has lasted for two steps, since building these costs as much as a read.
        is_steady, self._last_count = count == self._last_count, count
        if is_steady and all(keys) and not any(values):
            self._usual_keys = list(keys)
            self._usual_bytes = b"".join(encode_text(key) + INT.pack(0) for key in keys)

    def _skip_usual_items(self) -> bool:
        is_usual = self._file.peek().startswith(self._usual_bytes)
        if is_usual:
            self._file.read(len(self._usual_bytes))
        return bool(is_usual)


_reader: _Reader | None = None


def _read(self: Any, connection: Any) -> None:
    """Stand in for Input.read."""
    global _reader
    if _reader is None or _reader.connection is not connection:
        _reader = _Reader(connection)
    try:
        _reader.read_into(self)
    except struct.error:
        raise ValueError("Connection disconnected") from None
    self.function_name = self.properties.get("handler")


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

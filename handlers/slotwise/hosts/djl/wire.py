"""The bytes between DJL's Java and its Python worker.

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

from slotwise.common.errors import RequestError

# Java drops the connection, and every request on it, at 20 MiB in one item.
MOST_BYTES = 16 << 20

_INT, _SHORT = struct.Struct(">i"), struct.Struct(">h")
_DATA = struct.Struct(">hi4si")
_LAST = b"\0\0\0\x04last\0\0\0\x04true"
_NO_KEY = struct.Struct(">ii")


def _text(value: str) -> bytes:
    data = value.encode()
    return _INT.pack(len(data)) + data


def piece(data: bytes, last: bool) -> bytes:
    """Encode the next bytes of one reply. `data` is always there: without it Java's loop dies."""
    if last:
        return _DATA.pack(2, 4, b"data", len(data)) + data + _LAST
    return _DATA.pack(1, 4, b"data", len(data)) + data


def failure(error: RequestError, last: bool = True) -> bytes:
    """Encode a status and a message, from which Java writes the body and ends the response."""
    fields = ("data", " ", "last", str(last), "code", str(error.status), "error", error.message)
    return _SHORT.pack(len(fields) // 2) + b"".join(map(_text, fields))


NOTHING = piece(b"", False)


def _message(properties: Mapping[str, str], items: Sequence[bytes]) -> bytes:
    parts = [b"\0\xc8\0\0\0\x02OK", _SHORT.pack(len(properties))]
    for key, value in properties.items():
        parts += _text(key), _text(value)
    parts.append(_SHORT.pack(len(items)))
    size = _NO_KEY.pack
    for item in items:
        parts += size(-1, len(item)), item
    return b"".join(parts)


class _Encoded(Output):  # type: ignore[misc]
    """Messages that are ready to send."""

    def __init__(self, data: bytes) -> None:
        super().__init__()
        self._data = data

    def send(self, connection: Any) -> None:
        connection.sendall(self._data)


def plain(
    properties: Mapping[str, str],
    items: Iterable[tuple[str | None, bytes]],
    code: int = 200,
    message: str = "OK",
) -> Any:
    output = Output(code, message)
    output.properties.update(properties)
    for key, item in items:
        output.content.add(key, item)
    return output


def _read(self: Any, connection: Any) -> None:
    """Stand in for Input.read, on the one connection that a worker has."""
    global _reader
    if _reader is None or _reader[0] is not connection:
        _reader = connection, connection.makefile("rb", 1 << 16)
    read, unpack = _reader[1].read, _INT.unpack

    def text() -> str | None:
        (size,) = unpack(read(4))
        return None if size < 0 else read(size).decode()

    try:
        for _ in range(*_SHORT.unpack(read(2))):
            key = text()
            self.properties[key] = text()
        keys, values = self.content.keys, self.content.values
        for _ in range(*_SHORT.unpack(read(2))):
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
    request = _SHORT.pack(2) + b"".join(map(_text, ("handler", "handle", "é", "")))
    request += _SHORT.pack(2) + b"".join(map(_text, ("data", "é", "seed", "")))

    def state(inputs: Any) -> object:
        return {**vars(inputs), "content": vars(inputs.content)}

    try:
        sent, theirs, ours = _Sample(), Input(), Input()
        plain(properties, [(None, item) for item in items]).send(sent)
        theirs.read(_Sample(request))
        _read(ours, _Sample(request))
        return sent.getvalue() == _message(properties, items) and state(theirs) == state(ours)
    except Exception:
        return False


BULK = _agrees_with_djl()
if BULK:
    Input.read = _read


def messages(replies: Iterable[tuple[Mapping[str, str], Sequence[bytes]]]) -> Any:
    """Return one Output for these (properties, items) pairs. Several need BULK."""
    if BULK:
        return _Encoded(b"".join([_message(properties, items) for properties, items in replies]))
    ((properties, items),) = replies
    return plain(properties, [(None, item) for item in items])

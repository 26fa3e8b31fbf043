"""Reads an Output as DJL's Java does."""

import io
import struct


class _Wire(io.BytesIO):
    sendall = io.BytesIO.write

    def number(self, form):
        return struct.unpack(form, self.read(struct.calcsize(form)))[0]

    def item(self):
        return self.read(max(self.number(">i"), 0))

    def pairs(self):
        return [(self.item().decode(), self.item()) for _ in range(self.number(">h"))]


def read(output):
    """Return the properties and each item's map, for every message that the Output sends."""
    output.send(sent := _Wire())
    size, messages = sent.tell(), []
    sent.seek(0)
    while sent.tell() < size:
        assert (sent.number(">h"), sent.item()) == (200, b"OK")
        properties = dict(sent.pairs())
        messages.append((properties, [dict(_Wire(item).pairs()) for _, item in sent.pairs()]))
    return messages

"""Base64, as callers send it in pictures and tensors."""

import pybase64


def from_base64(text: str) -> bytearray:
    """Decode either alphabet, with or without line breaks and padding, or raise ValueError."""
    text = "".join(text.split())
    text += "=" * (-len(text) % 4)
    url_safe = "-" in text or "_" in text
    return pybase64.b64decode_as_bytearray(text, "-_" if url_safe else None, validate=True)

"""An adapter's version: a short digest of the files that decide its answers."""

import hashlib
from pathlib import Path

from slotwise.adapters.files import CONFIG, TEMPLATE_FILES, TOKEN_FILES, WEIGHTS

_DIGITS = 12
_CHUNK_BYTES = 1 << 20


def version_of(folder: Path) -> str:
    """The folder's name, the files' times and any other file make no difference."""
    weights = [name for name in WEIGHTS if (folder / name).is_file()][:1]
    digest = hashlib.sha256()
    for name in (CONFIG, *weights, *TEMPLATE_FILES, *TOKEN_FILES, "model.py"):
        path = folder / name
        if path.is_file():
            digest.update(f"{name} {path.stat().st_size}\n".encode())
            with path.open("rb") as file:
                while chunk := file.read(_CHUNK_BYTES):
                    digest.update(chunk)
    return digest.hexdigest()[:_DIGITS]

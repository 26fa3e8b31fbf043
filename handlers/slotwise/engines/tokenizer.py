"""A model's tokenizer without an engine, for `slotwise check`."""

from pathlib import Path
from typing import Any

import transformers


def open_tokenizer(folder: Path) -> Any:
    """A check never runs the model's own code."""
    return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)

"""Reads and writes the recordings, which are JSON Lines."""

import json
from pathlib import Path

FOLDER = Path(__file__).parent / "recordings"


def read(name):
    return [json.loads(line) for line in (FOLDER / f"{name}.jsonl").read_bytes().splitlines()]


def write(name, lines):
    text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
    (FOLDER / f"{name}.jsonl").write_text(text)

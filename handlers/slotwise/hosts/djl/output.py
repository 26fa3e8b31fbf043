"""Keeps libraries from speaking to DJL through the worker's output.

DJL reads that output, and acts on a line that has one of its signals anywhere in it. Native
libraries and the engine's processes print callers' text, such as a part of a broken schema. So
descriptors 1 and 2 lead through a filter, which is this file run as a script. It defuses the
signals, and marks each line so that none can pass for one of Slotwise's own.
"""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from typing import TextIO

_MARK = "| "
# A pipe takes 4096 bytes in one piece. Another writer's newline could land inside a longer line.
_LINE_CHARACTERS = 1000


def filter_descriptors(signals: Mapping[str, str]) -> TextIO:
    """Return a file that leads to DJL without the filter."""
    direct = os.fdopen(os.dup(1), "w", buffering=1, encoding="utf-8", errors="replace")
    for descriptor, stream in ((1, sys.stdout), (2, sys.stderr)):
        stream.flush()
        reading, writing = os.pipe()
        # A thread would not do: a library that holds the GIL while it fills the pipe would hang.
        command = [sys.executable, "-I", "-S", __file__, json.dumps(signals)]
        subprocess.Popen(command, stdin=reading, stdout=descriptor)
        os.dup2(writing, descriptor)
        os.close(reading)
        os.close(writing)
    return direct


def _filter(signals: Mapping[str, str]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # it ends when its writers have
    with open(0, encoding="utf-8", errors="replace") as lines:
        while line := lines.readline(_LINE_CHARACTERS):  # universal newlines, as Java reads them
            safe = "\\n".join(line.splitlines())
            for word, harmless in signals.items():
                safe = safe.replace(word, harmless)
            sys.stdout.buffer.write(f"{_MARK}{safe}\n".encode())
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    _filter(json.loads(sys.argv[1]))

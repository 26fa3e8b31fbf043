"""Matches regular expressions in a process of their own. `patterns.py` runs it as a script.

It reads one JSON object, and writes one: the first match of each name, or which pattern failed
and why. It imports only the standard library, so that it starts in milliseconds.
"""

import contextlib
import json
import re
import resource
import signal
import sys
from typing import Any

CPU_SECONDS = 2  # for all the patterns together; a busy machine does not use them up
MEMORY_BYTES = 512 << 20


def _out_of_time(*_: object) -> None:
    raise TimeoutError


def _match(patterns: list[str], names: list[str], whole: bool) -> dict[str, Any]:
    matches: dict[str, tuple[int, dict[str, Any]]] = {}
    for position, pattern in enumerate(patterns):
        try:
            compiled = re.compile(pattern)
            match_name = compiled.fullmatch if whole else compiled.match
            for name in names:
                if name not in matches and (match := match_name(name)):
                    matches[name] = position, match.groupdict()
        except (TimeoutError, MemoryError):
            return {"position": position, "reason": "is too costly to match"}
        except (re.error, OverflowError, RecursionError):
            return {"position": position, "reason": "is not a regular expression"}
    return {"matches": matches}


def main() -> None:
    task = json.load(sys.stdin)
    with contextlib.suppress(ValueError):  # macOS, or a lower limit is already in force
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    signal.signal(signal.SIGPROF, _out_of_time)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    result = _match(**task)
    signal.setitimer(signal.ITIMER_PROF, 0)
    json.dump(result, sys.stdout)


if __name__ == "__main__":
    main()

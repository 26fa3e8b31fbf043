"""Matches the regular expressions of an adapter's config against its layers' names.

They never run in this process: `re` holds the GIL, and `(.*)*x` would hold it for hours. The
`regex` package has a timeout for matching but none for compiling, which can be made as slow.
"""

import json
import subprocess
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from slotwise.adapters.files import BadAdapterError
from slotwise.common.errors import show

_TRIAL = Path(__file__).with_name("pattern_trial.py")
_WAIT_SECONDS = 60  # the child stops itself long before this, by its CPU time


class Match(NamedTuple):
    pattern: str
    groups: dict[str, str | None]  # the named ones


def first_matches(
    key: str, patterns: Sequence[str], names: Collection[str], template: str | None = None
) -> dict[str, Match]:
    """Return the first of the config's patterns that each name matches, if any does.

    A pattern must match a whole name. With a template, it replaces the template's `{}`, and the
    result must match the start of the name.
    """
    if not patterns or not names:
        return {}
    task = {
        "patterns": [template.format(one) for one in patterns] if template else patterns,
        "names": list(names),
        "whole": template is None,
    }
    try:
        child = subprocess.run(
            [sys.executable, "-I", "-S", str(_TRIAL)],
            input=json.dumps(task).encode(),
            capture_output=True,
            timeout=_WAIT_SECONDS,
            check=True,
        )
    except subprocess.SubprocessError:
        raise BadAdapterError(f"its {key} is too costly to match; list plain names") from None
    result = json.loads(child.stdout)
    if "reason" in result:
        pattern = show(patterns[result["position"]])
        raise BadAdapterError(f"its {key} has {pattern}, which {result['reason']}")
    return {
        name: Match(patterns[position], groups)
        for name, (position, groups) in result["matches"].items()
    }

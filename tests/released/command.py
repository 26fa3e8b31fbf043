"""Runs the installed `slotwise` command."""

import json
import os
import re
import subprocess
import sysconfig
from pathlib import Path

SLOTWISE = Path(sysconfig.get_path("scripts"), "slotwise")
COLOUR = re.compile(r"\x1b\[[\d;]*m")


def slotwise(*arguments):
    """Return the exit code, and what was printed on standard output and on standard error."""
    env = {**os.environ, "COLUMNS": "200", "TERMINAL_WIDTH": "200"}
    command = [str(word) for word in (SLOTWISE, *arguments)]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    return done.returncode, COLOUR.sub("", done.stdout), done.stderr


def check(case, folder):
    """Run `check --json` on a case's `properties` and `variables`, with its `flags`."""
    arguments = list(case.get("flags", ()))
    for key, name, flags in (
        ("properties", "serving.properties", []),
        ("variables", "endpoint.env", ["--env-file"]),
    ):
        if key in case:
            (folder / name).write_text("".join(f"{line}\n" for line in case[key]))
            arguments += [*flags, folder / name]
    code, out, err = slotwise("check", "--json", *arguments)
    assert out, err
    return code, json.loads(out)

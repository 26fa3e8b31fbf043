"""Records what the released commit answers: `python -m tests.released.record [NAME ...]`.

Run it only on a checkout of the released commit, 40a91a6, with this folder copied in and that
checkout installed. On later code it would record the very changes that the tests exist to find.

The requests are kept in the recordings. To pin another, add a line without a reply and record its
file again. A NAME is a deployment's, `settings` or `packaged`, and the default is all of them.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import types
from pathlib import Path

import slotwise
from tests.released import command, files, user_code
from tests.released.deployments import DEPLOYMENTS, deploy
from tests.released.exchanges import play
from tests.support import djl, models

RELEASED = "40a91a6"
MESSAGE = re.compile(r'("(?:error|message)": ?)("(?:\\.|[^"\\])*")')


def build_tiny(folder):
    """Build what the `tiny` fixture does."""
    base = models.build(folder / "base")
    adapters = {
        name: models.build_adapter(base, folder / name, seed=alpha, lora_alpha=alpha)
        for name, alpha in (("a", 11), ("b", 22), ("c", 33))
    }
    return types.SimpleNamespace(base=base, **adapters)


def record_exchanges(name, tiny, folder):
    exchanges = files.read(f"exchanges/{name}")
    with deploy(name, tiny, folder) as server:
        replies = play(server, exchanges)
    for exchange, reply in zip(exchanges, replies, strict=True):
        if "wording" in exchange:
            said = MESSAGE.search(reply["body"])
            assert exchange["wording"] in json.loads(said[2]), reply
            reply["body"] = reply["body"].replace(said[2], json.dumps(exchange["wording"]))
        exchange["reply"] = reply
    files.write(f"exchanges/{name}", exchanges)


def record_settings(folder):
    """Keep the defaults that a case names, or all of them, and the findings about its lines."""
    cases = files.read("settings")
    for case in cases:
        case["exit"], report = command.check(case, folder)
        defaults = case.get("defaults", ())
        report["settings"] = {
            name: row
            for name, row in report["settings"].items()
            if row["source"] != "default" or defaults == "all" or name in defaults
        }
        findings = report["findings"] if case.get("findings") else []
        report["findings"] = [finding for finding in findings if finding["source"]]
        case["report"] = report
    files.write("settings", cases)


def record_packaged(tiny, folder):
    model_dir = shutil.copytree(tiny.base, folder / "model")
    shutil.copytree(tiny.a, model_dir / "adapters" / "a")
    for name, text in user_code.PACKAGED.items():
        (model_dir / name).write_text(text)
    code, out, err = command.slotwise("package", model_dir, "-o", folder / "model.tar.gz")
    assert code == 0, out + err
    with tarfile.open(folder / "model.tar.gz") as archive:
        texts = {name: archive.extractfile(name).read().decode() for name in user_code.PACKAGED}
        files.write("packaged", [{"texts": texts, "layout": sorted(archive.getnames())}])


def main(names):
    package = Path(slotwise.__file__).parent
    if subprocess.run(["git", "diff", "--quiet", RELEASED, "--", "."], cwd=package).returncode:
        sys.exit(f"the installed package is not that of commit {RELEASED}")
    os.environ.update(djl.NO_CALLS_HOME)
    with tempfile.TemporaryDirectory() as temporary:
        tiny = build_tiny(Path(temporary, "tiny"))
        for name in names or [*DEPLOYMENTS, "settings", "packaged"]:
            print(name, flush=True)
            folder = Path(tempfile.mkdtemp(dir=temporary))
            if name == "settings":
                record_settings(folder)
            elif name == "packaged":
                record_packaged(tiny, folder)
            else:
                record_exchanges(name, tiny, folder)


if __name__ == "__main__":
    main(sys.argv[1:])

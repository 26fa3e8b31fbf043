"""A model directory that the released commit packaged still serves, and packages again."""

import os
import shutil
import subprocess
import sys
import tarfile

import pytest

from tests.released import files
from tests.released.command import slotwise
from tests.support import models
from tests.support.client import post
from tests.support.servers import Server

pytestmark = pytest.mark.slow

(PACKAGED,) = files.read("packaged")
STALE = b'raise SystemExit("the stale copy of the package was imported")\n'
RETIRED = "slotwise/retired/module.py"


def contents(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


def outside_the_package(found):
    return {name: data for name, data in found.items() if not name.startswith("slotwise/")}


@pytest.fixture
def unpacked(tiny, tmp_path):
    """Rebuild the recorded directory, with a stand-in for each file of the package in it."""
    folder = shutil.copytree(tiny.base, tmp_path / "unpacked")
    shutil.copytree(tiny.a, folder / "adapters" / "a")
    for name, text in PACKAGED["texts"].items():
        (folder / name).write_bytes(text.encode())
    for name in (*PACKAGED["layout"], RETIRED):
        if name.startswith("slotwise/"):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(STALE)
    return folder


def test_it_passes_the_check_and_serves(tiny, unpacked):
    code, out, err = slotwise("check", unpacked)
    assert code == 0, out + err
    question = {"question": "Hello"}
    base = models.reference(tiny.base, "Q: Hello", 8)
    with Server(unpacked, "native") as server:
        assert post(server, question).json == {"ids": base, "adapter": None}
        assert post(server, {**question, "adapters": "a"}).json == {
            "ids": models.reference(tiny.base, "Q: Hello", 8, tiny.a),
            "adapter": "a",
        }
        avoiding = post(server, {**question, "avoid": base[:1]})
    expected = models.reference(tiny.base, "Q: Hello", 8, suppress_tokens=base[:1])
    assert avoiding.json["ids"] == expected


@pytest.mark.parametrize("output", ["model.tar.gz", "overlay"])
def test_packaging_it_again_replaces_the_package_whole(unpacked, tmp_path, output):
    before, python = contents(unpacked), "{}.{}".format(*sys.version_info)
    code, out, err = slotwise("package", unpacked, "-o", tmp_path / output, "--python", python)
    assert code == 0, out + err
    assert contents(unpacked) == before
    folder, kept = tmp_path / "overlay", outside_the_package(before)
    if output == "overlay":
        del kept["model.safetensors"]
    else:
        with tarfile.open(tmp_path / output) as archive:
            archive.extractall(folder, filter="data")
    after = contents(folder)
    assert [name for name, data in kept.items() if after.get(name) != data] == []
    assert [name for name, data in after.items() if data == STALE] == []
    assert RETIRED not in after and any(name.startswith("slotwise/handler") for name in after)
    assert any(name.startswith("slotwise/") and "/orjson/" in name for name in after)
    imported = subprocess.run(
        [sys.executable, "-c", "import slotwise; print(slotwise.__file__)"],
        env={**os.environ, "PYTHONPATH": str(folder)},
        cwd=folder,
        capture_output=True,
        text=True,
    )
    assert imported.stdout.startswith(str(folder / "slotwise")), imported.stderr

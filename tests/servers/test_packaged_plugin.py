"""vLLM's own server, in an environment whose only Slotwise is in the model data."""

import functools
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
from pathlib import Path

import pytest

from tests.servers.test_monitoring import records
from tests.servers.test_vllm_plugin import completion
from tests.support import models
from tests.support.client import lmi, post, together
from tests.support.servers import VLLM_ON_CPU, Server, eventually

pytestmark = [pytest.mark.vllm, pytest.mark.long]

NOT_IN_THE_IMAGE = ("slotwise", "javaproperties", "orjson")
WHENCE = """
import javaproperties, orjson, slotwise
print("loaded from", slotwise.__file__, javaproperties.__file__, orjson.__file__)
"""


def image_like_python(folder):
    """Make an environment with this one's packages, less those that the image lacks."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(name in path.name for name in NOT_IN_THE_IMAGE):
            (packages / path.name).symlink_to(path)
    return folder / "bin" / "python"


def test_a_packaged_directory_gives_pefts_tokens(run, tiny, tmp_path, monkeypatch):
    source, mounted = shutil.copytree(tiny.base, tmp_path / "source"), tmp_path / "mounted"
    shutil.copytree(tiny.a, source / "adapters" / "a")
    (source / "serving.properties").write_text("option.cloudwatch_service=packaged\n")
    (source / "model.py").write_text(WHENCE)
    flags = ["--image", "vllm", "--json", "--python", "{}.{}".format(*sys.version_info)]
    done = run("package", source, "-o", tmp_path / "model.tar.gz", *flags)
    with tarfile.open(tmp_path / "model.tar.gz") as packed:
        packed.extractall(mounted, filter="data")
    variables = json.loads(done.out)["Environment"]
    variables["PYTHONPATH"] = variables["PYTHONPATH"].replace("/opt/ml/model", str(mounted))

    # The inherited path may select a release of vLLM, and may also lead to the source.
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    kept = [path for path in inherited if path and not Path(path, "slotwise").exists()]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(kept))
    python = image_like_python(tmp_path / "image")
    bare = subprocess.run([python, "-c", "import slotwise"], cwd=tmp_path, capture_output=True)
    assert b"No module named 'slotwise'" in bare.stderr

    command = [str(python), "-m", "vllm.entrypoints.openai.api_server", "--model", str(mounted)]
    command += ["--host", "127.0.0.1", "--port", "{port}", "--dtype", "float32", "--enforce-eager"]
    command += ["--kv-cache-memory-bytes", str(VLLM_ON_CPU["kv_cache_memory_bytes"])]
    command += ["--served-model-name", "base", "--enable-lora", "--lora-modules", f"b={tiny.b}"]
    asked = {"base": None, "a": tiny.a, "b": tiny.b}
    with Server(mounted, "vllm", command=command, env=variables) as server:
        answers = together([functools.partial(post, server, completion(name)) for name in asked])
        for answer, adapter in zip(answers, asked.values(), strict=True):
            expected = models.reference(tiny.base, "Hello", 8, adapter)
            assert answer.json["choices"][0]["token_ids"] == expected
        assert post(server, lmi("Hello", adapter_id="b")).ids == expected
        files = server.log.partition("loaded from ")[2].splitlines()[0].split()
        assert len(files) == 3 and all(Path(file).is_relative_to(mounted) for file in files)
        # vLLM puts a prefix before its lines, and CloudWatch's must have none.
        eventually(lambda: sum(record["Requests"] for record in records(server.log)) == 4)

"""Slotwise away from its checkout: as a wheel, from git, and inside packaged model data."""

import shutil
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

import pytest

from tests.support import djl, models
from tests.support.client import lmi, post
from tests.support.servers import Server, write_model_dir

PYTHON = "{}.{}".format(*sys.version_info)


def sh(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, **options)


def environment(folder, without=()):
    """Make a Python that has this one's packages, but not Slotwise nor those named."""
    sh(sys.executable, "-m", "venv", "--without-pip", folder)
    shared = folder / "shared"
    shared.mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(name in entry.name for name in ("slotwise", *without)):
            (shared / entry.name).symlink_to(entry)
    (folder / "lib" / f"python{PYTHON}" / "site-packages" / "shared.pth").write_text(f"{shared}\n")
    python = folder / "bin" / "python"
    assert subprocess.run(
        [python, "-c", "import slotwise"], cwd=folder, capture_output=True
    ).returncode
    return python


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_an_installed_slotwise_serves(tiny, tmp_path, source):
    clone = tmp_path / "clone"
    litter = shutil.ignore_patterns("__pycache__", "*.egg-info")
    shutil.copytree(djl.ROOT / "handlers", clone / "handlers", ignore=litter)
    for name in ("pyproject.toml", "setup.py", "README.md", ".gitignore"):
        shutil.copy(djl.ROOT / name, clone)
    if source == "wheel":
        sh(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, clone)
        (target,) = tmp_path.glob("*.whl")
    else:
        sh("git", "init", "-q", cwd=clone)
        sh("git", "add", ".", cwd=clone)
        sh(
            "git",
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.com",
            "commit",
            "-qm",
            "test",
            cwd=clone,
        )
        target = f"git+file://{clone}"
    python = environment(tmp_path / "venv")
    sh(
        python,
        "-m",
        "pip",
        "install",
        "--quiet",
        target,
    )
    shutil.rmtree(clone)
    folder = write_model_dir(tmp_path / "model", model_id=tiny.base, rolling_batch="torch")
    command = [str(python.with_name("slotwise")), "serve", str(folder), "--port", "{port}"]
    with Server(folder, "native", command=command, env={"PYTHONPATH": ""}) as server:
        assert post(server, lmi("Hello")).ids == models.reference(tiny.base, "Hello", 8)
        assert f"curl {server.url}/invocations" in server.log


@pytest.fixture
def model_dir(tiny, tmp_path):
    folder = shutil.copytree(tiny.base, tmp_path / "model")
    (folder / ".env").write_text("secret")
    options = {"entryPoint": "djl_python.huggingface", "rolling_batch": "torch"}
    return write_model_dir(folder, adapters={"a": tiny.a}, **options)


@pytest.mark.slow
@pytest.mark.djl
def test_an_archive_serves_where_slotwise_is_not_installed(run, tiny, model_dir, tmp_path):
    done = run("package", model_dir, "-o", tmp_path / "model.tar.gz", "--python", PYTHON)
    variables = dict(
        line.split("=", 1) for line in done.out.splitlines() if line.split("=")[0].isupper()
    )
    assert done.code == 0 and variables["SERVING_RETRY_THRESHOLD"] == "10"
    unpacked = tmp_path / "opt-ml-model"
    with tarfile.open(tmp_path / "model.tar.gz") as archive:
        archive.extractall(unpacked, filter="data")
    ours = {entry.name for entry in unpacked.iterdir()} - {
        entry.name for entry in model_dir.iterdir()
    }
    assert {name.partition("-")[0] for name in ours} == {"slotwise"}  # nothing that could shadow
    assert not (unpacked / ".env").exists()

    def files():
        return {
            path: path.stat().st_mtime_ns
            for path in unpacked.rglob("*")
            if "__pycache__" not in path.parts and path.is_file()
        }

    python = environment(tmp_path / "image", without=("orjson", "javaproperties", "peft"))
    sh("chmod", "-R", "a-w", unpacked)
    before = files()
    env = {**variables, "PIP_NO_INDEX": "1", "HF_HUB_OFFLINE": "1", "PYTHONPATH": ""}
    try:
        with Server(unpacked, "djl", python=python, env=env) as server:
            answer = post(server, lmi("Hello", stream=True, adapter_id="a"))
        assert answer.ids == models.reference(tiny.base, "Hello", 8, tiny.a)
        assert files() == before  # root could have written despite the mode bits
    finally:
        sh("chmod", "-R", "u+w", unpacked)


@pytest.mark.slow
def test_a_folder_to_lay_over_weights(run, model_dir, tmp_path):
    assert run("package", model_dir, "-o", tmp_path / "overlay").code == 0
    names = {
        path.relative_to(tmp_path / "overlay").as_posix()
        for path in (tmp_path / "overlay").rglob("*")
    }
    assert "adapters/a/adapter_model.safetensors" in names and "model.safetensors" not in names
    for python in ("312", "313"):
        assert f"slotwise/_vendor/orjson/orjson.cpython-{python}-x86_64-linux-gnu.so" in names
    assert "not an empty folder" in run("package", model_dir, "-o", tmp_path / "overlay").err

import atexit
import gc
import importlib.util
import os
import shutil
import sys
import tempfile
import types

import hypothesis
import pytest

from tests.support import djl, servers

pytest.register_assert_rewrite("tests.fuzz", "tests.support.families", "tests.support.well_typed")

os.environ.update({**djl.NO_CALLS_HOME, **servers.SMALL_MACHINE})
# vLLM's core then runs the model itself, as it does on one GPU, and starts much sooner.
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
for _name in [name for name in os.environ if name.startswith(("OPTION_", "SERVING_", "HF_MODEL_"))]:
    del os.environ[_name]
# The native host keeps its live changes there.
os.environ["XDG_STATE_HOME"] = tempfile.mkdtemp(prefix="slotwise-state-")
atexit.register(shutil.rmtree, os.environ["XDG_STATE_HOME"], ignore_errors=True)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# As the service does. At the default, collections add seconds to importing torch and vLLM.
gc.set_threshold(50_000)

# The same examples on every run, and no test fails for being slow.
hypothesis.settings.register_profile(
    "slotwise",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("slotwise")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Keep tests that share a server or an engine in one process, so that each starts once."""
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            shared = {"started", "deployed"} & set(item.fixturenames)
            group = min(shared, default=item.module.__name__)
            item.add_marker(pytest.mark.xdist_group(group))


def pytest_runtest_setup(item):
    if item.get_closest_marker("djl") and djl.MISSING:
        pytest.skip(djl.MISSING)
    if item.get_closest_marker("browser") and not shutil.which("chromium"):
        pytest.skip("chromium is not on PATH")
    if item.get_closest_marker("vllm") and not importlib.util.find_spec("vllm"):
        pytest.skip("vLLM is not installed: run make test on Linux, with Python 3.11 or later")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and (os.environ.get("SLOTWISE_NO_SKIPS") or os.environ.get("CI")):
        report.outcome, report.longrepr = "failed", f"a skip fails here: {report.longrepr[2]}"
    if report.failed:
        for value in getattr(item, "funcargs", {}).values():
            if isinstance(value, servers.Server) and value.scratch.exists():
                report.sections.append(("server log", value.log[-4000:]))
    return report


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A two-layer Llama, and three adapters that differ in their weights and lora_alpha."""
    from tests.support import models

    folder = tmp_path_factory.mktemp("tiny")
    base = models.build(folder / "base")
    a, b, c = (
        models.build_adapter(base, folder / name, seed=alpha, lora_alpha=alpha)
        for name, alpha in (("a", 11), ("b", 22), ("c", 33))
    )
    return types.SimpleNamespace(base=base, a=a, b=b, c=c)


@pytest.fixture
def local(tiny, tmp_path):
    """Return a function that opens the service on the scripted engine, with these options."""
    from tests.support.local import serving

    def open_(mode="rolling", engine=None, **options):
        folder = tmp_path / f"model{len(list(tmp_path.iterdir()))}"
        options = {"model_id": tiny.base, "llm_engine": "torch", **options}
        return serving(servers.write_model_dir(folder, mode, **options), engine)

    return open_


@pytest.fixture(scope="session")
def wide(tmp_path_factory):
    from tests.support.deployments import build_wide

    return build_wide(tmp_path_factory.mktemp("wide"))


@pytest.fixture(scope="module")
def bucket():
    from tests.support.s3 import serving_s3

    with serving_s3() as made:
        yield made


@pytest.fixture
def run(monkeypatch, capsys):
    """Run the command in this process. Returns its exit code and all that it printed."""

    from slotwise import cli

    def run_(*arguments):
        monkeypatch.setattr(sys, "argv", ["slotwise", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_:
            cli.main()
        out, err = capsys.readouterr()
        return types.SimpleNamespace(code=exit_.value.code or 0, out=out, err=err)

    return run_


@pytest.fixture
def hooks():
    """The state of the hooks in `support/customers.py`."""
    from tests.support import customers

    state = customers.reset()
    yield state
    state.may_go.set()

import json

import pytest

from tests.support import agents, djl, forcing, trtllm
from tests.support.client import together
from tests.support.servers import VLLM_ON_CPU, Server, write_model_dir

_running = {}  # the shared servers, by host, mode and engine


def deployment(host, mode, engine, gpu_runner=False, long=False):
    """Name a server for the `server` fixture, with the marks that it needs."""
    marks = [
        getattr(pytest.mark, name) for name in (host, engine) if name in ("djl", "vllm", "trtllm")
    ]
    marks += [pytest.mark.slow] * (engine != "scripted")
    marks += [pytest.mark.gpu_runner] * gpu_runner + [pytest.mark.long] * long
    return pytest.param((host, mode, engine), id=f"{host}-{mode}-{engine}", marks=marks)


def new_server(tiny, folder, host, mode, engine, env=None, **changes):
    options = {
        "model_id": tiny.base,
        "llm_engine": engine,
        "adapters": {"a": tiny.a, "b": tiny.b},
        "enable_lora": "true",
        "enable_abort": "true",
        "max_rolling_batch_size": 24,
    }
    module, env = "slotwise", dict(env or {})
    if engine == "scripted":
        module = "tests.support.scripted"
        options.update(llm_engine="torch", entryPoint=module)
    elif engine == "torch":
        options.update(model_py=forcing.MODEL_PY, max_num_batched_tokens=64)
        options.update(response_template=json.dumps(agents.CALLS_TEMPLATE))
    elif engine == "trtllm":
        options.update(trtllm.OPTIONS)
        env.update(trtllm.VARIABLES)
    else:
        options.update(
            VLLM_ON_CPU,
            enable_prompt_embeds="true",
            scheduling_policy="priority",
            logits_processors=forcing.FOR_VLLM,
            tool_call_parser="hermes",
            structured_outputs_config='{"backend": "xgrammar", "disable_any_whitespace": true}',
        )
    model_dir = write_model_dir(folder, mode, **{**options, **changes})
    server = Server(model_dir, host, module=module, env=env)
    server.mode, server.engine = mode, engine
    return server


def _stop_shared_servers():
    if _running:
        together([server.__exit__ for server in _running.values()])
    _running.clear()


@pytest.fixture(scope="session")
def started(request, tiny, tmp_path_factory):
    """Start each deployment once, and all of one engine's together: vLLM takes most of a minute."""
    specs = [getattr(item, "callspec", None) for item in request.session.items]
    wanted = {spec.params["server"] for spec in specs if spec and "server" in spec.params}

    def get(key):
        if key not in _running:
            keys = {
                key,
                *(k for k in wanted if k[2] == key[2] and not (djl.MISSING and "djl" in k)),
            }
            for one in keys - _running.keys():
                _running[one] = new_server(tiny, tmp_path_factory.mktemp("model"), *one)
            for one in keys:
                _running[one].__enter__()
        return _running[key]

    yield get
    _stop_shared_servers()


def pytest_runtest_teardown(item, nextitem):
    """An xdist worker runs the shared servers' tests in a row. After them, free that memory."""
    is_worker = hasattr(item.config, "workerinput")
    if is_worker and nextitem and "started" not in nextitem.fixturenames:
        _stop_shared_servers()


@pytest.fixture
def server(request, started):
    return started(request.param)


def on(*names, gpu_runner=None):
    """Run a test on each of these shared servers, named as host-mode-engine.

    The one named by `gpu_runner` is also tested on the model runner that vLLM uses on a GPU.
    """
    params = [deployment(*name.split("-"), name == gpu_runner) for name in names]
    return pytest.mark.parametrize("server", params, indirect=True)

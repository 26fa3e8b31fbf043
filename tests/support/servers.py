"""Starts servers on loopback, and ends exactly the processes that it started."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil

from tests.support import djl

MODES = {
    "rolling": {"rolling_batch": "slotwise"},
    "async": {"rolling_batch": "disable", "async_mode": "true"},
    "dynamic": {"rolling_batch": "disable"},
}
VLLM_ON_CPU = {
    "llm_engine": "vllm",
    "dtype": os.environ.get("SLOTWISE_VLLM_DTYPE", "fp32"),
    "enforce_eager": "true",
    "max_model_len": 512,
    "max_num_batched_tokens": 512,
    "kv_cache_memory_bytes": 64 << 20,
}
POOLING_ON_CPU = {
    name: VLLM_ON_CPU[name] for name in ("dtype", "enforce_eager", "kv_cache_memory_bytes")
}
SMALL_MACHINE = {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCH_COMPILE_DISABLE": "1",
}
_ports = iter(range(20_000 + os.getpid() % 100 * 100, 32_000))


def eventually(probe, seconds=30, pause=0.05):
    """Return the first true value of `probe`. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := probe()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(pause)
    return value


def free_port():
    """Choose below the ephemeral range, from which engines take ports while a server loads."""
    for port in _ports:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError("no port is free")


def write_model_dir(folder, mode=None, bare=None, adapters=None, model_py=None, **options):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    options = {"entryPoint": "slotwise.handler", **MODES.get(mode, {}), **options}
    lines = {"engine": "Python", "maxWorkers": 1, "retry_threshold": 10, **(bare or {})}
    lines.update({f"option.{name}": value for name, value in options.items() if value is not None})
    (folder / "serving.properties").write_text("".join(f"{k}={v}\n" for k, v in lines.items()))
    for name, source in (adapters or {}).items():
        shutil.copytree(source, folder / "adapters" / name)
    if model_py:
        (folder / "model.py").write_text(model_py)
    return folder


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Server:
    def __init__(self, model_dir, host, *, module="slotwise", python=None, env=None, command=None):
        """`host` is djl or native. A `command` with {port} in it replaces both."""
        self.model_dir, self.host, self.port = Path(model_dir), host, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        # Not under pytest's folder: the path of a unix socket must be short.
        self.scratch = Path(tempfile.mkdtemp(prefix="sw"))
        python, variables = python or sys.executable, dict(djl.NO_CALLS_HOME)
        if command:
            command = [word.format(port=self.port) for word in command]
        elif host == "djl":
            command, variables = djl.launch(self.model_dir, self.port, self.scratch, python)
        else:
            command = [python, "-m", module, "serve", str(model_dir), "--port", str(self.port)]
        variables.update(SMALL_MACHINE, PYTHONPATH=str(djl.ROOT), TMPDIR=str(self.scratch))
        # Servers start on threads, and pytest removes this variable between a test's phases.
        own = {name: os.environ[name] for name in os.environ if name != "PYTEST_CURRENT_TEST"}
        environment = {**own, **variables, "PYTHONUNBUFFERED": "1", **(env or {})}
        if inherited := os.environ.get("PYTHONPATH"):  # it selects the vLLM release and runner
            environment["PYTHONPATH"] = inherited + os.pathsep + environment["PYTHONPATH"]
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        with (self.scratch / "log").open("wb") as log:
            self.process = psutil.Popen(
                command,
                env=environment,
                cwd=self.scratch,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self.http = httpx.Client(
            base_url=self.url,
            timeout=120,
            trust_env=False,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        )

    @property
    def log(self):
        return (self.scratch / "log").read_text(errors="replace")

    def ping(self):
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/health" if self.host == "vllm" else "/ping").status_code

    def __enter__(self):
        try:
            eventually(lambda: self.process.poll() is not None or self.ping() == 200, 400, 0.1)
            assert self.process.poll() is None, "the server exited"
            if (
                self.host == "djl" and djl.COMPLETE
            ):  # it registers adapters/ after it opens its port
                time.sleep(1)
        except BaseException:
            self.__exit__(True)
            raise
        return self

    def family(self):
        return self.process.children(recursive=True) if is_running(self.process) else []

    def worker(self):
        """Return the Python process that runs Slotwise."""
        if self.host != "djl":
            return self.process
        alive = [child for child in self.process.children() if is_running(child)]
        return next((c for c in alive if "djl_python_engine" in " ".join(c.cmdline())), None)

    def __exit__(self, failed=None, *_):
        family = self.family()
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGTERM)
            with contextlib.suppress(psutil.TimeoutExpired):
                self.process.wait(15)
        for process in (self.process, *family):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.http.close()
        if failed and self.scratch.exists():
            print(self.log[-12000:])
        shutil.rmtree(self.scratch, ignore_errors=True)


@contextlib.contextmanager
def all_ready(servers):
    """Wait until every server is ready. All are stopped at the end, even if one fails to start."""
    with contextlib.ExitStack() as stack:
        for server in servers:
            stack.push(server)
        for server in servers:
            server.__enter__()
        yield


def vllm_serve(model, folder, *flags, env=None):
    """Return `vllm serve` as a Server, with Slotwise's engine arguments unless flags differ."""
    # The CPU build has another name, and the command looks its own version up by the usual one.
    shim = Path(folder, "vllm-0.dist-info")
    shim.mkdir(exist_ok=True)
    (shim / "METADATA").write_text("Metadata-Version: 2.1\nName: vllm\nVersion: 0.32.0+cpu\n")
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model)]
    command += ["--host", "127.0.0.1", "--port", "{port}", "--dtype", "float32", "--enforce-eager"]
    for name in ("max_model_len", "max_num_batched_tokens", "kv_cache_memory_bytes"):
        command += [f"--{name}", str(VLLM_ON_CPU[name])]
    variables = {"PYTHONPATH": str(folder), **(env or {})}
    return Server(folder, "vllm", command=[*command, *flags], env=variables)

"""Starts real DJL: a complete `djl-serving` if one is on PATH, else the host in tests/djl_host."""

import os
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
JARS = ROOT / ".components" / "djl"
COMPLETE = shutil.which("djl-serving")
MISSING = None
if not (shutil.which("java") and (JARS / "python-0.34.0.jar").is_file()):
    MISSING = "DJL is not installed: install Java 17 and Maven, then run make test"

NO_CALLS_HOME = {
    "OPT_OUT_TRACKING": "true",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def launch(model_dir, port, scratch, python=sys.executable, complete=COMPLETE):
    """Return the command and the variables that serve `model_dir` on loopback."""
    flags = [
        "-Xmx1g",
        f"-Djava.io.tmpdir={scratch}",
        "-Djava.util.concurrent.ForkJoinPool.common.parallelism=1024",
        "-Dsun.net.httpserver.nodelay=true",
        "-Dsun.net.httpserver.maxIdleConnections=2048",
    ]
    address = f"http://127.0.0.1:{port}"
    variables = {
        **NO_CALLS_HOME,
        "PYTHON_EXECUTABLE": str(python),
        "DJL_CACHE_DIR": str(Path(scratch, "cache")),
        "JAVA_OPTS": " ".join(flags),
        "SERVING_INFERENCE_ADDRESS": address,
        "SERVING_MANAGEMENT_ADDRESS": address,
    }
    if complete:
        return [complete, "-m", f"model::Python:-1={model_dir}"], variables
    host = ROOT / "tests" / "djl_host" / "Host.java"
    return ["java", *flags, "-cp", f"{JARS}/*", str(host), str(model_dir), str(port)], variables


def unpack_python(folder):
    """Extract djl_python from DJL's jar, for tests that call the handler without Java."""
    with zipfile.ZipFile(JARS / "python-0.34.0.jar") as jar:
        jar.extractall(folder, [name for name in jar.namelist() if name.startswith("djl_python/")])
    return folder


if __name__ == "__main__":
    if MISSING:
        sys.exit(MISSING)
    command, variables = launch(Path(sys.argv[1]).resolve(), sys.argv[2], tempfile.mkdtemp())
    os.execvpe(command[0], command, {**os.environ, **variables})

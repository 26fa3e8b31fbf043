"""vLLM's own server with Slotwise as its plugin, started as AWS's container starts it."""

import sys

from tests.support.servers import VLLM_ON_CPU, Server


def plugin_server(model, folder, *flags, env=None):
    """`folder` is the model directory, which may have a serving.properties and a model.py."""
    folder.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", str(model)]
    command += ["--host", "127.0.0.1", "--port", "{port}", "--dtype", "float32", "--enforce-eager"]
    command += ["--kv-cache-memory-bytes", str(VLLM_ON_CPU["kv_cache_memory_bytes"])]
    variables = {"VLLM_PLUGINS": "slotwise", "SAGEMAKER_MODEL_PATH": str(folder), **(env or {})}
    return Server(folder, "vllm", command=[*command, *map(str, flags)], env=variables)

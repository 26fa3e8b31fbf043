"""The names and rough types of each engine's arguments, found without importing the engine."""

import ast
import functools
import importlib.util
import json
import re
from pathlib import Path

from slotwise.settings.model import EngineName, TorchOptions

GENERATED = Path(__file__).with_name("engine_keys.json")
PACKAGES: dict[EngineName, str] = {"vllm": "vllm", "trtllm": "tensorrt_llm", "torch": "torch"}
_SOURCES = {
    "vllm": ("engine/arg_utils.py", ("EngineArgs", "AsyncEngineArgs")),
    "trtllm": ("llmapi/llm_args.py", ("BaseLlmArgs", "TorchLlmArgs", "TrtLlmArgs")),
}

KV_CACHE_KEYS = {
    **dict.fromkeys(("enable_block_reuse", "onboard_blocks", "enable_partial_reuse"), "bool"),
    **dict.fromkeys(("free_gpu_memory_fraction", "cross_kv_cache_fraction"), "float"),
    **dict.fromkeys(("max_tokens", "sink_token_length", "host_cache_size"), "int"),
    **dict.fromkeys(("secondary_offload_min_priority", "event_buffer_max_size"), "int"),
    "tokens_per_block": "int",
    "max_attention_window": "any",
}
# LMI's keys that the TensorRT-LLM engine folds into a constructor argument of another name.
_TRTLLM_LMI_KEYS = {
    **KV_CACHE_KEYS,
    **dict.fromkeys(("enable_overlap_scheduler", "use_cuda_graph"), "bool"),
    **dict.fromkeys(("kv_cache_dtype", "moe_backend", "batch_scheduler_policy", "backend"), "str"),
}
_PATTERNS = {
    "bool": (r"(?i)true|false", "true or false"),
    "int": (r"-?\d+|\d+(\.\d+)?[kKmMgGtT]|auto|None", "an integer"),
    "float": (r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|None", "a number"),
}


def package_folder(engine: EngineName) -> Path | None:
    try:
        spec = importlib.util.find_spec(PACKAGES[engine])
    except (ImportError, ValueError):
        return None
    return Path(spec.origin).parent if spec and spec.origin else None


def scan(engine: EngineName, folder: Path) -> dict[str, str]:
    """Read the fields of an engine's argument classes out of its source."""
    file, classes = _SOURCES[engine]
    keys = {}
    for node in ast.parse((folder / file).read_bytes()).body:
        if isinstance(node, ast.ClassDef) and node.name in classes:
            for field in node.body:
                if isinstance(field, ast.AnnAssign) and isinstance(field.target, ast.Name):
                    kind = re.sub(r"Optional\[|]$| \| None", "", ast.unparse(field.annotation))
                    if not field.target.id.startswith("_"):
                        keys[field.target.id] = kind if kind in (*_PATTERNS, "str") else "any"
    return keys


@functools.cache
def engine_keys(engine: EngineName) -> dict[str, str]:
    """Map each argument to bool, int, float, str or any. An installed engine beats the list."""
    if engine == "torch":
        return dict.fromkeys(TorchOptions.model_fields, "any")
    keys: dict[str, str] = {}
    if (folder := package_folder(engine)) and (folder / _SOURCES[engine][0]).is_file():
        keys = scan(engine, folder)
    keys = keys or json.loads(GENERATED.read_bytes())[engine]["keys"]
    return {**keys, **_TRTLLM_LMI_KEYS} if engine == "trtllm" else keys


def type_problem(kind: str, value: str) -> str | None:
    """Say what `value` should have been, if it cannot be of this kind."""
    if kind in _PATTERNS:
        pattern, expected = _PATTERNS[kind]
        return None if re.fullmatch(pattern, value) else expected
    if kind == "any" and value[:1] in ("{", "["):
        try:
            json.loads(value)
        except ValueError as error:
            return f"valid JSON ({error})"
    return None

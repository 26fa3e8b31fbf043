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

# For each option that names a parser, the file in which vLLM lists the names.
PARSER_REGISTRIES = {
    "tool_call_parser": "tool_parsers/__init__.py",
    "reasoning_parser": "reasoning/__init__.py",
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


def scan_parsers(option: str, folder: Path) -> list[str]:
    """Read the names of one kind of parser out of vLLM's source."""
    file = folder / PARSER_REGISTRIES[option]
    for node in ast.parse(file.read_bytes() if file.is_file() else b"").body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]).endswith("_TO_REGISTER"):
            listed = node.value.keys if isinstance(node.value, ast.Dict) else []
            return sorted(str(key.value) for key in listed if isinstance(key, ast.Constant))
    return []


def parser_names(option: str) -> tuple[list[str], bool]:
    """Return the names that `option` may have, and whether they are an installed vLLM's."""
    if (folder := package_folder("vllm")) and (names := scan_parsers(option, folder)):
        return names, True
    return json.loads(GENERATED.read_bytes())["vllm"][option], False


def integer_of(text: str) -> int | None:
    """Read an integer, or vLLM's shorthand for one: 8k is 8,000 and 8K is 8,192."""
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmMgGtT])", text):
        base = 1000 if match[2].islower() else 1024
        return int(float(match[1]) * base ** ("kmgt".index(match[2].lower()) + 1))
    return int(text) if text.isdecimal() else None


def type_problem(engine: EngineName, kind: str, value: str) -> str | None:
    """Say what `value` should have been, if it cannot be of this kind."""
    if (engine, kind) == ("trtllm", "int") and not re.fullmatch(r"-?\d+|null", value):
        return "an integer in digits"  # the shorthand and the words are vLLM's
    if kind in _PATTERNS:
        pattern, expected = _PATTERNS[kind]
        return None if re.fullmatch(pattern, value) else expected
    if kind == "any" and value[:1] in ("{", "["):
        try:
            json.loads(value)
        except ValueError as error:
            return f"valid JSON ({error})"
    return None

"""Turns settings, in LMI's names or TensorRT-LLM's own, into the LLM constructor's arguments."""

import json
from pathlib import Path
from typing import Any

from tensorrt_llm import llmapi

from slotwise.common.errors import LoadError
from slotwise.common.types import Json
from slotwise.engines.base import parallel_degree
from slotwise.engines.trtllm import compat
from slotwise.settings.engine_keys import KV_CACHE_KEYS, engine_keys
from slotwise.settings.model import Settings

_BACKENDS = {"pytorch": "pytorch", "tensorrt": "tensorrt", "trt": "tensorrt"}
_LORA_MODULES = "attn_q attn_k attn_v attn_dense mlp_h_to_4h mlp_gate mlp_4h_to_h"


def backend(settings: Settings) -> str:
    built = any(Path(settings.model).glob("*.engine"))
    named = settings.engine_args.get("backend", "tensorrt" if built else "pytorch")
    if named.lower() not in _BACKENDS:
        raise LoadError(f"option.backend={named} is neither pytorch nor tensorrt")
    return _BACKENDS[named.lower()]


def _typed(name: str, text: str) -> Any:
    if engine_keys("trtllm").get(name) == "str":
        return text
    try:
        return json.loads(text.lower() if text.lower() in ("true", "false") else text)
    except ValueError:
        return text


def _lora_config(settings: Settings, given: Json) -> Any:
    own = {
        "max_lora_rank": settings.max_lora_rank,
        "max_loras": settings.max_loras,
        "max_cpu_loras": settings.max_cpu_loras or settings.max_loras,
        "lora_target_modules": _LORA_MODULES.split(),
    }
    return compat.lora_config_class()(**{**own, **given})


def _fold_lmi_keys(values: Json) -> None:
    """Move LMI's flat keys into the nested arguments that they belong to."""
    cache = {name: values.pop(name) for name in KV_CACHE_KEYS if name in values}
    if "kv_cache_dtype" in values:
        cache["dtype"] = values.pop("kv_cache_dtype")
    if cache := {**cache, **values.pop("kv_cache_config", {})}:  # it must be left out, never None
        values["kv_cache_config"] = llmapi.KvCacheConfig(**cache)
    if "enable_overlap_scheduler" in values:
        values["disable_overlap_scheduler"] = not values.pop("enable_overlap_scheduler")
    if not values.pop("use_cuda_graph", True):
        values["cuda_graph_config"] = None
    if "moe_backend" in values:
        values.setdefault("moe_config", {})["backend"] = values.pop("moe_backend")
    if "batch_scheduler_policy" in values:
        policy = values.pop("batch_scheduler_policy").upper()
        values.setdefault("scheduler_config", {})["capacity_scheduler_policy"] = policy
    if "speculative_config" in values:
        values["speculative_config"] = compat.speculative_config(values["speculative_config"])


def speculation(settings: Settings) -> Json | None:
    """Return option.speculative_config as it was written."""
    text = settings.engine_args.get("speculative_config")
    if text is None:
        return None
    config = _typed("speculative_config", text)
    if not isinstance(config, dict):
        raise LoadError("option.speculative_config must be a JSON object")
    return config


def llm_arguments(settings: Settings, release: tuple[int, int]) -> Json:
    values = {name: _typed(name, text) for name, text in settings.engine_args.items()}
    values.pop("backend", None)  # the class chooses it
    _fold_lmi_keys(values)
    on_pytorch = backend(settings) == "pytorch"
    compat.choose_sampler(release, backend(settings), values)
    build = values.pop("build_config", {})
    if settings.enable_lora:
        # Without lora_config, the base model would answer in every adapter's place.
        values["lora_config"] = _lora_config(settings, values.get("lora_config", {}))
        if not on_pytorch:
            values["enable_lora"], build["lora_config"] = True, values["lora_config"]
    if build:
        values["build_config"] = llmapi.BuildConfig(**build)
    return {
        "model": settings.model,
        "revision": settings.revision,
        "trust_remote_code": settings.trust_remote_code,
        "dtype": settings.dtype,
        "tensor_parallel_size": parallel_degree(settings),
        "pipeline_parallel_size": settings.pipeline_parallel_degree,
        "max_batch_size": settings.batch_size,
        **values,
    }

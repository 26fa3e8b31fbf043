"""LoRA on vLLM: its arguments, and which of an adapter's layers the loaded model would apply."""

import asyncio
import concurrent.futures
import contextlib
import functools
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform

from slotwise.adapters.checkpoint import Checkpoint, is_embedding, is_head
from slotwise.adapters.files import (
    CONFIG,
    BadAdapterError,
    NeedsMergeError,
    UnavailableError,
    lora_layers,
    read_config,
)
from slotwise.adapters.targeting import plain_patterns
from slotwise.common.tensors import Tensor
from slotwise.common.types import Json
from slotwise.engines.base import accepted
from slotwise.engines.vllm import compat
from slotwise.protocol.engine import Adapter, LayerSize
from slotwise.settings.model import Settings, find_adapters

_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the only values of max_lora_rank that it takes
# With prompt embeddings in a batch, vLLM embeds only some of its tokens but keeps the adapter
# indices of all. A LoRA wrapper on the embedding layer then kills the engine, so it gets none.
_LINEAR_LAYERS = """q_proj k_proj v_proj qkv_proj o_proj gate_proj up_proj gate_up_proj down_proj
    experts gate c_attn c_proj c_fc query_key_value dense fc1 fc2 out_proj"""
_EMBEDDING_OPTION = "enable_lora_embedding_modules"
_POLL_SECONDS = 0.5


def adapter_capacity(settings: Settings, has_extension: bool) -> int | None:
    """Return how many adapters may be loaded, where vLLM must never evict one from its slot.

    On a CPU, vLLM gives base rows the adapter in its last slot, so that slot stays empty. On a GPU,
    an eviction is safe on the first releases only with the worker extension's patch.
    """
    unpatched = compat.misses_moved_adapters() and not has_extension
    return settings.max_loras if current_platform.is_cpu() or unpatched else None


def _wants_embedding_layers(settings: Settings) -> bool:
    """Where they are opt-in, an adapter in the model directory that needs them turns them on."""
    if not compat.EMBEDDING_LORA_IS_OPT_IN:
        return True
    if _EMBEDDING_OPTION in settings.engine_args:
        return settings.engine_flag(_EMBEDDING_OPTION)
    listed = map(Path, settings.listed_adapters.values())
    for folder in filter(None, [settings.peft_folder, *find_adapters(settings.model_dir), *listed]):
        with contextlib.suppress(BadAdapterError, OSError):  # registration gives the reason
            if any(is_head(layer) or is_embedding(layer) for layer in lora_layers(folder)):
                return True
    return False


def arguments(settings: Settings) -> Json:
    """Return the engine arguments that turn LoRA on."""
    slots = settings.max_loras + current_platform.is_cpu()
    rank, embedding_layers = settings.max_lora_rank, _wants_embedding_layers(settings)
    values: Json = {
        "enable_lora": True,
        "max_loras": slots,
        "max_cpu_loras": max(slots, settings.max_cpu_loras or 0),
        "max_lora_rank": next((allowed for allowed in _RANKS if allowed >= rank), rank),
    }
    if compat.EMBEDDING_LORA_IS_OPT_IN:
        values[_EMBEDDING_OPTION] = embedding_layers
    if settings.engine_flag("enable_prompt_embeds"):
        targets = settings.engine_args.get("lora_target_modules")
        usual = f"{_LINEAR_LAYERS} lm_head" if embedding_layers else _LINEAR_LAYERS
        values["lora_target_modules"] = targets or usual
    return values


def lora_request(adapter: Adapter) -> Any:
    name, number, path = adapter.engine_name, adapter.engine_id, str(adapter.path)
    if any(layer.endswith(".experts") for layer in adapter.layers):
        return LoRARequest(name, number, path, **accepted(LoRARequest, is_3d_lora_weight=True))
    return LoRARequest(name, number, path)


def prepare_config(llm: Any, adapter: Adapter) -> None:
    """Rewrite the private copy's config for vLLM, and raise if this release cannot apply it.

    The worker matches patterns between two steps, with another library than the one that vetting
    tried them on. So it is given only plain ones, which mean the same.
    """
    config = read_config(adapter.path)
    patterns = plain_patterns(config, adapter.layers)
    for name, pattern in patterns.items():
        # Older releases drop these without a word, and then compute another adapter.
        if pattern and name not in PEFTHelper.__dataclass_fields__:
            raise ValueError(f"this vLLM ignores its {name}")
    # Vetting found no bias and a harmless init, but vLLM refuses some by their names alone.
    config.update(patterns, bias="none", init_lora_weights=True)
    draft = adapter.path / f"{CONFIG}.new"
    draft.write_text(json.dumps(config))
    draft.replace(adapter.path / CONFIG)
    PEFTHelper.from_local_dir(str(adapter.path), None).validate_legal(llm.vllm_config.lora_config)


async def guard_head(llm: Any) -> str | None:
    """Make lm_head's LoRA safe. If prompt logprobs cannot be served beside it, say why."""
    config = llm.vllm_config.lora_config
    if config.target_modules is not None:
        adapts_head = any("lm_head" in name for name in config.target_modules)
    else:
        adapts_head = getattr(config, "enable_embedding_modules", True)
    if not adapts_head:
        return None
    if compat.EMBEDDING_LORA_IS_OPT_IN:
        return f"vLLM refuses it while adapters may change lm_head; see option.{_EMBEDDING_OPTION}"
    if compat.has_extension(llm) and all(await llm.collective_rpc("slotwise_guard_head")):
        return None
    return "it would crash vLLM's LoRA; leave lm_head out of option.lora_target_modules"


class LoadedLayers:
    """Asks vLLM's workers. Create it on the event loop, and call it from another thread."""

    def __init__(self, settings: Settings, llm: Any) -> None:
        self._settings, self._llm, self._loop = settings, llm, asyncio.get_running_loop()

    @functools.cached_property
    def _checkpoint(self) -> Checkpoint | None:
        return Checkpoint.open(self._settings.model, self._settings.revision)

    def sizes(self, layers: Collection[str]) -> dict[str, LayerSize | None]:
        call = self._llm.collective_rpc("slotwise_layer_sizes", args=(list(layers),))
        answer = asyncio.run_coroutine_threadsafe(call, self._loop)
        # vLLM never ends a call that its core had not answered when it died.
        while not concurrent.futures.wait([answer], _POLL_SECONDS).done:
            if self._llm.errored:
                answer.cancel()
                raise UnavailableError("the engine stopped while it was being vetted")
        found: dict[str, LayerSize | None] = {}
        # Each pipeline stage knows its own layers.
        for of_worker in answer.result():
            found.update({layer: size and LayerSize(*size) for layer, size in of_worker.items()})
        left_out = [layer for layer in layers if layer not in found]
        for layer in self._checkpoint.sizes(left_out) if self._checkpoint else ():
            raise NeedsMergeError(f"vLLM would leave out its {layer}{self._advice(layer)}")
        return found

    def _advice(self, layer: str) -> str:
        config = self._llm.vllm_config.lora_config
        if (is_head(layer) or is_embedding(layer)) and not getattr(
            config, "enable_embedding_modules", True
        ):
            return f"; set option.{_EMBEDDING_OPTION}=true"
        if is_head(layer) and self._llm.vllm_config.speculative_config:
            return "; with option.speculative_config, lm_head can be adapted only from vLLM 0.35"
        if layer.endswith((".experts", ".experts.base_layer")):
            return "; its experts are stacked, so set option.enable_mixed_moe_lora_format=true"
        if config.target_modules:
            return "; see option.lora_target_modules, which option.enable_prompt_embeds also limits"
        return ""

    def weight(self, name: str) -> Tensor | None:
        return self._checkpoint.weight(name) if self._checkpoint else None

"""Methods that vLLM mixes into its workers, where the loaded model can be asked and patched.

Like `compat.py`, this depends on vLLM's private names. It is used with LoRA or prompt embeddings,
and on a CPU.
"""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

from vllm.lora.layers import VocabParallelEmbeddingWithLoRA
from vllm.lora.lora_model import LoRAModel
from vllm.lora.model_manager import LoRAModelManager
from vllm.lora.utils import parse_fine_tuned_lora_name
from vllm.utils.import_utils import resolve_obj_by_qualname

from slotwise.engines.vllm import nan_runner
from slotwise.engines.vllm.compat import USERS_EXTENSION_VARIABLE, misses_moved_adapters

_Size = tuple[int, int] | None


def _manager(worker: Any) -> Any:
    return worker.model_runner.lora_manager._adapter_manager


def _vllm_name(model: Any, layer: str) -> str:
    mapper = getattr(model, "hf_to_vllm_mapper", None)
    for narrower in ("get_rename_mapper", "get_unstacked_mapper"):
        if hasattr(mapper, narrower):  # without the rules that pack q, k and v into one name
            mapper = getattr(mapper, narrower)()
            break
    try:
        return str(parse_fine_tuned_lora_name(f"base_model.model.{layer}.lora_A.weight", mapper)[0])
    except ValueError:  # the model drops weights of that name
        return ""


def _sizes(wrapper: Any, parts: int, vocab_size: int) -> list[_Size]:
    """Return the whole size, before any sharding, of each layer that vLLM has packed into one."""
    layer: Any = getattr(wrapper, "base_layer", None)
    if type(wrapper).__name__ == "LogitsProcessorWithLoRA":
        return [(wrapper.hidden_size, vocab_size)]
    if hasattr(layer, "org_vocab_size"):
        return [(layer.org_vocab_size, layer.embedding_dim)]
    if layer is None or not hasattr(layer, "input_size"):
        return [None] * parts
    outputs = getattr(layer, "output_sizes", None) or [layer.output_size]
    if hasattr(layer, "total_num_kv_heads"):  # its sizes count a replicated head on each device
        key = layer.total_num_kv_heads * layer.head_size
        value = layer.total_num_kv_heads * getattr(layer, "v_head_size", layer.head_size)
        outputs = [layer.total_num_heads * layer.head_size, key, value]
    if parts == 1:
        return [(layer.input_size, sum(outputs))]
    if parts != len(outputs):
        return [None] * parts
    return [(layer.input_size, size) for size in outputs]


def _adaptable_layers(manager: Any) -> dict[str, _Size]:
    """Return the names under which vLLM looks for LoRA weights."""
    layers: dict[str, _Size] = {}
    for name, wrapper in manager.modules.items():
        parts = manager.packed_modules.get(name, [name])
        layers.update(zip(parts, _sizes(wrapper, len(parts), manager.vocab_size), strict=True))
        mixed = getattr(manager, "_enable_mixed_moe_lora_format", False)
        if name.endswith(".experts") and (mixed or name not in manager.packed_modules):
            # PEFT saves stacked experts as two pairs, with the first one under base_layer.
            layers.update({name: None, f"{name}.base_layer": None})
    return layers


def _is_in_media_encoder(manager: Any, name: str) -> bool:
    """Whether the layer exists, but runs only for images or audio."""
    if not manager.supports_mm:
        return False
    if not name.startswith((*manager.mm_mapping.tower_model, *manager.mm_mapping.connector)):
        return False
    parent, _, leaf = name.rpartition(".")
    packed = [whole for whole, parts in manager.packed_modules_mapping.items() if leaf in parts]
    modules = dict(manager.model.named_modules())
    return any(f"{parent}.{candidate}" in modules for candidate in (leaf, *packed))


def _head_wrappers(manager: Any) -> dict[str, Any]:
    return {
        name: wrapper
        for name, wrapper in manager.modules.items()
        if type(wrapper).__name__ == "LogitsProcessorWithLoRA"
    }


def _speculation_breaks_head_lora(runner: Any) -> bool:
    """Before 0.35, runner V2 gives lm_head one adapter index for a request and all its drafts."""
    if runner.speculative_config is None or not hasattr(runner, "lora_state"):
        return False
    return "num_logits" not in inspect.signature(runner.lora_state.make_lora_inputs).parameters


def _unchanged(logits: Any, *_: Any, **__: Any) -> Any:
    return logits


def _without_head_lora(compute: Callable[..., Any], punica: Any) -> Callable[..., Any]:
    @functools.wraps(compute)
    def patched(*arguments: Any, **keywords: Any) -> Any:
        punica.add_lora_logits = _unchanged
        try:
            return compute(*arguments, **keywords)
        finally:
            del punica.add_lora_logits

    return patched


_embed_with_lora = VocabParallelEmbeddingWithLoRA.forward


def _embed_any_shape(self: Any, ids: Any) -> Any:
    """A monkeypatch: look up each token's own adapter, whatever the shape of `ids`.

    vLLM takes the first dimension for the number of tokens. Models on its transformers back end
    pass the shape [1, tokens], so every token would get the first one's adapter weights.
    """
    if ids.ndim == 1:
        return _embed_with_lora(self, ids)
    return _embed_with_lora(self, ids.flatten()).unflatten(0, ids.shape)


# At import, so that it is in place before the model is compiled.
VocabParallelEmbeddingWithLoRA.forward = _embed_any_shape

_activate = LoRAModelManager.activate_adapter


def _activate_and_remap(self: Any, lora_id: int) -> Any:
    """A monkeypatch: map tokens to slots anew once an adapter has taken a slot.

    Loading an adapter evicts one that may be generating, which the next step puts in another slot.
    With the old map, running requests would get each other's weights until the batch changed.
    """
    took_a_slot = _activate(self, lora_id)
    if took_a_slot:
        self._last_mapping = None
    return took_a_slot


if misses_moved_adapters():
    LoRAModelManager.activate_adapter = _activate_and_remap

_users = os.environ.get(USERS_EXTENSION_VARIABLE)
_UsersExtension: Any = resolve_obj_by_qualname(_users) if _users else type("NoExtension", (), {})


class Extension(_UsersExtension):  # type: ignore[misc]
    def slotwise_mend_cpu_runner(self) -> None:
        from slotwise.engines.vllm import cpu_runner

        cpu_runner.mend(self.model_runner)

    def slotwise_contain_nans(self) -> bool:
        """Return whether freed cache blocks are now safe to use again."""
        nan_runner.count_for_each_request(self.model_runner)
        try:
            nan_runner.zero_new_blocks(self.model_runner)
        except AssertionError:  # older releases need all layers' blocks to be of one size
            return False
        return True

    def slotwise_layer_sizes(self, layers: list[str]) -> dict[str, _Size]:
        """Return those of PEFT's layer names that this worker would apply."""
        manager = _manager(self)
        names = {layer: _vllm_name(manager.model, layer) for layer in layers}
        # vLLM's own lookup is asked, with each layer's name standing in for its weights.
        stand_in = LoRAModel(1, 1, {name: layer for layer, name in names.items()})
        found = {}
        adaptable = _adaptable_layers(manager)
        if _speculation_breaks_head_lora(self.model_runner):
            for name in _head_wrappers(manager):
                del adaptable[name]
        for name, size in adaptable.items():
            if layer := manager._get_lora_layer_weights(stand_in, name):
                found[layer] = size
        for layer, name in names.items():
            if layer not in found and _is_in_media_encoder(manager, name):
                found[layer] = None
        return found

    def slotwise_guard_head(self) -> bool:
        """A monkeypatch: keep lm_head's LoRA from rows that it has no adapter index for.

        It is indexed by the rows being sampled. Prompt logprobs and, on some releases, draft
        tokens pass it other rows, so it would apply a neighbour's adapter, or crash. Return
        whether prompt logprobs are now safe.
        """
        runner = self.model_runner
        heads = list(_head_wrappers(_manager(self)).values())
        if not heads:
            return True
        if _speculation_breaks_head_lora(runner):
            heads[0].punica_wrapper.add_lora_logits = _unchanged
            return True
        for owner, method in (
            (getattr(runner, "prompt_logprobs_worker", None), "compute_prompt_logprobs"),  # V2
            (runner, "_get_prompt_logprobs_dict"),  # V1
        ):
            if hasattr(owner, method):
                patched = _without_head_lora(getattr(owner, method), heads[0].punica_wrapper)
                setattr(owner, method, patched)
                return True
        return False

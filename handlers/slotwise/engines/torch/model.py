"""Loads a transformers model, and refuses one that the batch loop would get wrong."""

import contextlib
import inspect
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers

from slotwise.common.errors import LoadError, describe
from slotwise.engines.base import read_generation_config
from slotwise.engines.torch import attention, packing, placement
from slotwise.engines.torch.cache import BatchCache
from slotwise.settings.model import POOLING_TASKS, Settings, TorchOptions

_USE_VLLM = "use the vllm engine"
_PLAIN_LAYERS = {"full_attention", "sliding_attention"}
_DEFAULT_CONTEXT = 2048  # for a model that states no limit, as those with ALiBi do


def _rope_kinds(config: Any) -> dict[str, Any]:
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    variants = [variant for variant in rope.values() if isinstance(variant, dict)] or [rope]
    return {str(variant.get("rope_type", variant.get("type"))): variant for variant in variants}


def context_length(config: Any, asked: int | None) -> int:
    """Check the architecture, and return the longest sequence that it can be given."""
    name = config.model_type
    if config.is_encoder_decoder:
        raise LoadError(f"{name} is an encoder-decoder, which the torch engine cannot batch")
    if odd := set(getattr(config, "layer_types", None) or ()) - _PLAIN_LAYERS:
        raise LoadError(f"the torch engine cannot batch {name}'s {odd.pop()} layers; {_USE_VLLM}")
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
        config, "is_decoder", False
    ):
        raise LoadError(f"{name} is an encoder, which does not generate text; set {POOLING_TASKS}")
    own = getattr(config, "max_position_embeddings", None)
    ropes = _rope_kinds(config)
    # Past this length both switch frequencies by the batch's longest row, for every row.
    steady = own if "dynamic" in ropes else None
    if "longrope" in ropes:
        steady = ropes["longrope"].get("original_max_position_embeddings")
        steady = steady or getattr(config, "original_max_position_embeddings", own)
    length = int(asked or own or _DEFAULT_CONTEXT)
    if steady and length > steady:
        raise LoadError(
            f"{name} has {' and '.join(ropes)} RoPE, with which rows longer than {steady} tokens "
            f"would change their neighbours; set option.max_model_len={steady}, or {_USE_VLLM}"
        )
    if "yarn" in ropes and own:
        yarn = ropes["yarn"]
        own = max(own, yarn.get("factor", 1) * yarn.get("original_max_position_embeddings", own))
    if own and length > own:
        raise LoadError(f"option.max_model_len={length} is above the model's limit of {own}")
    return length


@contextlib.contextmanager
def loading(settings: Settings) -> Iterator[Any]:
    """Yield the arguments that every `from_pretrained` takes, and explain what it raises."""
    try:
        yield {"revision": settings.revision, "trust_remote_code": settings.trust_remote_code}
    except (OSError, ValueError, ImportError) as error:
        raise LoadError(f"the model cannot be loaded (option.model_id): {error}") from error


def load_tokenizer(settings: Settings, options: TorchOptions) -> Any:
    with loading(settings) as source:
        return transformers.AutoTokenizer.from_pretrained(
            options.tokenizer or settings.model, **({} if options.tokenizer else source)
        )


def _model_class(config: Any) -> Any:
    """A family that transformers lists under both keeps its class for text."""
    is_only_for_images = (
        type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    )
    if is_only_for_images and not config.is_encoder_decoder:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


class Model:
    """The two kinds of forward pass: prefill of one prompt, and decode of every row."""

    def __init__(self, settings: Settings, options: TorchOptions) -> None:
        with loading(settings) as source:
            self.config = transformers.AutoConfig.from_pretrained(settings.model, **source)
            self.text_config = self.config.get_text_config()
            self.context_length = context_length(self.text_config, options.max_model_len)
            self.tokenizer = load_tokenizer(settings, options)
            device, arguments = placement.load_arguments(settings, options, self.config)
            self.generation_config = read_generation_config(settings)
            self.module: Any = _model_class(self.config).from_pretrained(
                settings.model,
                **source,
                **arguments,
                # transformers would refuse to load a model for a wrong value in that file.
                generation_config=transformers.GenerationConfig(),
            )
        if "device_map" not in arguments:
            self.module.to(device)
        self.module.eval().requires_grad_(False)
        attention.use(self.module)
        self.device: torch.device = self.module.device
        self._parameters = inspect.signature(self.module.forward).parameters.keys()
        # transformers is renaming this argument, and older releases know only the second name.
        self._cache_argument = "cache" if "cache" in self._parameters else "past_key_values"
        with torch.inference_mode():
            self.vocab_size, self._cache_bytes = self._probe()
            # The probe runs no vision tower, so it could not tell if packing broke one.
            if packing.pack(self.module, self._text_parts()):
                try:
                    self._probe()
                except LoadError:  # this model reads its layers' weights directly
                    packing.unpack(self.module)

    def _text_parts(self) -> list[Any]:
        if self.text_config is self.config:
            return [self.module]
        return [self.module.get_decoder(), self.module.get_output_embeddings()]

    def _forward(self, cache: Any, **inputs: Any) -> torch.Tensor:
        inputs[self._cache_argument] = cache
        for optional in ("position_ids", "logits_to_keep"):
            if optional not in self._parameters:
                inputs.pop(optional, None)
        logits: torch.Tensor = self.module(**inputs, use_cache=True).logits
        return logits

    def prefill(
        self, chunk: Sequence[int] | torch.Tensor, cache: Any, all_logits: bool
    ) -> torch.Tensor:
        """Add tokens or embeddings to a lone row's cache; return all logits, or the last."""
        done = cache.get_seq_length()
        if isinstance(chunk, torch.Tensor):
            inputs = {"inputs_embeds": chunk[None].to(self.device)}
        else:
            inputs = {"input_ids": torch.tensor([chunk], device=self.device)}
        logits = self._forward(
            cache,
            **inputs,
            attention_mask=torch.ones(1, done + len(chunk), dtype=torch.long, device=self.device),
            position_ids=torch.arange(done, done + len(chunk), device=self.device)[None],
            logits_to_keep=0 if all_logits else 1,
        )
        return (logits[0] if all_logits else logits[0, -1:]).float()

    def decode(self, tokens: list[int], batch: BatchCache) -> torch.Tensor:
        """Add each row's last sampled token, which is not in the cache yet."""
        mask, positions = batch.prepare(self.device)
        logits = self._forward(
            batch.cache,
            input_ids=torch.tensor(tokens, device=self.device)[:, None],
            attention_mask=mask.long(),
            position_ids=positions,
        )
        batch.advance()
        return logits[:, -1].float()

    def _probe(self) -> tuple[int, Counter[torch.device]]:
        """Decode a padded row and compare it with the same row alone, to catch the unforeseen.

        Return the vocabulary's size, and the bytes of cache that a token takes on each device.
        """
        name, batch = self.config.model_type, BatchCache()
        try:
            for prompt in ([5, 6, 7, 8, 9, 10, 11][: self.context_length - 1], [12, 13]):
                cache = transformers.DynamicCache()
                self.prefill(prompt, cache, False)
                batch.join(cache)
            size: Counter[torch.device] = Counter()
            for layer in cache.layers:  # it holds the second prompt's two tokens
                size[layer.keys.device] += (layer.keys.nbytes + layer.values.nbytes) // 2
            batched = self.decode([14, 14], batch)[1]
            alone = self.module(torch.tensor([[12, 13, 14]], device=self.device)).logits[0, -1]
        except Exception as error:
            raise LoadError(
                f"the torch engine cannot batch {name} ({describe(error)}); {_USE_VLLM}"
            ) from error
        exact = self.module.dtype == torch.float32 and not hasattr(self.module, "hf_quantizer")
        if not (batched - alone).norm() <= (1e-3 if exact else 0.2) * alone.float().norm():
            raise LoadError(f"{name} gives other results in a padded batch; {_USE_VLLM}")
        return len(batched), size

    def check_devices(self) -> None:
        """Raise if a CUDA fault has spoilt a device's context. Only a restart repairs that."""
        for device in self._cache_bytes:
            if device.type == "cuda":
                torch.cuda.synchronize(device)

    def token_budget(self) -> int:
        return max(placement.cached_tokens_that_fit(self._cache_bytes), self.context_length)

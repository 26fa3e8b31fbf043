"""Loads a transformers model, and refuses one that the batch loop would get wrong."""

import contextlib
import inspect
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers

from slotwise.common.errors import LoadError, describe
from slotwise.engines.base import read_generation_config
from slotwise.engines.torch import attention, packing, placement
from slotwise.engines.torch.blocks import BLOCK, Blocks, Table
from slotwise.engines.torch.cache import PagedCache
from slotwise.engines.torch.transfer import upload
from slotwise.settings.model import POOLING_TASKS, Settings, TorchOptions

_USE_VLLM = "use the vllm engine"
_PLAIN_LAYERS = {"full_attention", "sliding_attention"}
_DEFAULT_CONTEXT = 2048  # for a model that states no limit, as those with ALiBi do
# The tokens of padding that cost about as much as one more call of attention.
_PADDING_ON_CPU, _PADDING_ON_GPU = 256, 8192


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
    """The two kinds of forward pass: prefill of one prompt, and decode of every row.

    If `decodes_prompts` is true, a decode step can also take whole prompts.
    """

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
            self._probe(math.inf)
            # The probe runs no vision tower, so it could not tell if packing broke one.
            if packing.pack(self.module, self._text_parts()) and not self._passes(math.inf):
                packing.unpack(self.module)  # this model reads its layers' weights directly
            self._most_padding: float = math.inf
            self.decodes_prompts = False
            if self._passes(0):  # it hands its keys and values to our attention untouched
                on_cpu = self.device.type == "cpu"
                self._most_padding = _PADDING_ON_CPU if on_cpu else _PADDING_ON_GPU
                self.decodes_prompts = self._passes(0, decoded=2)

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

    def new_cache(self, most_tokens: int | None, rows: int) -> PagedCache:
        """Unless the operator has set a bound, it is what fits the memory and can be in use."""
        usable = rows * (self.context_length + 2 * BLOCK)  # rounded up, and with a block to spare
        fitting = min(placement.cached_tokens_that_fit(self._cache_bytes), usable)
        fitting = max(fitting, self.context_length)
        most_tokens = most_tokens or fitting
        blocks = Blocks(most_tokens, kept_tokens=min(most_tokens, fitting))
        return PagedCache(blocks, self._cache_layers, self._most_padding)

    def _extend(self, cache: PagedCache, plan: Sequence[Any], **inputs: Any) -> torch.Tensor:
        mask, positions = plan
        return self._forward(cache.for_model, **inputs, attention_mask=mask, position_ids=positions)

    def prefill(
        self, cache: PagedCache, table: Table, chunk: list[int] | torch.Tensor, all_logits: bool
    ) -> torch.Tensor:
        """Add tokens or embeddings to one row; return all logits, or the last."""
        if isinstance(chunk, torch.Tensor):
            inputs = {"inputs_embeds": chunk[None].to(self.device)}
        else:
            inputs = {"input_ids": upload([chunk], self.device)}
        plan = cache.prepare_alone(table, len(chunk), self.device)
        logits = self._extend(cache, plan, **inputs, logits_to_keep=0 if all_logits else 1)
        table.length += len(chunk)
        return (logits[0] if all_logits else logits[0, -1:]).float()

    def decode(
        self, cache: PagedCache, tables: Sequence[Table], tokens: list[list[int]]
    ) -> torch.Tensor:
        """Add tokens to rows in the order that `prepare` needs. Return each row's last logits."""
        counts = [len(new) for new in tokens]
        input_ids = upload([token for new in tokens for token in new], self.device)[:, None]
        with self._scoring_last_tokens(counts):
            plan = cache.prepare(tables, counts, self.device)
            logits = self._extend(cache, plan, input_ids=input_ids)
        for table, count in zip(tables, counts, strict=True):
            table.length += count
        return logits[:, -1].float()

    @contextlib.contextmanager
    def _scoring_last_tokens(self, counts: list[int]) -> Iterator[None]:
        """Keep a prompt's other tokens from the head, which is the largest layer."""
        if max(counts) == 1:
            yield
            return
        last = upload(list(itertools.accumulate(counts)), self.device) - 1
        head = self.module.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, inputs: inputs[0][last.to(inputs[0].device)]):
            yield

    def _run_alone(self, tokens: list[int]) -> torch.Tensor:
        """Return the last logits from transformers' own cache, and note that cache's size."""
        own = transformers.DynamicCache()
        logits = self._forward(own, input_ids=upload([tokens], self.device))[0, -1].float()
        self.vocab_size, self._cache_layers = len(logits), len(own.layers)
        self._cache_bytes: Counter[torch.device] = Counter()  # for one token
        for layer in own.layers:
            size = layer.keys.nbytes + layer.values.nbytes
            self._cache_bytes[layer.keys.device] += size // len(tokens)
        return logits

    def _probe(self, most_padding: float, decoded: int = 1) -> None:
        """Decode a row's last tokens beside a longer row, and compare with the same row alone."""
        name, blocks, short = self.config.model_type, Blocks(64, 64), [12, 13, 14]
        try:
            alone = self._run_alone(short)
            cache = PagedCache(blocks, self._cache_layers, most_padding)
            tables = [blocks.open([], BLOCK), blocks.open([], BLOCK)]
            self.prefill(cache, tables[0], [5, 6, 7, 8, 9, 10, 11], False)
            self.prefill(cache, tables[1], short[:-decoded], False)
            _, batched = self.decode(cache, tables, [[14], short[-decoded:]])
        except Exception as error:
            raise LoadError(
                f"the torch engine cannot batch {name} ({describe(error)}); {_USE_VLLM}"
            ) from error
        exact = self.module.dtype == torch.float32 and not hasattr(self.module, "hf_quantizer")
        if not (batched - alone).norm() <= (1e-3 if exact else 0.2) * alone.norm():
            raise LoadError(f"{name} gives other results in a padded batch; {_USE_VLLM}")

    def _passes(self, most_padding: float, decoded: int = 1) -> bool:
        try:
            self._probe(most_padding, decoded)
        except LoadError:
            return False
        return True

    def check_devices(self) -> None:
        """Raise if a CUDA fault has spoilt a device's context. Only a restart repairs that."""
        for device in self._cache_bytes:
            if device.type == "cuda":
                torch.cuda.synchronize(device)

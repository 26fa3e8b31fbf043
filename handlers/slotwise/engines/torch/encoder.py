"""Loads a transformers model that embeds or classifies, and runs a padded batch through it."""

import inspect
from collections import abc
from typing import Any

import torch
import transformers

from slotwise.common.errors import LoadError, describe
from slotwise.engines.base import model_file
from slotwise.engines.sentence_files import SentenceFiles, pooling_info, read_json
from slotwise.engines.torch import packing, placement
from slotwise.engines.torch.model import context_length, load_tokenizer, loading
from slotwise.settings.model import Settings, TorchOptions

_MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
_USUAL_TOKENS = 512  # in one batch

Row = tuple[list[int], list[int] | None]  # token ids and type ids


def _pooled(mode: str, states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Reduce each row's hidden states to one. The padding is on the right."""
    lengths = mask.sum(1)
    if mode == "cls":
        return states[:, 0]
    if mode == "lasttoken":
        return states[torch.arange(len(states)), lengths - 1]
    if mode == "max":
        return states.masked_fill(mask[..., None] == 0, float("-inf")).amax(1)
    weights = (mask.cumsum(1) * mask if mode == "weightedmean" else mask).to(states.dtype)
    total = torch.bmm(weights[:, None], states)[:, 0]
    count = weights.sum(1, keepdim=True)
    return total / (count.sqrt() if mode == "mean_sqrt_len_tokens" else count)


def _dense(settings: Settings, folder: str) -> list[torch.nn.Module]:
    from safetensors.torch import load_file

    config = read_json(settings, f"{folder}/config.json")
    if file := model_file(settings, f"{folder}/model.safetensors"):
        weights = load_file(file)
    elif file := model_file(settings, f"{folder}/pytorch_model.bin"):
        weights = torch.load(file, "cpu", weights_only=True)
    else:
        raise LoadError(f"the model's {folder} has no weights")
    linear = torch.nn.Linear(
        config["in_features"], config["out_features"], config.get("bias", True)
    )
    linear.load_state_dict({name.removeprefix("linear."): value for name, value in weights.items()})
    activation = config.get("activation_function", "Tanh").rpartition(".")[2]
    return [linear, getattr(torch.nn, activation)()]


class Encoder:
    def __init__(self, settings: Settings, options: TorchOptions, files: SentenceFiles) -> None:
        self._embeds = settings.task == "embed"
        with loading(settings) as source:
            self.config = config = transformers.AutoConfig.from_pretrained(settings.model, **source)
            if config.is_encoder_decoder:
                raise LoadError(
                    f"{config.model_type} is an encoder-decoder, which is not supported"
                )
            self.pooling = pooling_info(settings, files, config)
            self.tokenizer = load_tokenizer(settings, options)
            device, arguments = placement.load_arguments(settings, options, config)
            self.module = self._load(settings, {**source, **arguments})
        if "device_map" not in arguments:
            self.module.to(device)
        self.module.eval().requires_grad_(False)
        self.device: torch.device = self.module.device
        self._is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        self.context_length = self._context_length(options.max_model_len, files)
        # Without the files, the defaults are vLLM's.
        self._modes = files.modes or ["cls" if self._is_encoder else "lasttoken"]
        if unknown := set(self._modes) - set(_MODES):
            raise LoadError(f"the model's pooling mode {unknown.pop()} is not supported")
        layers = [layer for folder in files.dense_folders for layer in _dense(settings, folder)]
        self._dense = torch.nn.Sequential(*layers).to(self.device)
        self._takes_types = "token_type_ids" in inspect.signature(self.module.forward).parameters
        if getattr(config, "pad_token_id", None) is None:  # a decoder's head looks for the padding
            self.module.config.pad_token_id = self.tokenizer.pad_token_id
        self._pad = self.module.config.pad_token_id
        self.pads = self._embeds or self._pad is not None
        with torch.inference_mode():
            self._probe()
            if packing.pack(self.module, [self.module], _USUAL_TOKENS):
                try:
                    self._probe()
                except LoadError:  # this model reads its layers' weights directly
                    packing.unpack(self.module)

    def _load(self, settings: Settings, arguments: Any) -> Any:
        auto = (
            transformers.AutoModel
            if self._embeds
            else transformers.AutoModelForSequenceClassification
        )
        module, report = auto.from_pretrained(settings.model, **arguments, output_loading_info=True)
        # transformers makes up missing weights. An embedding does not go through BERT's pooler.
        missing = sorted(k for k in report["missing_keys"] if not (self._embeds and "pooler" in k))
        if missing:
            raise LoadError(f"the model has no weights for {missing[0]}; check option.task")
        return module

    def _context_length(self, asked: int | None, files: SentenceFiles) -> int:
        usual = files.max_length or self.tokenizer.model_max_length
        own = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        if not self._is_encoder:
            return context_length(self.config.get_text_config(), asked or min(usual, own or 2048))
        # RoBERTa numbers its positions from just after the padding's.
        embeddings = getattr(self.module.base_model, "embeddings", None)
        padding = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
        most = (own or usual) - (0 if padding is None else padding + 1)
        if asked and asked > most:
            raise LoadError(f"option.max_model_len={asked} is above the model's limit of {most}")
        return int(asked or min(usual, most))

    def run(self, rows: abc.Sequence[Row]) -> torch.Tensor:
        width = max(len(ids) for ids, _ in rows)

        def padded(lists: list[list[int]], pad: int) -> torch.Tensor:
            return torch.tensor([[*row, *[pad] * (width - len(row))] for row in lists]).to(
                self.device
            )

        mask = padded([[1] * len(ids) for ids, _ in rows], 0)
        inputs = {"input_ids": padded([ids for ids, _ in rows], self._pad or 0)}
        if self._takes_types and any(types for _, types in rows):
            inputs["token_type_ids"] = padded([types or [] for _, types in rows], 0)
        extra = {} if self._is_encoder else {"use_cache": False}
        output = self.module(**inputs, attention_mask=mask, **extra)
        if not self._embeds:
            return torch.as_tensor(output.logits.float().cpu())
        states = output.last_hidden_state.float()
        pooled = torch.cat([_pooled(mode, states, mask) for mode in self._modes], 1)
        return torch.as_tensor(self._dense(pooled).cpu())

    def _probe(self) -> None:
        """Compare a padded row with the same row alone. If they differ, rows are never padded."""
        short: Row = ([12, 13, 14], None)
        try:
            alone = self.run([short])[0]
            if self.pads:
                padded = self.run([(list(range(5, 12)), None), short])[1]
                rounding = 1e-3 if self.module.dtype == torch.float32 else 0.2
                self.pads = bool((padded - alone).norm() <= rounding * alone.norm() + 1e-5)
        except Exception as error:
            name = self.config.model_type
            raise LoadError(f"the torch engine cannot run {name} ({describe(error)})") from error

"""Loads a transformers model that embeds or classifies, and runs a padded batch through it."""

import inspect
import itertools
from collections import abc
from typing import Any, NamedTuple

import torch
import transformers

from slotwise.common.errors import LoadError, describe
from slotwise.engines.sentence import head, info
from slotwise.engines.sentence.files import SentenceFiles, own_folder
from slotwise.engines.torch import packing, placement
from slotwise.engines.torch.model import context_length, load_tokenizer, loading
from slotwise.settings.model import Settings, TorchOptions

_USUAL_TOKENS = 512  # in one batch


class Row(NamedTuple):
    """The fields mean what they do in a Sequence."""

    token_ids: list[int]
    type_ids: list[int] | None = None
    pool_from: int = 0


class Encoder:
    def __init__(self, settings: Settings, options: TorchOptions, files: SentenceFiles) -> None:
        # cuDNN's attention plans anew for each shape, and the batches keep changing shape.
        torch.backends.cuda.enable_cudnn_sdp(False)
        self._embeds = settings.task == "embed"
        with loading(settings) as source:
            self.config = config = transformers.AutoConfig.from_pretrained(settings.model, **source)
            if config.is_encoder_decoder:
                raise LoadError(
                    f"{config.model_type} is an encoder-decoder, which is not supported"
                )
            if folder := own_folder(settings):
                options = options.model_copy(update={"tokenizer": options.tokenizer or str(folder)})
            self.tokenizer = load_tokenizer(settings, options)
            info.apply_lower_case(files, self.tokenizer)
            self.pooling = info.pooling_info(settings, files, config, self.tokenizer)
            self._score = info.logit_score(settings, files, config, self.tokenizer)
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
        self._layers = head.load_layers(files.layers).to(self.device)
        self._takes_types = "token_type_ids" in inspect.signature(self.module.forward).parameters
        self._pad: int | None = getattr(config.get_text_config(), "pad_token_id", None)
        self.pads = True
        with torch.inference_mode():
            self._probe()
            if packing.pack(self.module, [self.module], _USUAL_TOKENS):
                try:
                    self._probe()
                except LoadError:  # this model reads its layers' weights directly
                    packing.unpack(self.module)

    def _load(self, settings: Settings, arguments: Any) -> Any:
        if self._embeds:
            auto = transformers.AutoModel
        elif self._score:
            auto = transformers.AutoModelForCausalLM
        else:
            auto = transformers.AutoModelForSequenceClassification
        module, report = auto.from_pretrained(settings.model, **arguments, output_loading_info=True)
        # transformers makes up missing weights. An embedding does not go through BERT's pooler.
        missing = sorted(k for k in report["missing_keys"] if not (self._embeds and "pooler" in k))
        if missing:
            raise LoadError(f"the model has no weights for {missing[0]}; check option.task")
        return module

    def _context_length(self, asked: int | None, files: SentenceFiles) -> int:
        usual = info.usual_length(files, self.tokenizer)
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

    def _padding(self, rows: abc.Sequence[Row]) -> int:
        """A decoder's classifier reads each row's last token that is not the config's padding.

        If the config names none, it reads the very last. So pad with an id that ends no row.
        """
        if self._pad is not None:
            return self._pad
        last = {row.token_ids[-1] for row in rows}
        pad = next(token for token in itertools.count() if token not in last)
        self.module.config.pad_token_id = self.module.config.get_text_config().pad_token_id = pad
        return pad

    def _logit_scores(self, inputs: dict[str, Any]) -> torch.Tensor:
        """Only each row's last state reaches lm_head. The logits of all would take gigabytes."""
        assert self._score
        last = inputs["attention_mask"].sum(1) - 1

        def keep_last(_: torch.nn.Module, arguments: tuple[torch.Tensor]) -> torch.Tensor:
            states = arguments[0]
            return states[torch.arange(len(states)), last.to(states.device)][:, None]

        with self.module.get_output_embeddings().register_forward_pre_hook(keep_last):
            logits: torch.Tensor = self.module(**inputs).logits[:, 0].float()
        scores = logits[:, self._score.true_token_id]
        if self._score.false_token_id is not None:
            scores = scores - logits[:, self._score.false_token_id]
        return scores[:, None]

    def run(self, rows: abc.Sequence[Row]) -> torch.Tensor:
        width = max(len(row.token_ids) for row in rows)

        def padded(lists: list[list[int]], pad: int) -> torch.Tensor:
            return torch.tensor([[*row, *[pad] * (width - len(row))] for row in lists]).to(
                self.device
            )

        mask = padded([[1] * len(row.token_ids) for row in rows], 0)
        inputs: dict[str, Any] = {
            "input_ids": padded([row.token_ids for row in rows], self._padding(rows)),
            "attention_mask": mask,
        }
        if self._takes_types and any(row.type_ids for row in rows):
            inputs["token_type_ids"] = padded([row.type_ids or [] for row in rows], 0)
        if not self._is_encoder:
            inputs["use_cache"] = False
        if self._score:
            return self._logit_scores(inputs).cpu()
        output = self.module(**inputs)
        if not self._embeds:
            return torch.as_tensor(output.logits.float().cpu())
        if any(row.pool_from for row in rows):
            mask = mask - padded([[1] * row.pool_from for row in rows], 0)
        states = output.last_hidden_state.float().to(self.device)
        return torch.as_tensor(self._layers(head.pool(self._modes, states, mask)).cpu())

    def _probe(self) -> None:
        """Compare a padded row with the same row alone. If they differ, rows are never padded."""
        short = Row([12, 13, 14])
        try:
            alone = self.run([short])[0]
            if self.pads:
                padded = self.run([Row(list(range(5, 12))), short])[1]
                rounding = 1e-3 if self.module.dtype == torch.float32 else 0.2
                self.pads = bool((padded - alone).norm() <= rounding * alone.norm() + 1e-5)
        except Exception as error:
            name = self.config.model_type
            raise LoadError(f"the torch engine cannot run {name} ({describe(error)})") from error

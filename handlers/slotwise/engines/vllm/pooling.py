"""Embeddings and scores on vLLM.

What vLLM makes of sentence-transformers' files differs between its releases. So it is told which
pooling to use and is kept from seeing the layers after it, which are applied here.
"""

import asyncio
import atexit
import dataclasses
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import vllm
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoTokenizer

from slotwise.common.errors import LoadError, describe
from slotwise.common.types import Json
from slotwise.engines.base import model_file
from slotwise.engines.sentence import head, info
from slotwise.engines.sentence.files import MODULES, SentenceFiles, own_folder, read_sentence_files
from slotwise.engines.vllm import compat
from slotwise.protocol.engine import Adapter, EngineInfo, Sequence
from slotwise.settings.model import Settings

_POOLING_TYPES = {"cls": "CLS", "mean": "MEAN", "lasttoken": "LAST"}
# vLLM scores by rows of lm_head alone. These model types do not scale or cap their logits after it.
_PLAIN_LOGITS = ("gemma", "llama", "mistral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")
_OTHER_RUNTIMES = ["onnx/*", "openvino/*", "*.onnx", "*.h5", "*.msgpack", "*.ot", "*.gguf"]


def _json_option(settings: Settings, name: str) -> Json:
    try:
        return dict(json.loads(settings.engine_args.get(name, "{}")))
    except (TypeError, ValueError):
        raise LoadError(f"option.{name} must be a JSON object") from None


def _without_modules(settings: Settings) -> str:
    """Return a folder of links to all the model's files but modules.json. It is deleted at exit."""
    source = Path(settings.model)
    if not source.is_dir():
        unused = _OTHER_RUNTIMES + (["*.bin"] if model_file(settings, "model.safetensors") else [])
        source = Path(
            snapshot_download(settings.model, revision=settings.revision, ignore_patterns=unused)
        )
    folder = Path(tempfile.mkdtemp(prefix="slotwise-model-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for item in source.absolute().iterdir():
        if item.name != MODULES:
            (folder / item.name).symlink_to(item)
    return str(folder)


def _embedding_arguments(settings: Settings, files: SentenceFiles) -> Json:
    pooler = _json_option(settings, "pooler_config")
    if files.modes and not pooler.keys() & {"pooling_type", "seq_pooling_type"}:
        pooling_type = _POOLING_TYPES.get(files.modes[0]) if len(files.modes) == 1 else None
        skips_prompt = not files.include_prompt and any(files.model.prompts.values())
        if pooling_type and (pooling_type == "LAST" or not skips_prompt):
            pooler["seq_pooling_type"] = pooling_type
        else:  # vLLM returns every token's state, for `Pooler` to reduce
            pooler.update(task="token_embed", tok_pooling_type="ALL")
    values = {"pooler_config": json.dumps(pooler)} if pooler else {}
    if files.layers or own_folder(settings):  # in which case the base may have other layers
        values["model"] = _without_modules(settings)
    return values


def _scoring_arguments(settings: Settings, files: SentenceFiles) -> Json:
    """Have vLLM turn a language model that reranks into a classifier."""
    overrides = _json_option(settings, "hf_overrides")
    if "classifier_from_token" in overrides:
        return {}
    source = {"revision": settings.revision, "trust_remote_code": settings.trust_remote_code}
    try:
        config = AutoConfig.from_pretrained(settings.model, **source)
        tokenizer = AutoTokenizer.from_pretrained(
            settings.engine_args.get("tokenizer", settings.model), **source
        )
    except (OSError, ValueError) as error:
        raise LoadError(f"the model cannot be loaded (option.model_id): {error}") from error
    score = info.logit_score(settings, files, config, tokenizer)
    if not score:
        return {}
    if config.model_type not in _PLAIN_LOGITS:
        raise LoadError(
            f"vLLM cannot rerank by the logits of {config.model_type} (LogitScore); "
            "use the torch engine"
        )
    ids = [token for token in (score.false_token_id, score.true_token_id) if token is not None]
    overrides.update(
        classifier_from_token=tokenizer.convert_ids_to_tokens(ids),
        method="from_2_way_softmax" if len(ids) == 2 else "no_post_processing",
    )
    return {"hf_overrides": json.dumps(overrides)}


def arguments(settings: Settings) -> Json:
    """These take the place of the operator's values, which they include."""
    files, embeds = read_sentence_files(settings), settings.task == "embed"
    return {
        "runner": settings.engine_args.get("runner", "pooling"),
        "convert": settings.engine_args.get("convert", "embed" if embeds else "classify"),
        **(_embedding_arguments if embeds else _scoring_arguments)(settings, files),
    }


class Pooler:
    """Prepares each sequence for vLLM, and finishes the vector that it returns."""

    def __init__(self, settings: Settings, config: Any) -> None:
        """`config` is vLLM's ModelConfig."""
        self._settings = settings
        self._files = files = read_sentence_files(settings)
        # A tokenizer of its own, because admission sets the side from which it truncates.
        self._tokenizer = AutoTokenizer.from_pretrained(
            own_folder(settings) or config.tokenizer,
            revision=config.tokenizer_revision,
            trust_remote_code=settings.trust_remote_code,
        )
        info.apply_lower_case(files, self._tokenizer)
        self._info = info.pooling_info(settings, files, config.hf_config, self._tokenizer)
        self._layers = head.load_layers(files.layers)
        self._skipped_pad: int | None = None
        if settings.task != "embed":
            self._task = "classify"
            by_logit = hasattr(config.hf_config, "classifier_from_token")
            if config.attn_type == "decoder" and not by_logit:
                self._skipped_pad = getattr(config.hf_text_config, "pad_token_id", None)
        elif files.modes and getattr(config.pooler_config, "task", None) == "token_embed":
            self._task = "token_embed"
        else:
            self._task = "embed"
        if files.layers:
            try:
                self._finish(torch.ones(1, config.get_hidden_size()), 0)
            except RuntimeError as error:
                raise LoadError(f"the model's {MODULES} does not run: {describe(error)}") from None

    def amended(self, engine: EngineInfo) -> EngineInfo:
        """Correct what the engine says of itself, which describes a model that generates."""
        length = engine.context_length
        if "max_model_len" not in self._settings.engine_args:
            length = min(length, info.usual_length(self._files, self._tokenizer))
        return dataclasses.replace(
            engine, pooling=self._info, tokenizer=self._tokenizer, context_length=length
        )

    def vet_adapter(self, adapter: Adapter) -> None:
        info.vet_adapter(self._settings, self._info, adapter)

    async def check_task(self, llm: Any) -> None:
        if compat.version() < (0, 28) and compat.uses_gpu_runner(llm.vllm_config):
            raise LoadError(
                "before vLLM 0.28, model runner V2 returns the last token's state whatever the "
                "model's pooling is; unset VLLM_USE_V2_MODEL_RUNNER"
            )
        if self._task not in await llm.get_supported_tasks():
            raise LoadError(
                f"vLLM cannot run this model's task, {self._task}; "
                "check option.task, or use the torch engine"
            )

    def prepare(self, sequence: Sequence) -> tuple[Sequence, Any]:
        """Return the sequence as vLLM should get it, and its PoolingParams."""
        # transformers classifies a decoder's last token that is not padding, and vLLM its last.
        ids, end = sequence.token_ids, len(sequence.token_ids)
        while end > 1 and ids[end - 1] == self._skipped_pad:
            end -= 1
        if end < len(ids):
            sequence = dataclasses.replace(sequence, token_ids=ids[:end])
        extra = compat.pair_arguments(sequence.type_ids) if sequence.type_ids else None
        params = vllm.PoolingParams(task=self._task, use_activation=False, extra_kwargs=extra)
        return sequence, params

    def _finish(self, output: torch.Tensor, pool_from: int) -> np.ndarray:
        output = output.float()
        if self._task == "token_embed":
            mask = (torch.arange(len(output)) >= pool_from).long()
            output = head.pool(self._files.modes, output[None], mask[None])
        return np.asarray(self._layers(output.reshape(1, -1))[0].numpy())

    async def finish(self, output: torch.Tensor, sequence: Sequence) -> np.ndarray:
        if self._task == "token_embed" or self._files.layers:  # too slow for the event loop
            return await asyncio.to_thread(self._finish, output, sequence.pool_from)
        return np.asarray(output.float().numpy()).reshape(-1)

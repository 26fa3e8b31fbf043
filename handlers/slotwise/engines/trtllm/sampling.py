"""Maps requests to TensorRT-LLM's SamplingParams, and knows what each sampler would ignore."""

import re
import typing
from typing import Any

import torch
from tensorrt_llm import SamplingParams
from tensorrt_llm.llmapi import GuidedDecodingParams

from slotwise.core.checks import Check, from_annotation
from slotwise.core.errors import RequestError
from slotwise.core.options import CORE_NAMES, FEATURES
from slotwise.core.types import Guide, Json, Request
from slotwise.engines.trtllm.arguments import version

_OWNED = """end_id pad_id bad embedding_bias logits_processor apply_batched_logits_processor
    return_context_logits return_generation_logits exclude_input_from_output return_encoder_output
    return_perf_metrics additional_model_outputs lookahead_config guided_decoding"""
_TORCH_SAMPLER_IGNORES = """seed repetition_penalty presence_penalty frequency_penalty min_p
    prompt_ignore_length no_repeat_ngram_size bad_words bad_token_ids top_p_min top_p_decay
    top_p_reset_ids"""


def uses_torch_sampler(backend: str, arguments: Json) -> bool:
    chosen = (
        arguments.get("enable_trtllm_sampler") or arguments.get("sampler_type") == "TRTLLMSampler"
    )
    return backend == "pytorch" and not chosen


def honoured(backend: str, arguments: Json) -> tuple[dict[str, Check | None], dict[str, str]]:
    """Return the options that work on this engine, and the reasons for those that would not."""
    refusals = dict.fromkeys(_OWNED.split(), "it is not the caller's to set")
    refusals["priority"] = "TensorRT-LLM has no request priorities"
    refusals["prompt_embeds"] = "TensorRT-LLM takes no embeddings as a prompt"
    if uses_torch_sampler(backend, arguments):
        fix = "enable_trtllm_sampler=true" if version() < (1, 1) else "sampler_type=TRTLLMSampler"
        why = f"TensorRT-LLM's default sampler ignores it; set option.{fix}"
        refusals.update(dict.fromkeys(_TORCH_SAMPLER_IGNORES.split(), why))
    if not arguments.get("guided_decoding_backend"):
        refusals["structured_outputs"] = "set option.guided_decoding_backend=xgrammar"
    if version() < (1, 1):
        refusals["cache_salt"] = "it needs TensorRT-LLM 1.1"
    if backend == "pytorch" and version() < (1, 2):
        refusals["prompt_logprobs"] = "it needs TensorRT-LLM 1.2"
    elif backend != "pytorch" and not getattr(
        arguments.get("build_config"), "gather_context_logits", 0
    ):
        refusals["prompt_logprobs"] = 'set option.build_config={"gather_context_logits": true}'
    options: dict[str, Check | None] = dict.fromkeys(
        ("logit_bias", "bad_words", "cache_salt", "prompt_logprobs", "structured_outputs")
    )
    for name, annotation in typing.get_type_hints(SamplingParams).items():
        if not (name.startswith("_") or name in CORE_NAMES or name in FEATURES or name in refusals):
            options[name] = from_annotation(annotation)
    return {name: check for name, check in options.items() if name not in refusals}, refusals


def _guided(guide: Guide) -> Any:
    if guide.options:
        raise RequestError(
            f"{next(iter(guide.options))} is refused: TensorRT-LLM does not support it",
            param=guide.source,
        )
    if guide.kind == "choice":
        escaped = (re.sub(r"[][\\^$.|?*+(){}]", r"\\\g<0>", choice) for choice in guide.value)
        return GuidedDecodingParams(regex=f"({'|'.join(escaped)})")
    return GuidedDecodingParams(**{guide.kind: guide.value})


def sampling_params(request: Request, vocab_size: int, logprobs: int | None) -> Any:
    """Build a fresh object: TensorRT-LLM writes into it, and into its lists."""
    options: Json = {k: list(v) if isinstance(v, list) else v for k, v in request.options.items()}
    if any(token >= vocab_size or token < 0 for token in options.get("bad_token_ids", ())):
        raise RequestError(f"bad_token_ids must be below {vocab_size}", param="bad_token_ids")
    if bias := options.pop("logit_bias", None):
        options["embedding_bias"] = torch.zeros(vocab_size, dtype=torch.float32)
        options["embedding_bias"][list(bias)] = torch.tensor(list(bias.values()))
    if words := options.pop("bad_words", None):
        options["bad"] = [space + word.lstrip() for word in words for space in ("", " ")]
    if request.temperature:
        # Before 1.2, a temperature alone counts as greedy.
        options.update(temperature=request.temperature, top_p=options.get("top_p", 1.0))
        options["top_k"] = options.get("top_k") or None
    else:
        options.update(top_k=1, top_p=None)
    rivals = request.prompt_logprobs
    return SamplingParams(
        **options,
        max_tokens=request.max_tokens,
        seed=request.seed,
        logprobs=logprobs,
        prompt_logprobs=None if rivals is None else max(rivals, 1),  # 0 would mean none
        guided_decoding=_guided(request.guide) if request.guide else None,
        include_stop_str_in_output=True,  # or it cuts a stop token out of the ids
        detokenize=False,
    )

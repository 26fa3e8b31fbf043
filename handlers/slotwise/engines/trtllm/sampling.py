"""Maps requests to TensorRT-LLM's SamplingParams, and refuses what it would get wrong."""

import re
import secrets
import typing
from typing import Any

import torch
from tensorrt_llm import SamplingParams
from tensorrt_llm.llmapi import GuidedDecodingParams

from slotwise.admission.options import may_pass_through
from slotwise.common.checks import Check, from_annotation, integer, number
from slotwise.common.errors import RequestError
from slotwise.common.types import Json
from slotwise.engines.trtllm.compat import Profile
from slotwise.engines.trtllm.reservations import Part
from slotwise.protocol.engine import Sequence
from slotwise.protocol.jobs import Constraint

_OWNED = """end_id pad_id bad embedding_bias logits_processor apply_batched_logits_processor
    return_context_logits return_generation_logits exclude_input_from_output return_encoder_output
    return_perf_metrics additional_model_outputs lookahead_config guided_decoding logprobs_mode
    logprobs_simple_format prompt_logprobs_simple_format return_routed_experts
    thinking_token_budget"""
# The C++ sampler asserts its ranges inside the executor's loop, where a failure stops the engine.
_RANGES = {
    "top_p_min": number(1e-9, 1),
    "top_p_decay": number(1e-9, 1),
    "top_p_reset_ids": integer(0, 2**31 - 1),
    "prompt_ignore_length": integer(0, 2**31 - 1),
}
# These never change which token has the highest logit.
_KEEP_THE_BEST_TOKEN = ("top_p", "top_k", "min_p", "ignore_eos", "stop_token_ids")
_BANNED = -1e9
_OUTPUT_PENALTIES = ("presence_penalty", "frequency_penalty")


def honoured(profile: Profile, arguments: Json) -> tuple[dict[str, Check | None], dict[str, str]]:
    """Return the options that work on this engine, and the reasons for those that would not."""
    refusals = dict.fromkeys(_OWNED.split(), "it is not the caller's to set")
    refusals["prompt_embeds"] = "TensorRT-LLM takes no embeddings as a prompt"
    if not arguments.get("guided_decoding_backend"):
        refusals["structured_outputs"] = "set option.guided_decoding_backend=xgrammar"
    annotations = typing.get_type_hints(SamplingParams)
    refusals.update(profile.refusals)
    if "prompt_ignore_length" not in annotations:
        reason = "this TensorRT-LLM would count the prompt's tokens too; it needs a newer release"
        refusals.update(dict.fromkeys(_OUTPUT_PENALTIES, reason))
    options: dict[str, Check | None] = dict.fromkeys(
        ("logit_bias", "bad_words", "cache_salt", "prompt_logprobs", "structured_outputs")
    )
    for name, annotation in annotations.items():
        if may_pass_through(name) and name not in refusals:
            options[name] = _RANGES.get(name) or from_annotation(annotation)
    return {name: check for name, check in options.items() if name not in refusals}, refusals


def _is_greedy(sequence: Sequence) -> bool:
    return not sequence.sampling.temperature or sequence.sampling.top_k == 1


def _samples_the_best_token(sequence: Sequence) -> bool:
    if sequence.constraint or not _is_greedy(sequence):
        return False
    requested = sequence.sampling.requested()
    return all(name in _KEEP_THE_BEST_TOKEN for name, value in requested.items() if value)


def check(sequence: Sequence, profile: Profile) -> None:
    """Refuse what this sampler gets wrong for some values only."""
    if profile.greedy_only and not _is_greedy(sequence):
        raise RequestError(f"temperature is refused: {profile.greedy_only}", param="temperature")
    if profile.no_top_logprobs and sequence.logprobs:
        own_score_is_enough = sequence.logprobs == 1 and _samples_the_best_token(sequence)
        if not (profile.sampler == "TRTLLMSampler" and own_score_is_enough):
            raise RequestError(
                f"logprobs is refused: {profile.no_top_logprobs}",
                param="logprobs",
            )


def _guided(constraint: Constraint) -> Any:
    if constraint.options:
        raise RequestError(
            f"{next(iter(constraint.options))} is refused: TensorRT-LLM does not support it",
            param=constraint.source,
        )
    if constraint.kind == "choice":
        escaped = (re.sub(r"[][\\^$.|?*+(){}]", r"\\\g<0>", choice) for choice in constraint.value)
        return GuidedDecodingParams(regex=f"({'|'.join(escaped)})")
    return GuidedDecodingParams(**{constraint.kind: constraint.value})


def _seed(sequence: Sequence) -> int | None:
    if sequence.sampling.seed is not None:
        return sequence.sampling.seed
    if sequence.sampling.temperature:
        return secrets.randbits(63)  # without one, the C++ sampler starts every request at seed 0
    return None


def prefill_params() -> Any:
    """Ask for the prompt's logits, and for as little else as possible."""
    return SamplingParams(max_tokens=1, top_k=1, return_context_logits=True, detokenize=False)


def sampling_params(sequence: Sequence, part: Part, vocab_size: int, logprobs: int | None) -> Any:
    """Build a fresh object: TensorRT-LLM writes into it, and into its lists."""
    options: Json = sequence.sampling.requested()
    if any(token >= vocab_size or token < 0 for token in options.get("bad_token_ids", ())):
        raise RequestError(f"bad_token_ids must be below {vocab_size}", param="bad_token_ids")
    options["min_tokens"] = part.min_tokens
    if any(options.get(name) for name in _OUTPUT_PENALTIES):
        # Only the output counts, and that includes the earlier parts' output in a part's prompt.
        options.setdefault(
            "prompt_ignore_length", len(sequence.token_ids) - sequence.resumed_tokens
        )
    if bias := {**options.pop("logit_bias", {}), **dict.fromkeys(part.banned, _BANNED)}:
        options["embedding_bias"] = torch.zeros(vocab_size, dtype=torch.float32)
        options["embedding_bias"][list(bias)] = torch.tensor(list(bias.values()))
    if words := options.pop("bad_words", None):
        options["bad"] = [space + word.lstrip() for word in words for space in ("", " ")]
    if sequence.sampling.temperature:
        # Before 1.2, a temperature alone counts as greedy.
        options.update(temperature=sequence.sampling.temperature, top_p=options.get("top_p", 1.0))
        options["top_k"] = options.get("top_k") or None
    else:
        options.update(top_k=1, top_p=None)
    return SamplingParams(
        **options,
        max_tokens=part.max_tokens,
        seed=_seed(sequence),
        logprobs=logprobs,
        guided_decoding=_guided(sequence.constraint) if sequence.constraint else None,
        include_stop_str_in_output=True,  # or it cuts a stop token out of the ids
        detokenize=False,
    )

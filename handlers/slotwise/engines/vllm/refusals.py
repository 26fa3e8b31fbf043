"""Refuses, before it is queued, a sequence that vLLM would refuse or would answer wrongly."""

from typing import Any

from slotwise.adapters.checkpoint import is_head
from slotwise.common.errors import RequestError, show
from slotwise.engines.base import to_torch
from slotwise.engines.vllm import compat, sampling
from slotwise.protocol.engine import Sequence


def as_refusal(error: Exception, sequence: Sequence) -> RequestError | None:
    """Its validation error stopped being a ValueError between releases."""
    kinds = {kind.__name__ for kind in type(error).__mro__}
    if not kinds & {"ValueError", "TypeError", "VLLMClientError"}:
        return None
    param = sequence.constraint.source if sequence.constraint else None
    param = getattr(error, "parameter", None) or param
    message = f"vLLM refuses {param or 'the sequence'}: {compat.reason(error)}"
    return RequestError(message, param=param)


def check(llm: Any, sequence: Sequence) -> None:
    _check_known_faults(llm.vllm_config, sequence)
    if sequence.embeds:
        to_torch(sequence.embeds, llm.model_config.dtype)
    if not (sequence.constraint or sequence.sampling.engine_options):
        return  # admission has checked every other value
    config = llm.vllm_config
    try:
        sampling.sampling_params(sequence).verify(
            config.model_config,
            config.speculative_config,
            config.structured_outputs_config,
            llm.renderer.tokenizer,
        )
    except Exception as error:
        raise as_refusal(error, sequence) or error from None


def _check_known_faults(config: Any, sequence: Sequence) -> None:
    is_short = sequence.prompt_length == 1
    if is_short and not compat.uses_gpu_runner(config) and compat.pads_short_prefills(config):
        reason = "vLLM answers that wrongly with option.speculative_config"
        raise RequestError(f"prompt has only one token: {reason}", param="prompt")
    if sequence.embeds and sequence.sampling.repetition_penalty != 1:
        raise RequestError(
            "repetition_penalty is refused with embeddings as the prompt: "
            "vLLM would apply it to tokens that are not the prompt's",
            param="repetition_penalty",
        )
    adapter = sequence.adapter
    if sequence.prompt_logprobs is not None and adapter and any(map(is_head, adapter.layers)):
        raise RequestError(
            f"prompt_logprobs is refused for the adapter {show(adapter.name)}: "
            "it changes lm_head, and vLLM cannot score a prompt through that",
            param="prompt_logprobs",
        )

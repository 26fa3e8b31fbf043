"""Maps sequences to vLLM's SamplingParams, whose fields are read from the installed version."""

import typing
from typing import Any

from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

from slotwise.admission.options import may_pass_through
from slotwise.common.checks import INT64_MAX, INT64_MIN, Check, from_annotation
from slotwise.common.errors import RequestError
from slotwise.engines.vllm import compat
from slotwise.protocol.engine import Sequence
from slotwise.settings.model import Settings

_NOT_RETURNED = "its result has no place in any reply"
_UNRETURNED = ("prompt_logprob_token_ids", "prompt_logprob_start", "routed_experts_prompt_start")


def honoured(
    settings: Settings, config: Any, no_prompt_logprobs: str | None
) -> tuple[dict[str, Check | None], dict[str, str]]:
    """Return the options that work on this engine, and the reasons for those that would not."""
    refusals = dict.fromkeys(_UNRETURNED, _NOT_RETURNED)
    if settings.engine_args.get("scheduling_policy") != "priority":
        refusals["priority"] = "vLLM ignores it without option.scheduling_policy=priority"
    if not config.model_config.enable_prompt_embeds:
        refusals["prompt_embeds"] = "vLLM needs option.enable_prompt_embeds=true"
    if no_prompt_logprobs:
        refusals["prompt_logprobs"] = no_prompt_logprobs
    if config.speculative_config:
        why = "vLLM does not apply it together with option.speculative_config"
        refusals.update(min_p=why, logit_bias=why)
        refusals["logprob_token_ids"] = "it crashes vLLM together with option.speculative_config"
    options: dict[str, Check | None] = dict.fromkeys(
        ("priority", "cache_salt", "prompt_embeds", "prompt_logprobs", "structured_outputs")
    )
    hints = typing.get_type_hints(SamplingParams, include_extras=True)
    for name in SamplingParams.__struct_fields__:
        if may_pass_through(name) and name not in refusals:
            options[name] = from_annotation(hints[name])
    return {name: check for name, check in options.items() if name not in refusals}, refusals


def spell_bad_words(tokenizer: Any, words: list[str]) -> list[list[int]]:
    """Tokenise bad words as vLLM will, so that admission counts what reaches its tables."""
    try:
        params = SamplingParams(bad_words=words)
        params.update_from_tokenizer(tokenizer)
    except Exception as error:  # the class of its validation error differs between releases
        message = f"vLLM refuses bad_words: {compat.reason(error)}"
        raise RequestError(message, param="bad_words") from None
    return list(params.bad_words_token_ids)


def queue_priority(sequence: Sequence) -> int:
    """vLLM orders its queue by one integer. Queue positions lie between priorities -1 and 1."""
    if not sequence.priority:
        return sequence.queue_position
    gap = 2**48 if sequence.priority > 0 else -(2**48)
    return max(INT64_MIN, min(sequence.priority + gap, INT64_MAX))


def sampling_params(sequence: Sequence, avoid_cache: bool = False) -> Any:
    guided = None
    if constraint := sequence.constraint:
        if constraint.options:
            raise RequestError(
                f"{next(iter(constraint.options))} is refused: vLLM ignores it in a request; "
                "see option.structured_outputs_config",
                param=constraint.source,
            )
        guided = StructuredOutputsParams(**{constraint.kind: constraint.value})
    options = sequence.sampling.requested()
    if sequence.prompt_logprobs is not None and options.get("skip_reading_prefix_cache") is False:
        raise RequestError(
            "skip_reading_prefix_cache cannot be false when the prompt is scored: "
            "cached tokens have no logprobs",
            param="skip_reading_prefix_cache",
        )
    if avoid_cache:
        options["skip_reading_prefix_cache"] = True
    return SamplingParams(
        **options,
        max_tokens=sequence.max_tokens,
        temperature=sequence.sampling.temperature,
        seed=sequence.sampling.seed,
        logprobs=None if options.get("logprob_token_ids") else sequence.logprobs,
        prompt_logprobs=sequence.prompt_logprobs,
        structured_outputs=guided,
        extra_args=dict(sequence.extra_args) if sequence.extra_args else None,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
        skip_clone=True,
    )

"""Checks a job's sampling options, and refuses what the engine would ignore."""

import math
from typing import Any

from slotwise.common import limits
from slotwise.common.checks import (
    Check,
    anything,
    boolean,
    integer,
    list_of,
    mapping,
    number,
    phrase,
    short_string,
)
from slotwise.common.errors import RequestError
from slotwise.common.types import Json
from slotwise.protocol.engine import EngineInfo
from slotwise.protocol.jobs import GenerateJob

# A request may name an option that the engine lacks, if its value is this one, which has no effect.
_NEUTRAL: Json = {
    "top_p": 1,
    "top_k": 0,
    "min_p": 0,
    "typical_p": 1,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "no_repeat_ngram_size": 0,
    "min_tokens": 0,
    "ignore_eos": False,
    "stop_token_ids": [],
    "bad_words": [],
    "logit_bias": {},
    "priority": 0,
    "stream_interval": 1,
    "use_beam_search": False,
    "length_penalty": 1,
    "early_stopping": False,
    "spaces_between_special_tokens": True,
}
_BEAMS = "beam search is not supported"
_OWNED = "Slotwise sets it itself, so it is not the caller's to set"
# Parameters of vLLM and TensorRT-LLM that are refused on every engine, with the reason.
NEVER = {
    **dict.fromkeys(("use_beam_search", "length_penalty", "early_stopping"), _BEAMS),
    **dict.fromkeys(("beam_search_diversity_rate", "beam_width_array"), _BEAMS),
    **dict.fromkeys(
        ("output_kind", "detokenize", "flat_logprobs", "skip_clone", "output_text_buffer_length"),
        _OWNED,
    ),
    # A long interval would look like a stalled engine.
    "stream_interval": "a stream has one record a token",
    "spaces_between_special_tokens": "the tokenizer decides the spacing",
}
# Parameters of the engines that are never passed through, since a job has fields for them.
NOT_PASSED_THROUGH = frozenset(
    {"n", "best_of", "max_tokens", "temperature", "stop", "include_stop_str_in_output"}
    | {"logprobs", "skip_special_tokens", "add_special_tokens", "truncate_prompt_tokens"}
    | {"extra_args", *NEVER}
)
# The options whose defaults a model's generation_config.json may set.
SAMPLING_DEFAULTS = (
    "top_p",
    "top_k",
    "min_p",
    "typical_p",
    "repetition_penalty",
    "no_repeat_ngram_size",
    "presence_penalty",
    "frequency_penalty",
)
# Abilities that an engine lists among its options, but that are not sampling options.
FEATURES = frozenset({"prompt_embeds", "prompt_logprobs", "structured_outputs", "logits_processor"})


def may_pass_through(name: str) -> bool:
    """Say whether a field of an engine's SamplingParams may be offered as a sampling option."""
    return not (name.startswith("_") or name in NOT_PASSED_THROUGH or name in FEATURES)


def _shared_checks(vocab_size: int) -> dict[str, Check]:
    token = integer(0, vocab_size - 1)
    bias, count = number(-1e9, 1e9), integer(-1)

    def logit_bias(name: str, value: Any) -> dict[int, float]:
        biases = mapping(name, value)
        if len(biases) > limits.LIST_OPTION_ITEMS:
            raise RequestError(
                f"{name} has {len(biases)} items; the limit is {limits.LIST_OPTION_ITEMS}",
                param=name,
            )
        return {
            token(f"each key of {name}", key): max(-100.0, min(100.0, bias(f"{name}.{key}", item)))
            for key, item in biases.items()
        }

    def top_k(name: str, value: Any) -> int:
        k: int = count(name, value)
        return k if 0 < k < vocab_size else 0

    def allowed(name: str, value: Any) -> list[int]:
        ids: list[int] = list_of(token, vocab_size)(name, value)
        if not ids:
            raise RequestError(f"{name} must not be empty", param=name)
        return ids

    return {
        "top_p": number(0, 1, above=True),
        "top_k": top_k,
        "min_p": number(0, 1),
        "typical_p": number(0, 1, above=True),
        "repetition_penalty": number(0.001, 1000),
        "presence_penalty": number(-2, 2),
        "frequency_penalty": number(-2, 2),
        "no_repeat_ngram_size": integer(0, limits.LIST_OPTION_ITEMS),
        "seed": integer(-(2**63), 2**64 - 1),
        "min_tokens": integer(0),
        "ignore_eos": boolean,
        "stop_token_ids": list_of(token, limits.LIST_OPTION_ITEMS),
        "allowed_token_ids": allowed,
        "bad_words": list_of(phrase, limits.LIST_OPTION_ITEMS),
        "logit_bias": logit_bias,
        "priority": integer(),
        "cache_salt": short_string,
        "use_beam_search": boolean,
        "length_penalty": number(-1e9, 1e9),
        "early_stopping": boolean,
        "spaces_between_special_tokens": boolean,
    }


class OptionChecker:
    def __init__(self, info: EngineInfo) -> None:
        self._info = info
        own = {name: check for name, check in info.options.items() if check}
        # Every option that is known, to this engine or to another, with the check of its value.
        self.checks: dict[str, Check] = {
            **dict.fromkeys((*NEVER, *info.refusals), anything),
            **own,
            **_shared_checks(info.vocab_size),
            "temperature": number(0, info.limits.temperature),
        }
        self.honoured = [name for name in ("temperature", *info.options) if name in self.checks]

    def require(self, name: str, param: str | None = None) -> None:
        """Refuse, by name, what the engine does not honour."""
        info, param = self._info, param or name
        if name in NEVER or name not in info.options:
            reason = NEVER.get(name) or info.refusals.get(name)
            reason = reason or f"the {info.name} engine does not support it"
            raise RequestError(f"{param} is refused: {reason}", param=param)

    def check(self, name: str, given: Any) -> Json:
        """Return the option as the engine must get it, or nothing if it is to be left out."""
        if name not in self.checks:
            raise RequestError(f"{name} is not an option of any engine", param=name)
        value = self.checks[name](name, given)
        if name in _NEUTRAL and value == _NEUTRAL[name]:
            # It is kept where it can be, because it may override the model's generation config.
            return {name: value} if name in self._info.options else {}
        self.require(name)
        return {name: value}

    def check_job(self, job: GenerateJob) -> Json:
        """Return the job's options with their defaults filled in."""
        given = dict(job.options)
        config = self._info.generation_config if job.defaults.use_generation_config else {}
        options = {"temperature": self._temperature(job, given.pop("temperature", None), config)}
        if "seed" in given and "seed" not in self._info.options and not options["temperature"]:
            self.checks["seed"]("seed", given.pop("seed"))  # greedy is repeatable on any engine
        for name, value in given.items():
            options.update(self.check(name, value))
        if options.get("seed") == -1:
            del options["seed"]
        for name in SAMPLING_DEFAULTS:
            if name in config and name in self._info.options:
                options.setdefault(name, config[name])
        if "min_tokens" in config:
            options.setdefault("min_tokens", min(config["min_tokens"], job.max_tokens or math.inf))
        if "logit_bias" in config:
            options["logit_bias"] = config["logit_bias"] | options.get("logit_bias", {})
        return options

    def _temperature(self, job: GenerateJob, given: Any, config: Json) -> float:
        temperature = None if given is None else self.checks["temperature"]("temperature", given)
        samples = job.defaults.samples if job.samples is None else job.samples
        if samples is False or (samples is None and temperature is None):
            return 0.0
        return float(config.get("temperature", 1.0) if temperature is None else temperature)

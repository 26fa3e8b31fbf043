"""Reads the sampling options of a request, and refuses what the engine would ignore."""

from typing import Any

from slotwise.admission.fields import Fields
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

# A request may name an option that the engine lacks, if the value asks for nothing.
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
    "num_beams": 1,
    "use_beam_search": False,
    "length_penalty": 1,
    "early_stopping": False,
    "watermark": False,
    "spaces_between_special_tokens": True,
}
SEED = integer(-(2**63), 2**64 - 1)
_BEAMS = "beam search is not supported"
_OWNED = "Slotwise sets it itself, so it is not the caller's to set"
NEVER = {
    **dict.fromkeys(("num_beams", "use_beam_search", "length_penalty", "early_stopping"), _BEAMS),
    **dict.fromkeys(("beam_search_diversity_rate", "beam_width_array"), _BEAMS),
    **dict.fromkeys(
        ("output_kind", "detokenize", "flat_logprobs", "skip_clone", "output_text_buffer_length"),
        _OWNED,
    ),
    # A long interval would look like a stalled engine.
    "stream_interval": "a stream has one record a token",
    "spaces_between_special_tokens": "the tokenizer decides the spacing",
    "kv_transfer_params": "disaggregated serving is not supported",
    "ec_transfer_params": "disaggregated serving is not supported",
    "watermark": "TGI's watermarking is not supported",
    "cached_prompt": "prefix caching needs no field; send the whole prompt",
}
# Names that admission and the dialects read, whatever an engine's own parameters are called.
CORE_NAMES = frozenset(
    {"n", "best_of", "max_tokens", "temperature", "stop", "include_stop_str_in_output"}
    | {"logprobs", "skip_special_tokens", "add_special_tokens", "truncate_prompt_tokens"}
    | {"extra_args", *NEVER}
)
# Abilities that an engine lists among its options, but that are not sampling options.
FEATURES = frozenset({"prompt_embeds", "prompt_logprobs", "structured_outputs", "logits_processor"})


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
        "seed": SEED,
        "min_tokens": integer(0),
        "ignore_eos": boolean,
        "stop_token_ids": list_of(token, limits.LIST_OPTION_ITEMS),
        "allowed_token_ids": allowed,
        "bad_words": list_of(phrase, limits.LIST_OPTION_ITEMS),
        "logit_bias": logit_bias,
        "priority": integer(),
        "cache_salt": short_string,
        "num_beams": integer(1),
        "use_beam_search": boolean,
        "length_penalty": number(-1e9, 1e9),
        "early_stopping": boolean,
        "watermark": boolean,
        "spaces_between_special_tokens": boolean,
    }


class OptionReader:
    def __init__(self, info: EngineInfo) -> None:
        self._info = info
        own = {name: check for name, check in info.options.items() if check}
        self._checks = {**own, **_shared_checks(info.vocab_size)}

    @property
    def honoured(self) -> list[str]:
        return [name for name in self._info.options if name in self._checks]

    def require(self, name: str, spelling: str | None = None) -> None:
        """Refuse, by name, what the engine does not honour."""
        info, spelling = self._info, spelling or name
        if name in NEVER or name not in info.options:
            reason = NEVER.get(name) or info.refusals.get(name)
            reason = reason or f"the {info.name} engine does not support it"
            raise RequestError(f"{spelling} is refused: {reason}", param=spelling)

    def read(self, fields: Fields) -> Json:
        """Take every option that is known, to this engine or to another."""
        options = {}
        for name in fields.names():
            if name in self._checks or name in NEVER or name in self._info.refusals:
                spelling = fields.spelling(name)
                value = fields.take(name, self._checks.get(name, anything))
                options.update(self._honour(name, spelling, value))
        return options

    def check(self, name: str, spelling: str, value: Any) -> Json:
        """Check a value that came from elsewhere than a request."""
        return self._honour(name, spelling, self._checks[name](spelling, value))

    def _honour(self, name: str, spelling: str, value: Any) -> Json:
        if name in _NEUTRAL and value == _NEUTRAL[name]:
            # It is kept where it can be, because it may override the model's generation config.
            return {name: value} if name in self._info.options else {}
        self.require(name, spelling)
        return {name: value}

"""Reads a model's generation_config.json at load. A key that is not applied stops the load."""

from collections.abc import Callable
from typing import Any

from slotwise.admission.options import SAMPLING_DEFAULTS, OptionChecker
from slotwise.common import limits
from slotwise.common.checks import boolean, integer, list_of, phrase
from slotwise.common.errors import LoadError, RequestError
from slotwise.common.types import Json
from slotwise.protocol.engine import EngineInfo
from slotwise.settings.model import Settings

# These say how transformers computes or what it returns, or matter only to beams and draft models.
# `max_length` is the default of a call that names no length, and each API has its own.
_INERT = frozenset(
    """_from_model_config _commit_hash transformers_version bos_token_id eos_token_id pad_token_id
    decoder_start_token_id use_cache cache_implementation cache_config compile_config
    disable_compile output_attentions output_hidden_states output_scores output_logits
    return_dict_in_generate return_legacy_cache low_memory prefill_chunk_size max_length
    length_penalty early_stopping diversity_penalty renormalize_logits remove_invalid_values
    num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold
    assistant_lookbehind target_lookbehind prompt_lookup_num_tokens max_matching_ngram_size
    """.split()
)
_NEUTRAL_AT_ONE = """num_beams num_beam_groups num_return_sequences guidance_scale
    encoder_repetition_penalty""".split()


def _is_neutral(name: str, value: Any) -> bool:
    return name in _INERT or bool(value == (1 if name in _NEUTRAL_AT_ONE else 0))


def checked_defaults(info: EngineInfo, settings: Settings, is_known: Callable[[str], bool]) -> Json:
    """Return the values that requests default to. `is_known` says if transformers reads a key."""
    if settings.pools or (settings.generation_config == "vllm" and info.name != "vllm"):
        return {}
    options = OptionChecker(info)
    checks = {
        "temperature": options.checks["temperature"],
        "max_new_tokens": integer(1),
        "do_sample": boolean,
        "stop_strings": list_of(phrase, limits.STOP_STRINGS),
    }
    defaults = {}
    for name, value in info.generation_config.items():
        if value in (None, []):
            continue
        try:
            if name in checks:
                defaults[name] = checks[name](name, value)
            elif name in SAMPLING_DEFAULTS:
                defaults.update(options.check(name, value))
            elif name == "min_new_tokens":
                defaults.update(options.check("min_tokens", value))
            elif name == "suppress_tokens":
                tokens = list_of(integer(0), limits.LIST_OPTION_ITEMS)(name, value)
                defaults.update(options.check("logit_bias", dict.fromkeys(tokens, -100)))
            elif not _is_neutral(name, value) and is_known(name):
                raise RequestError("Slotwise does not apply it")
        except RequestError as error:
            raise LoadError(
                f"generation_config.json's {name} is refused: {error.message}. Remove it, or set "
                "option.generation_config=vllm to leave that file out"
            ) from None
    return defaults

"""Checks a model's generation_config.json at load, as a request's options are checked later."""

from slotwise.admission.options import SAMPLING_DEFAULTS, OptionChecker
from slotwise.common.checks import boolean, integer
from slotwise.common.errors import RequestError
from slotwise.common.logs import log
from slotwise.common.types import Json
from slotwise.protocol.engine import EngineInfo

# transformers changes its output for these, and Slotwise does not. Each has its neutral value.
_NOT_APPLIED: Json = {
    **dict.fromkeys(("num_beams", "num_return_sequences", "guidance_scale"), 1),
    **dict.fromkeys(("encoder_repetition_penalty", "num_beam_groups"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("penalty_alpha", "top_h", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), 0),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids")),
    **dict.fromkeys(("sequence_bias", "stop_strings", "force_words_ids")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "watermarking_config")),
    **dict.fromkeys(("exponential_decay_length_penalty", "dola_layers", "max_time")),
}


def checked_defaults(info: EngineInfo) -> Json:
    """Return the values that requests may default to, and name each other one in the log."""
    options = OptionChecker(info)
    checks = {
        "temperature": options.checks["temperature"],
        "max_new_tokens": integer(1),
        "do_sample": boolean,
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
            elif name in _NOT_APPLIED and value != _NOT_APPLIED[name]:
                raise RequestError("Slotwise does not apply it from that file")
        except RequestError as error:
            log.warning("generation_config.json's %s is ignored: %s", name, error.message)
    return defaults

"""Reads the fields that every schema shares into a job. Sampling options pass to admission."""

from typing import Any

from slotwise.admission.options import OptionChecker
from slotwise.common import limits
from slotwise.common.checks import (
    Check,
    anything,
    boolean,
    flag_or,
    integer,
    list_of,
    number,
    one_of,
    phrase,
)
from slotwise.common.context import current_request
from slotwise.common.errors import RequestError
from slotwise.dialects.constraints import read_constraint
from slotwise.dialects.fields import Fields
from slotwise.protocol.jobs import GenerateJob, TextRules
from slotwise.wire.tensors import read_information

_POSITIVE = integer(1)
SIDE = one_of("left", "right")
_STOPS = list_of(phrase, limits.STOP_STRINGS)
TIMEOUT = number(0, 1e9, above=True)
_EARLY_STOPPING = flag_or(one_of("never"))
_DISAGGREGATION = "disaggregated serving is not supported"
# Fields of other servers: why each is refused, its check, and the value that has no effect.
_UNSUPPORTED: dict[str, tuple[str, Check, object]] = {
    "num_beams": ("beam search is not supported", _POSITIVE, 1),
    "watermark": ("TGI's watermarking is not supported", boolean, False),
    "cached_prompt": ("prefix caching needs no field; send the whole prompt", anything, None),
    "kv_transfer_params": (_DISAGGREGATION, anything, None),
    "ec_transfer_params": (_DISAGGREGATION, anything, None),
}


def read_shared_fields(fields: Fields, job: GenerateJob, options: OptionChecker) -> None:
    def take(job_name: str, name: str, check: Check, default: Any = None) -> Any:
        job.spellings.setdefault(job_name, fields.spelling(name))
        return fields.take(name, check, default)

    job.spellings.setdefault("max_tokens", fields.spelling("max_tokens"))
    job.max_tokens = fields.take("max_tokens", _POSITIVE, job.max_tokens)
    job.max_total_tokens = take("max_total_tokens", "max_length", _POSITIVE)
    job.samples = fields.take("do_sample", boolean)
    job.rules = TextRules(
        fields.take("stop", _STOPS, ()),
        fields.take("include_stop_str_in_output", boolean, False),
        fields.take("skip_special_tokens", boolean, True),
    )
    job.add_special_tokens = fields.take("add_special_tokens", boolean, True)
    job.truncate_to = take("truncate_to", "truncate_prompt_tokens", integer(-1), job.truncate_to)
    job.truncate_keeps_start = fields.take("truncation_side", SIDE) == "right"
    job.timeout = fields.take("timeout", TIMEOUT)
    job.constraint = read_constraint(fields, job.constraint)
    fields.take("early_stopping", _EARLY_STOPPING)  # it applies only to beams, which are refused
    if information := take("extra_args", "additional_information", read_information):
        job.extra_args, current_request().additional_information = information
    for name in fields.names():
        if name in _UNSUPPORTED:
            reason, check, neutral = _UNSUPPORTED[name]
            if fields.take(name, check) != neutral:
                raise RequestError(f"{name} is refused: {reason}", param=name)
        elif name in options.checks:
            job.spellings[name] = fields.spelling(name)
            job.options[name] = fields.take_unchecked(name, options.checks[name])

"""Decides how many tokens to ask TensorRT-LLM for. Most sequences are asked for whole.

The engine yields any other at the end of its part, and the service resumes it. There are two
reasons for that:

- The scheduler reserves KV cache for a request's whole max_tokens. A sequence that may run to
  the end of the context would hold all of it, so it reserves a little at a time instead.
- The samplers hold back only the main end token for min_tokens, and some count the prompt too.
  So a first part of min_tokens tokens bans every end token.
"""

from dataclasses import dataclass

from slotwise.common.errors import RequestError
from slotwise.engines.trtllm.compat import TOP_P_DECAY, Profile
from slotwise.protocol.engine import EngineInfo, Sequence

FIRST_RESERVATION = 1024


@dataclass(frozen=True, slots=True)
class Part:
    max_tokens: int | None  # None leaves the limit to the worker
    last: bool
    min_tokens: int | None = None
    banned: frozenset[int] = frozenset()


def ending_tokens(sequence: Sequence, info: EngineInfo) -> frozenset[int]:
    stops = frozenset(sequence.sampling.stop_token_ids)
    return stops if sequence.sampling.ignore_eos else stops | info.eos_ids


class Planner:
    def __init__(self, profile: Profile, info: EngineInfo, longest_prefill: int | None) -> None:
        self._profile, self._info = profile, info
        self._longest_prefill = longest_prefill or info.context_length

    def check_prompt(self, sequence: Sequence) -> None:
        length = len(sequence.token_ids)
        if length > self._longest_prefill:
            raise RequestError(
                f"the prompt is {length} tokens long, and one prefill takes "
                f"{self._longest_prefill}; raise option.max_num_tokens, or set "
                "option.enable_chunked_prefill=true"
            )

    def _room(self, sequence: Sequence) -> int:
        """Count the tokens that a part may have if another is to follow it."""
        if self._profile.backend != "pytorch":
            return 0  # a built engine has a limit of its own on prompts
        if sequence.constraint or any(
            name in sequence.sampling.engine_options for name in TOP_P_DECAY
        ):
            return 0  # their state would start again with the next part
        return self._longest_prefill - len(sequence.token_ids)

    def next_part(self, sequence: Sequence) -> Part:
        left, room = sequence.max_tokens, self._room(sequence)
        ends = ending_tokens(sequence, self._info)
        owed = sequence.sampling.min_tokens if ends else 0
        if owed:
            one_end = len(ends) == 1 and ends == self._info.eos_ids
            exact = one_end and self._profile.counts_min_tokens
            can_ban = "logit_bias" in self._info.options and not sequence.constraint
            if not exact and can_ban and (owed == left or owed <= room):
                return Part(owed, last=owed == left, banned=ends)
            if not (self._profile.counts_min_tokens or sequence.sampling.ignore_eos):
                raise RequestError(
                    "min_tokens is refused for this request: the sampler would count the prompt. "
                    "It works with option.sampler_type=TRTLLMSampler and no speculation, "
                    "or on TensorRT-LLM 1.3",
                    param="min_tokens",
                )
        if len(sequence.token_ids) + sequence.max_tokens < self._info.context_length:
            return Part(left, last=True, min_tokens=owed or None)
        # The reservation doubles, so that a long reply needs few parts.
        size = min(max(FIRST_RESERVATION, sequence.resumed_tokens), room)
        if 0 < size < left:
            return Part(size, last=False, min_tokens=min(owed, size) or None)
        limit = left if self._profile.clamps_max_tokens else None
        return Part(limit, last=True, min_tokens=owed or None)

"""Runs in vLLM's core, and compiles each constraint with the library that was chosen for it.

vLLM chooses xgrammar or llguidance for each request, but its core keeps the first request's choice
for all. One unusual schema would then break every later tool call, or lose its unusual keywords.

The core imports this file as `reasoning_parser_plugin`, its only hook in that part of the process.
"""

import copy
import math
from typing import Any

from vllm.v1.structured_output import StructuredOutputManager

_usual = StructuredOutputManager.grammar_init
_TOKENS_PER_WORD = 32  # of a mask


def _has_usual_mask(manager: Any, backend: Any) -> bool:
    """All requests share one mask. llguidance wants a wider one if the tokenizer is the larger."""
    words = math.ceil(manager.vllm_config.model_config.get_vocab_size() / _TOKENS_PER_WORD)
    return bool(backend.allocate_token_bitmask(1).shape[1] == words)


def _grammar_init(manager: Any, request: Any) -> None:
    if request.structured_output_request is None:
        return
    backends = vars(manager).setdefault("slotwise_backends", {})
    chosen = request.sampling_params.structured_outputs
    own = copy.copy(manager)
    # Several threads compile at once, and llguidance's back end keeps the grammar in an attribute.
    own.backend = copy.copy(backends.get(chosen._backend))
    _usual(own, request)  # which makes the back end if there is none
    backend = backends.setdefault(chosen._backend, own.backend)
    if chosen._backend_was_auto and not _has_usual_mask(manager, backend):
        raise ValueError(f"{chosen._backend} cannot share a mask with xgrammar on this model")
    manager.backend = manager.backend or backend  # which makes the mask


if not hasattr(StructuredOutputManager, "_get_backend"):  # from 0.35, vLLM does this itself
    StructuredOutputManager.grammar_init = _grammar_init

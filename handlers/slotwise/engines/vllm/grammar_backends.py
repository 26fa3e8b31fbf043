"""Runs in vLLM's core, and compiles each constraint with the library that was chosen for it.

vLLM chooses xgrammar or llguidance for each request, but its core keeps the first request's choice
for all. One unusual schema would then break every later tool call, or lose its unusual keywords.

The core imports this file as `reasoning_parser_plugin`, its only hook in that part of the process.
"""

import copy
from typing import Any

from vllm.v1.structured_output import StructuredOutputManager

_usual = StructuredOutputManager.grammar_init


def _compile(manager: Any, request: Any, backend: Any) -> Any:
    """Return the back end that was used. With None, vLLM makes the one that the request names."""
    own = copy.copy(manager)
    # Several threads compile at once, and llguidance's back end keeps the grammar in an attribute.
    own.backend = copy.copy(backend)
    _usual(own, request)
    return own.backend


def _mask_shape(backend: Any) -> Any:
    return backend.allocate_token_bitmask(1).shape


def _grammar_init(manager: Any, request: Any) -> None:
    if request.structured_output_request is None:
        return
    backends = vars(manager).setdefault("slotwise_backends", {})
    name = request.sampling_params.structured_outputs._backend
    backend = _compile(manager, request, backends.get(name))
    if name in backends:
        return
    manager.backend = manager.backend or backend  # which makes the mask that all requests share
    if _mask_shape(backend) != _mask_shape(manager.backend):  # the tokenizer outgrows the model
        backend = _compile(manager, request, manager.backend)
    backends[name] = backend


StructuredOutputManager.grammar_init = _grammar_init

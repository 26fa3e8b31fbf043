"""The decorators that mark the hooks in a model.py."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from slotwise.common.context import Caller, Usage

MARK = "_slotwise_hook"
_RequestHook = TypeVar("_RequestHook", bound=Callable[[dict[str, Any]], dict[str, Any]])
_ReplyHook = TypeVar("_ReplyHook", bound=Callable[[Any], Any])
_LogitsHook = TypeVar("_LogitsHook", bound=Callable[[list[int], Any], Any])
_CallerHook = TypeVar("_CallerHook", bound=Callable[[Mapping[str, str]], Caller])
_FinishHook = TypeVar("_FinishHook", bound=Callable[[Usage], object])


def on_caller(function: _CallerHook) -> _CallerHook:
    """Mark `function(headers) -> Caller`, which says who is calling or raises `Refuse`."""
    setattr(function, MARK, "on_caller")
    return function


def on_finish(function: _FinishHook) -> _FinishHook:
    """Mark `function(usage)`, which is told of each request once it has ended."""
    setattr(function, MARK, "on_finish")
    return function


def on_request(function: _RequestHook) -> _RequestHook:
    """Mark `function(body) -> body`, which rewrites each JSON request before it is read."""
    setattr(function, MARK, "on_request")
    return function


def on_reply(function: _ReplyHook) -> _ReplyHook:
    """Mark `function(record) -> record`, which rewrites a whole reply or one streamed record.

    Returning None drops a streamed record.
    """
    setattr(function, MARK, "on_reply")
    return function


def logits_processor(function: _LogitsHook) -> _LogitsHook:
    """Mark `function(generated_ids, logits) -> logits`, run before each token is sampled."""
    setattr(function, MARK, "logits_processor")
    return function

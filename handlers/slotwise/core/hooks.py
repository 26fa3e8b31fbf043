"""The marks that a model.py puts on its functions, and the request that they are working on."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

MARK = "_slotwise_hook"

_RequestHook = TypeVar("_RequestHook", bound=Callable[[dict[str, Any]], dict[str, Any]])
_ReplyHook = TypeVar("_ReplyHook", bound=Callable[[Any], Any])
_LogitsHook = TypeVar("_LogitsHook", bound=Callable[[list[int], Any], Any])


@dataclass(slots=True)
class RequestContext:
    """What user code may know about the request that it is working on."""

    id: str
    adapter: str | None = None
    additional_information: dict[str, Any] = field(default_factory=dict)


CURRENT: ContextVar[RequestContext] = ContextVar("slotwise_request")


def current_request() -> RequestContext:
    """Return the request that the calling formatter, hook or logits processor is serving."""
    try:
        return CURRENT.get()
    except LookupError:
        raise RuntimeError(
            "current_request() works only inside a formatter, a hook or a logits processor"
        ) from None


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

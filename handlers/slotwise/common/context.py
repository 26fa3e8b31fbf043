"""The request that the current task or thread is working on, for logs and for user code."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True)
class RequestContext:
    """What user code may know about the request that it is working on."""

    id: str
    adapter: str | None = None
    additional_information: dict[str, Any] = field(default_factory=dict)
    tenant: str | None = None  # an on_request hook may set it. None means the adapter


CURRENT: ContextVar[RequestContext] = ContextVar("slotwise_request")


def current_request() -> RequestContext:
    """Return the request that the calling formatter, hook or logits processor is serving."""
    try:
        return CURRENT.get()
    except LookupError:
        raise RuntimeError(
            "current_request() works only inside a formatter, a hook or a logits processor"
        ) from None

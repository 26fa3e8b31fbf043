"""What user code may know of a request and its caller, and the request that is being served."""

from collections.abc import Collection
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class Caller:
    """Who sent a request. It is known from the headers alone."""

    tenant: str | None = None  # None leaves it to option.tenant_header, or else to the adapter
    adapters: Collection[str] | None = None  # "" is the base model, and None allows all

    def may_use(self, adapter: str) -> bool:
        return self.adapters is None or adapter in self.adapters


@dataclass(frozen=True, slots=True)
class Usage:
    """What a request has cost. A prompt counts only once the engine has begun to answer it."""

    id: str
    tenant: str | None  # None if the request was refused before that was known
    adapter: str | None
    status: int
    prompt_tokens: int
    cached_tokens: int  # of the prompt's
    output_tokens: int
    adapter_version: str | None = None  # of the weights that it ran on
    alias: str | None = None  # the name that the caller gave, if that was an alias


@dataclass(slots=True)
class RequestContext:
    """What user code may know about the request that it is working on."""

    id: str
    adapter: str | None = None
    additional_information: dict[str, Any] = field(default_factory=dict)
    tenant: str | None = None  # an on_request hook may set it. None means the adapter
    alias: str | None = None  # the name that the caller gave, if `adapter` is an alias's target


CURRENT: ContextVar[RequestContext] = ContextVar("slotwise_request")


def current_request() -> RequestContext:
    """Return the request that the calling formatter, hook or logits processor is serving."""
    try:
        return CURRENT.get()
    except LookupError:
        raise RuntimeError(
            "current_request() works only inside a formatter, a hook or a logits processor"
        ) from None

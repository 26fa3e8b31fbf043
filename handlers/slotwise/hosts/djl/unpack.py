"""Takes DJL's Input apart into requests."""

from collections.abc import Mapping
from typing import Any

from slotwise.protocol.dialect import RawRequest


def raw_request(properties: Mapping[str, Any], content: Mapping[str, bytes]) -> RawRequest:
    headers = {key.lower(): value for key, value in properties.items() if isinstance(value, str)}
    query = {
        key: value.decode(errors="replace")
        for key, value in content.items()
        if key not in ("data", "seed")
    }
    return RawRequest(
        headers, content.get("data", b""), query=query, host_id=headers.get("requestid")
    )


def content_of(inputs: Any) -> dict[str, bytes]:
    pairs = zip(inputs.content.keys, inputs.content.values, strict=True)
    return {key or "data": value for key, value in pairs}


def members(inputs: Any, skip: int = 0) -> dict[int, RawRequest]:
    """Split a batch by position, passing over its first `skip` content items."""
    properties: dict[int, dict[str, Any]] = {}
    content: dict[int, dict[str, bytes]] = {}
    items = zip(inputs.content.keys[skip:], inputs.content.values[skip:], strict=True)
    for target, pairs in ((properties, inputs.properties.items()), (content, items)):
        for key, value in pairs:
            prefix, dot, name = (key or "").partition(".")
            if dot and prefix.startswith("batch_") and prefix[6:].isdecimal():
                target.setdefault(int(prefix[6:]), {})[name] = value
    return {
        position: raw_request(properties.get(position, {}), content.get(position, {}))
        for position in sorted({*properties, *content})
    }


def is_batch(inputs: Any) -> bool:
    """A lone request always has its own requestId; a caller's header may be named batch_size."""
    properties = inputs.properties
    return "batch_size" in properties and not any(key.lower() == "requestid" for key in properties)

"""The headers that say which request this is, on the way in and on the way out."""

import re
from collections.abc import Iterator, Mapping

from slotwise.common.logs import label
from slotwise.wire.framing import JSON

CUSTOM_ATTRIBUTES = "X-Amzn-SageMaker-Custom-Attributes"
SESSION = "X-Amzn-SageMaker-Session-Id"
_ID_HEADERS = ("x-request-id", "x-amzn-sagemaker-inference-id")
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")


class Headers(Mapping[str, str]):
    """A read-only view of lower-case headers, in which a name may have any letter case."""

    def __init__(self, lowered: Mapping[str, str]) -> None:
        self._lowered = lowered

    def __getitem__(self, name: str) -> str:
        return self._lowered[name.lower()]

    def __iter__(self) -> Iterator[str]:
        return iter(self._lowered)

    def __len__(self) -> int:
        return len(self._lowered)


def request_id(headers: Mapping[str, str]) -> str | None:
    return next(filter(None, map(headers.get, _ID_HEADERS)), None)


def route_attribute(headers: Mapping[str, str]) -> str | None:
    """As in AWS's vLLM container, the value ends at a blank or a comma."""
    if "route" in headers:
        return re.split(r"[\s,]", headers["route"].strip(), maxsplit=1)[0]
    return None


def session_id(headers: Mapping[str, str]) -> str | None:
    return headers.get(SESSION.lower(), "").strip() or None


def trace_context(headers: Mapping[str, str]) -> dict[str, str] | None:
    """Keep a W3C trace context. The standard says to ignore a malformed one."""
    parent = headers.get("traceparent", "").strip()
    if not _TRACEPARENT.fullmatch(parent):
        return None
    context = {"traceparent": parent}
    if state := headers.get("tracestate"):
        context["tracestate"] = state[:512]
    return context


def reply_headers(
    request_id: str, attributes: Mapping[str, str | None], content_type: str | None
) -> dict[str, str]:
    """The values of `attributes` must be safe in a header already."""
    shown = label(request_id)
    pairs = [f"{name}={value}" for name, value in attributes.items() if value]
    return {
        "Content-Type": content_type or JSON,
        "X-Request-Id": shown,
        CUSTOM_ATTRIBUTES: ";".join([f"request_id={shown}", *pairs]),
    }

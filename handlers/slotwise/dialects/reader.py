"""Reads one request in the stages that `RequestReader` describes."""

import contextlib
import copy
import dataclasses
import re
import uuid
from collections.abc import Callable
from typing import Any

import orjson

from slotwise.common import limits
from slotwise.common.context import current_request
from slotwise.common.errors import RequestError, show
from slotwise.common.logs import label
from slotwise.common.types import Json
from slotwise.dialects.adapter_choice import choose, choose_again, selectors_of, show_choice
from slotwise.dialects.controls import SESSION_HEADER, ControlReplies, read_control
from slotwise.dialects.errors import djl_error_body
from slotwise.dialects.fields import Fields, body_id
from slotwise.protocol.dialect import Control, Lines, Parsed, RawRequest, UserCode
from slotwise.protocol.jobs import Envelope
from slotwise.settings.model import Settings
from slotwise.wire.body import decode_body, has_lines, split_lines
from slotwise.wire.framing import JSON
from slotwise.wire.tensors import read_information

CUSTOM_ATTRIBUTES = "X-Amzn-SageMaker-Custom-Attributes"
_ID_HEADERS = ("x-request-id", "x-amzn-sagemaker-inference-id")
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")


def _trace_context(headers: dict[str, str]) -> dict[str, str] | None:
    """Keep a W3C trace context. The standard says to ignore a malformed one."""
    parent = headers.get("traceparent", "").strip()
    if not _TRACEPARENT.fullmatch(parent):
        return None
    context = {"traceparent": parent}
    if state := headers.get("tracestate"):
        context["tracestate"] = state[:512]
    return context


class Reader(ControlReplies):
    def __init__(
        self,
        raw: RawRequest,
        settings: Settings,
        parse: Callable[[RawRequest, Json, bool], Parsed],
        route_error: Callable[[RequestError], Json] | None,
    ) -> None:
        self._raw, self._settings = raw, settings
        self._parse, self._route_error = parse, route_error
        self._header_id = next(filter(None, map(raw.headers.get, _ID_HEADERS)), None)
        request_id = self._header_id or raw.host_id or str(uuid.uuid4())
        self.envelope = Envelope(request_id, trace_context=_trace_context(raw.headers))
        self.envelope.session = raw.headers.get(SESSION_HEADER.lower(), "").strip() or None
        if settings.tenant_header:
            named = raw.headers.get(settings.tenant_header.lower(), "").strip()
            self.envelope.tenant = named[: limits.ID_LENGTH] or None
        self._payload: Any = None
        # A decode error is saved, since an input formatter may accept a body that is not JSON.
        self._undecodable: RequestError | None = None
        self._rewritten = False

    @property
    def _body(self) -> Json:
        return self._payload if isinstance(self._payload, dict) else {}

    def _identify(self) -> None:
        if given := body_id(self._body):
            self.envelope.alias = given
            self.envelope.id = current_request().id = self._header_id or given

    def decode(self, may_split: bool) -> Control | None:
        limit = self._settings.max_request_bytes
        if len(self._raw.body) > limit:
            raise RequestError(f"the body is larger than option.max_request_bytes={limit}", 413)
        if may_split and has_lines(self._raw):
            return self._lines()
        try:
            self._payload = decode_body(self._raw)
        except RequestError as error:
            self._undecodable = copy.copy(error)
        self._identify()
        return read_control(self._body, self.envelope.session, self._settings)

    def _lines(self) -> Lines:
        raw, lines = self._raw, split_lines(self._raw)
        raw.body = b""
        headers = {**raw.headers, "content-type": JSON}
        return Lines(
            dataclasses.replace(
                raw, headers=dict(headers), body=line, host_id=self.envelope.id, is_line=True
            )
            for line in lines
        )

    def choose_adapters(self) -> None:
        self.envelope.adapters = choose(self._raw, self._body)

    def rewrite(self, code: UserCode, is_adapter: Callable[[str], bool]) -> None:
        assert code.rewrite
        if self._undecodable and not code.reads_raw:
            raise self._undecodable
        if not self._rewritten:
            show_choice(self._raw, self._body, is_adapter)
        with contextlib.suppress(RequestError):  # `parse` reports it, if it is still there
            read = Fields(self._body).take("additional_information", read_information)
            current_request().additional_information = read[1] if read else {}
        before = selectors_of(self._body)
        self._payload = code.rewrite(self._raw, self._payload)
        self._undecodable, self._rewritten = None, True
        self._identify()
        envelope = self.envelope
        envelope.adapters = choose_again(envelope.adapters, before, self._body, is_adapter)

    def parse(self, code: UserCode | None) -> Parsed:
        if self._undecodable:
            raise self._undecodable
        body, self._payload, self._raw.body = self._payload, None, b""
        if not isinstance(body, dict):
            kind = "a string" if isinstance(body, str) else show(body)
            raise RequestError(f'the body must be a JSON object with "inputs", got {kind}')
        parse = code.parse if code and code.parse else self._parse
        return parse(self._raw, body, bool(code and code.lenient))

    def reply_headers(self, adapter: str | None, content_type: str | None) -> dict[str, str]:
        request_id = label(self.envelope.id)
        attributes = f"request_id={request_id}"
        if adapter:
            attributes += f";adapter={adapter}"
        return {
            "Content-Type": content_type or JSON,
            "X-Request-Id": request_id,
            CUSTOM_ATTRIBUTES: attributes,
        }

    def error_body(self, error: RequestError) -> bytes:
        if self._route_error:
            return orjson.dumps(self._route_error(error))
        # Lines and a dynamic batch's members share their headers, so the body must give the id.
        shares_headers = self._settings.reply_style == "dynamic" or self._raw.is_line
        return djl_error_body(error, self.envelope.alias if shares_headers else None)

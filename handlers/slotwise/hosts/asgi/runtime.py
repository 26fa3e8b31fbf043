"""SageMaker's runtime API in front of `/invocations`, so that boto3 needs only `endpoint_url`."""

import struct
import zlib

import orjson
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from slotwise.service.service import Service

Headers = dict[bytes, bytes]
_STRING = b"\x07"  # the type of a header's value in an event stream
_PART_HEADERS = b"".join(
    bytes([len(name)]) + name + _STRING + struct.pack(">H", len(value)) + value
    for name, value in (
        (b":event-type", b"PayloadPart"),
        (b":content-type", b"application/octet-stream"),
        (b":message-type", b"event"),
    )
)


def _payload_part(data: bytes) -> bytes:
    """Frame bytes as one message of AWS's event stream. Each half ends in a checksum."""
    prelude = struct.pack(">II", 16 + len(_PART_HEADERS) + len(data), len(_PART_HEADERS))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + _PART_HEADERS + data
    return message + struct.pack(">I", zlib.crc32(message))


def _model_error(status: int, body: bytes) -> bytes:
    text, side = body.decode(errors="replace"), "server" if status >= 500 else "client"
    summary = f'Received {side} error ({status}) from primary with message "{text}".'
    return orjson.dumps({"Message": summary, "OriginalStatusCode": status, "OriginalMessage": text})


class _Reply:
    """Passes on what the container sends, as SageMaker would."""

    def __init__(self, send: Send, as_events: bool) -> None:
        self._send, self._as_events, self._status = send, as_events, 200
        self._retry: Headers = {}

    async def _start(self, status: int, headers: Headers) -> None:
        start = {"type": "http.response.start", "status": status}
        await self._send({**start, "headers": list(headers.items())})

    async def _fail(self, status: int, body: bytes) -> None:
        headers = {b"content-type": b"application/json", b"x-amzn-errortype": b"ModelError"}
        await self._start(424, {**headers, **self._retry})
        await self._send({"type": "http.response.body", "body": _model_error(status, body)})

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._status, headers = message["status"], dict(message["headers"])
            self._retry = {name: value for name, value in headers.items() if name == b"retry-after"}
            if self._as_events:
                headers.pop(b"content-length", None)
                headers[b"x-amzn-sagemaker-content-type"] = headers[b"content-type"]
                headers[b"content-type"] = b"application/vnd.amazon.eventstream"
            if self._status == 200:
                await self._start(200, headers)
        elif self._status != 200:
            await self._fail(self._status, message["body"])
        elif self._as_events and message["body"]:
            await self._send({**message, "body": _payload_part(message["body"])})
        else:
            await self._send(message)


class Runtime:
    """Any endpoint name is accepted. With LoRA on, a component is the base model or an adapter."""

    def __init__(self, invoke: ASGIApp, service: Service, as_events: bool) -> None:
        self._invoke, self._adapters, self._as_events = invoke, service.adapters, as_events
        self._has_adapters = service.settings.enable_lora and not service.settings.peft_folder

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers: Headers = dict(scope["headers"])
        component = headers.get(b"x-amzn-sagemaker-inference-component", b"")
        if self._has_adapters and not self._adapters.is_base(component.decode("latin-1")):
            headers[b"x-amzn-sagemaker-adapter-identifier"] = component
        if self._as_events:
            headers[b"x-amzn-sagemaker-forwarded-api"] = b"InvokeEndpointWithResponseStream"
        reply = _Reply(send, self._as_events)
        await self._invoke({**scope, "headers": list(headers.items())}, receive, reply)

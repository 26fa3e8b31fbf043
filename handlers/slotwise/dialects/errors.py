"""The shapes in which a failure is written."""

import orjson

from slotwise.common.errors import ErrorKind, RequestError
from slotwise.common.types import Json

# Java writes a failure's body itself and escapes these. Every host then sends the same bytes.
_AS_JAVA = [(char.encode(), b"\\u%04x" % ord(char)) for char in "<>&='"]
_OPENAI_CODES = {
    ErrorKind.TOO_LONG: "context_length_exceeded",
    ErrorKind.OVERLOADED: "rate_limit_exceeded",
}
_VLLM_TYPES = {400: "BadRequestError", 404: "NotFoundError", 500: "InternalServerError"}


def flat_error(error: RequestError) -> Json:
    return {"error": error.message, "code": error.status}


def djl_error_body(error: RequestError, request_id: str | None = None) -> bytes:
    body = flat_error(error)
    if request_id is not None:
        body["request_id"] = request_id
    encoded = orjson.dumps(body)
    for char, escape in _AS_JAVA:
        encoded = encoded.replace(char, escape)
    return encoded


def openai_error(error: RequestError) -> Json:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    code = _OPENAI_CODES.get(error.kind)
    if error.status == 404 and error.param in ("model", "adapter"):
        code = "model_not_found"
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": code}}


def vllm_error(error: RequestError) -> Json:
    """vLLM's own server has OpenAI's keys, with the status as the code."""
    kind = _VLLM_TYPES.get(error.status) or _VLLM_TYPES[400 if error.status < 500 else 500]
    inner = {"message": error.message, "type": kind, "param": error.param, "code": error.status}
    return {"error": inner}

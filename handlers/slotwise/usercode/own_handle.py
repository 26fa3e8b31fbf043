"""A model.py's own `handle`, which LMI's async mode asks first and which may pass a request on.

It answers with djl_python's Output, or an async generator of them. Each holds one encoded map of
`data`, `last`, `code` and `error`, as `djl_python.async_utils` builds it.
"""

import inspect
import struct
from collections.abc import AsyncIterator
from typing import Any

from slotwise.common import logs
from slotwise.common.context import current_request
from slotwise.common.errors import LoadError, RequestError, describe
from slotwise.protocol.dialect import RawRequest, Reply
from slotwise.settings.model import Settings
from slotwise.usercode import djl_classes
from slotwise.usercode.discovery import Function

_FAILED = 424  # the status that LMI gives an exception from this function


def _decode(output: Any) -> dict[str, bytes]:
    data, at, texts = bytes(output.content.values[0]), 2, []
    for _ in range(2 * struct.unpack_from(">h", data)[0]):
        (size,) = struct.unpack_from(">i", data, at)
        texts.append(data[at + 4 : at + 4 + size])
        at += 4 + size
    return {key.decode(): value for key, value in zip(texts[::2], texts[1::2], strict=True)}


def _piece(output: Any) -> Reply:
    try:
        fields = _decode(output)
        status = int(fields.get("code", 200))
    except (AttributeError, LookupError, TypeError, ValueError, struct.error):
        message = "model.py's handle must return None, or what djl_python.async_utils builds"
        raise RequestError(message, 500) from None
    if status >= 300:
        raise RequestError(fields.get("error", b"").decode(errors="replace"), status)
    headers = {
        "Content-Type" if name.lower() == "content-type" else name: " ".join(str(value).split())
        for name, value in output.properties.items()
        if name != "request_tracking_id"
    }
    return Reply(fields.get("data", b""), headers)


def _failure(error: BaseException) -> RequestError:
    logs.about_request("model.py's handle raised", error)
    return RequestError(f"model.py's handle raised {describe(error)}", _FAILED)


async def _pieces(result: Any) -> AsyncIterator[Reply]:
    if not inspect.isasyncgen(result):
        yield _piece(result)
        return
    try:
        async for output in result:
            yield _piece(output)
    except RequestError:
        raise
    except (Exception, SystemExit) as error:
        raise _failure(error) from None


class OwnHandle:
    def __init__(self, function: Function) -> None:
        self._function = function

    async def announce_load(self, settings: Settings) -> None:
        """As in LMI, the first call has no content, and the settings as its properties."""
        properties = {**settings.properties, "model_dir": str(settings.model_dir)}
        try:
            await self._function(djl_classes.new_input(properties, None))
        except (Exception, SystemExit) as error:
            raise LoadError(f"model.py's handle raised {describe(error)} at load") from error

    async def __call__(self, raw: RawRequest) -> AsyncIterator[Reply] | None:
        inputs = djl_classes.new_input({**raw.headers, "requestId": current_request().id}, raw.body)
        try:
            result = await self._function(inputs)
        except (Exception, SystemExit) as error:
            raise _failure(error) from None
        if result is not None:
            return _pieces(result)
        # It may have changed the request before it passed it on.
        raw.headers.update({name.lower(): str(value) for name, value in inputs.properties.items()})
        raw.body = inputs.content.get("data") or b""
        return None

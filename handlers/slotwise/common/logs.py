"""The log: one line an event, safe to hand a caller's words."""

import logging
import sys
from typing import Any, TextIO
from urllib.parse import quote

import orjson

from slotwise.common import limits
from slotwise.common.context import CURRENT

log = logging.getLogger("slotwise")

# DJL reads the worker's output and acts on these, so a caller must not get them printed.
DJL_SIGNALS = {
    "[METRICS]": "[metrics]",
    "Python engine started.": "Python engine started%2E",
    "ModelServerTelemetry:": "ModelServerTelemetry%3A",
}


def label(text: str) -> str:
    """Percent-encode a caller's word so that it cannot end a header, a line or an attribute."""
    encoded = quote(text[: limits.ID_LENGTH], safe=":/@+", errors="replace")
    if len(encoded) <= limits.ID_LENGTH:
        return encoded
    # Cut before an escape that would not fit, and before the other bytes of its character.
    end = limits.ID_LENGTH
    if "%" in encoded[end - 2 : end]:
        end = encoded.rindex("%", 0, end)
    while encoded[end : end + 2] in ("%8", "%9", "%A", "%B"):
        end -= 3
    return encoded[:end]


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        facts: dict[str, Any] = dict(getattr(record, "facts", {}))
        if record.exc_info:
            facts["traceback"] = self.formatException(record.exc_info)
        message = " ".join(record.getMessage().splitlines())
        if self._as_json:
            head = {"time": round(record.created, 3), "level": record.levelname, "message": message}
            line = _json({**head, **facts})
        else:
            pairs = [f"{key}={_plain(value)}" for key, value in facts.items()]
            line = " ".join([record.levelname, message, *pairs])
        for signal, harmless in DJL_SIGNALS.items():
            line = line.replace(signal, harmless)
        return line


def _json(value: Any) -> str:
    try:
        text = orjson.dumps(value).decode()
    except TypeError:  # a lone surrogate, out of user code
        text = orjson.dumps(ascii(value)).decode()
    return text if text.isascii() else "\\n".join(text.splitlines())


def _plain(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, str) and (" " in value or not value.isprintable()):
        return _json(value)
    return str(value)


def configure(as_json: bool = False, stream: TextIO | None = None) -> None:
    handler = logging.StreamHandler(stream or sys.stdout)
    handler.setFormatter(_Formatter(as_json))
    log.handlers = [handler]
    log.propagate = False
    log.setLevel(logging.INFO)


def write_bare(line: bytes) -> None:
    """Write a line that has no level in front of it where the log goes, past any filter."""
    for handler in log.handlers:
        if isinstance(handler, logging.StreamHandler):
            handler.stream.buffer.write(line)
            handler.stream.buffer.flush()


def about_request(message: str, error: BaseException | None = None) -> None:
    """Log something about the current request, with its id."""
    level = logging.ERROR if error else logging.WARNING
    facts = {"id": label(str(CURRENT.get().id))}  # a hook may have set it to any object
    log.log(level, "%s", message, exc_info=error, extra={"facts": facts})

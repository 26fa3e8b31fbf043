"""The three ways to fail: one request, the engine, or the load."""

import difflib
import enum
import json
import re
from collections.abc import Iterable, Mapping

_LONGEST_MESSAGE = 600
CLOSED = 499  # nginx's "client closed request", which is also used for aborts
RETRYABLE = (429, 503)


class ErrorKind(enum.Enum):
    """Whose fault a failure is. Each dialect has its own words for these."""

    INVALID = enum.auto()
    TOO_LONG = enum.auto()  # invalid, because the prompt does not fit the context
    OVERLOADED = enum.auto()
    OTHER = enum.auto()


_KINDS = {400: ErrorKind.INVALID, 429: ErrorKind.OVERLOADED}


def printable(text: str) -> str:
    """Replace control characters, which could break a header or move a terminal's cursor."""
    return "".join(char if char.isprintable() else "?" for char in text)


class RequestError(Exception):
    """A failure of one request, with the status and the single line that its caller gets."""

    def __init__(self, message: str, status: int = 400, param: str | None = None) -> None:
        # DJL makes the message an HTTP reason phrase, where a line break turns the reply into 500.
        line = " ".join(message[: 4 * _LONGEST_MESSAGE].split())[:_LONGEST_MESSAGE]
        self.message = printable(line)
        self.status = status
        self.logged = self.message  # replaced where the message may quote the prompt
        self.param = param
        self.kind = _KINDS.get(status, ErrorKind.OTHER)
        self.retry_after = 1  # seconds, for a status in RETRYABLE
        super().__init__(self.message)

    @property
    def headers(self) -> dict[str, str]:
        return {"Retry-After": str(self.retry_after)} if self.status in RETRYABLE else {}

    def __copy__(self) -> "RequestError":
        """Return an error of the same class with no traceback, for one more request to raise."""
        copied = type(self).__new__(type(self), self.message)
        vars(copied).update(vars(self))
        return copied

    def for_caller(self, spellings: Mapping[str, str]) -> "RequestError":
        """Return a copy that names its field as the caller did, and has no traceback.

        A traceback would keep the whole request in memory.
        """
        message, logged, param = self.message, self.logged, self.param
        name = re.split(r"[.\[]", param or "")[0]
        if param and name in spellings:
            word = re.compile(rf"\b{re.escape(name)}\b")
            message, logged, param = (
                word.sub(lambda _: spellings[name], text, count=1)
                for text in (message, logged, param)
            )
        copied = RequestError(message, self.status, param)
        copied.logged, copied.kind, copied.retry_after = logged, self.kind, self.retry_after
        return copied


class Refuse(RequestError):
    """Raise this in an `on_caller` or `on_request` hook to answer with a status and a message."""

    def __init__(self, status: int, message: str) -> None:
        if type(status) is not int or not 400 <= status <= 599:
            raise ValueError(f"Refuse takes a status from 400 to 599 first, got {status!r}")
        super().__init__(str(message), status)


class UnrenderableError(RequestError):
    """A chat template refused the messages. Its reason may quote them, so it is not logged."""

    def __init__(self, reason: Exception, by: str = "the chat template") -> None:
        super().__init__(f"messages were refused by {by}: {reason}", param="messages")
        self.logged = f"messages were refused by {by} ({type(reason).__name__})"


class EngineDeadError(RequestError):
    """The engine will serve nothing more."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"the engine has stopped: {reason}", 503)


class NotFiniteError(RequestError):
    """The model's numbers overflowed for one request."""

    def __init__(self) -> None:
        super().__init__("the model's output for this request is not finite", 500)


class ShuttingDownError(RequestError):
    def __init__(self) -> None:
        super().__init__("the server is shutting down", 503)


class LoadError(Exception):
    """The model cannot be served as configured. The message says what to change."""


def show(value: object) -> str:
    """Quote a caller's value briefly. Containers are only named: they may hold a prompt."""
    if isinstance(value, dict):
        return "an object"
    if isinstance(value, list):
        return "a list"
    if isinstance(value, str) and len(value) > 64:
        value = value[:61] + "..."
    return json.dumps(value, ensure_ascii=False, default=lambda other: type(other).__name__)


def describe(error: BaseException) -> str:
    """Name an exception that came from someone else's code."""
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__


def nearest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Find the known name that `name` was most likely meant to be."""
    wanted = name[:80].lower().replace("-", "_")
    by_lower = {candidate.lower(): candidate for candidate in known}
    matches = difflib.get_close_matches(wanted, by_lower, n=1, cutoff=cutoff)
    return by_lower[matches[0]] if matches else None

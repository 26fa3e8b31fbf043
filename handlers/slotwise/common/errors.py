"""The three ways to fail: one request, the engine, or the load."""

import difflib
import json
from collections.abc import Iterable

_LONGEST_MESSAGE = 600


class RequestError(Exception):
    """A failure of one request, with the status and the single line that its caller gets."""

    def __init__(self, message: str, status: int = 400, param: str | None = None) -> None:
        # DJL makes the message an HTTP reason phrase, where a line break turns the reply into 500.
        line = " ".join(message[: 4 * _LONGEST_MESSAGE].split())[:_LONGEST_MESSAGE]
        self.message = "".join(c if c.isprintable() else "?" for c in line)
        self.status = status
        self.logged = self.message  # replaced where the message may quote the prompt
        self.param = param
        super().__init__(self.message)


class UnrenderableError(RequestError):
    """A chat template refused the messages. Its reason may quote them, so it is not logged."""

    def __init__(self, reason: Exception) -> None:
        super().__init__(f"messages were refused by the chat template: {reason}", param="messages")
        self.logged = f"messages were refused by the chat template ({type(reason).__name__})"


class EngineDeadError(RequestError):
    """The engine will serve nothing more."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"the engine has stopped: {reason}", 503)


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

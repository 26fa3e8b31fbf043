"""Sends a row until it gets an answer that is about the row, and not about the target's state."""

import contextlib
import email.utils
import random
import time

from slotwise.sagemaker.client import Client, Request
from slotwise.sending.replies import NO_ANSWER, Reply
from slotwise.sending.send import send

_TRANSIENT = (NO_ANSWER, 429, 502, 503, 504)
_FIRST_DELAY, _MAX_DELAY = 0.5, 30.0  # seconds


def is_about_row(reply: Reply) -> bool:
    """Only such a reply is kept. After any other, the row is left for the next run."""
    return reply.status not in (*_TRANSIENT, 401)


def _asked_delay(retry_after: str | None) -> float:
    """Read Retry-After, which is a number of seconds or an HTTP date."""
    with contextlib.suppress(ValueError):
        return float(retry_after or 0)
    date = email.utils.parsedate_tz(retry_after)
    with contextlib.suppress(ValueError, OverflowError):
        return email.utils.mktime_tz(date) - time.time() if date else 0.0
    return 0.0


class Retrier:
    def __init__(self, client: Client, seconds: float) -> None:
        self._client, self._seconds = client, seconds
        self._has_replied = False

    def send(self, request: Request) -> Reply:
        """Back off exponentially, with jitter. Return the last reply once the time is used up."""
        reply, backoff = send(self._client, request), _FIRST_DELAY
        deadline = time.monotonic() + self._seconds
        # A target that has never replied probably has a wrong name, which waiting does not mend.
        if reply.status != NO_ANSWER:
            self._has_replied = True
        while reply.status in _TRANSIENT and self._has_replied:
            delay = max(backoff * random.uniform(0.5, 1), _asked_delay(reply.retry_after))
            left = deadline - time.monotonic()
            if delay > left:
                # The wait still applies to the row that takes this one's place.
                time.sleep(max(left, 0))
                break
            time.sleep(delay)
            reply, backoff = send(self._client, request), min(2 * backoff, _MAX_DELAY)
        return reply

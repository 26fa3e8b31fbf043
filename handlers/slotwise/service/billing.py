"""Calls model.py's `on_finish` for each request, in order, on a thread that no reply waits for."""

import queue
import threading
from collections.abc import Callable

from slotwise.common.context import CURRENT, RequestContext, Usage
from slotwise.common.logs import label, log
from slotwise.service.outcome import Outcome

_MAX_WAITING = 200_000
_CLOSE_SECONDS = 5.0


class Billing:
    def __init__(self, hook: Callable[[Usage], object]) -> None:
        self._hook = hook
        self._waiting: queue.SimpleQueue[Usage | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="slotwise-finish", daemon=True)
        self._thread.start()

    def request_ended(self, outcome: Outcome) -> None:
        if self._waiting.qsize() < _MAX_WAITING:
            self._waiting.put(outcome.usage)
        else:
            log.error("model.py's on_finish is too far behind to be told of %s", outcome.id)

    def count(self, event: str) -> None:
        """It bills requests alone."""

    def _serve(self) -> None:
        while usage := self._waiting.get():
            CURRENT.set(RequestContext(usage.id, usage.adapter, tenant=usage.tenant))
            try:
                self._hook(usage)
            except BaseException:  # nothing may end this thread, or later requests go unbilled
                log.exception("model.py's on_finish raised for %s", label(usage.id))

    def close(self) -> None:
        """Wait a while for the calls that are left."""
        self._waiting.put(None)
        self._thread.join(_CLOSE_SECONDS)
        if self._thread.is_alive():
            log.error("model.py's on_finish was not told of %d requests", self._waiting.qsize())

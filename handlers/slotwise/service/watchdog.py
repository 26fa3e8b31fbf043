"""Notices an engine that has work but returns nothing."""

from dataclasses import dataclass

from slotwise.common.logs import log
from slotwise.protocol.engine import Engine


@dataclass(slots=True)
class Progress:
    steps: int = 0  # that the engine has returned so far


class Watchdog:
    """It counts ticks, not the clock: time in which the loop was blocked is not the engine's."""

    def __init__(self, stall_timeout: float, progress: Progress) -> None:
        self._timeout, self._progress = stall_timeout, progress
        self.tick_seconds = min(0.5, stall_timeout / 2 or 0.5)
        self.reset()

    def reset(self) -> None:
        self._seen, self._silent, self._loading = self._progress.steps, 0.0, 0.0

    async def tick(self, engine: Engine, has_work: bool, is_loading: bool) -> str | None:
        """Say why the engine counts as stalled, if it does."""
        is_silent = has_work and self._progress.steps == self._seen
        self._silent = self._silent + self.tick_seconds if is_silent else 0.0
        self._loading = self._loading + self.tick_seconds if is_loading else 0.0
        self._seen = self._progress.steps
        if not 0 < self._timeout < max(self._silent, self._loading):
            return None
        was_loading = self._loading > self._timeout
        what = "an adapter's loading or unloading has not ended" if was_loading else "no token"
        reason = f"{what} for {self._timeout:g} s (option.stall_timeout)"
        self.reset()
        if await engine.is_working() or not (was_loading or self._progress.steps == self._seen):
            log.warning("%s, but the engine is still working", reason)
            return None
        return reason

"""Stateful sessions. SageMaker does the routing, so a session is only an id that expires.

Each is a file whose modification time is its expiry, and whose text is its tenant. So every worker
sees the same sessions, and a restarted one still has them. When option.max_sessions are open, the
tenant that has the most loses its newest.
"""

import contextlib
import os
import re
import tempfile
import threading
import time
import uuid
from pathlib import Path

from slotwise.common.errors import RequestError, show
from slotwise.scheduling.budget import Budget
from slotwise.settings.model import Settings
from slotwise.settings.tenants import BASE_TENANT

_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_SUFFIX = ".session"
# With more than a few sessions, listing them gets this share of the time, or it would be quadratic.
_FEW, _RELIST_SHARE = 64, 0.1


class Sessions:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._opening = settings, threading.Lock()
        shared = "/dev/shm" if os.path.isdir("/dev/shm") else tempfile.gettempdir()
        self._folder = settings.model_dir / (
            settings.sessions_path or f"{shared}/slotwise_sessions"
        )
        self._budget: Budget[str] = Budget(settings.max_sessions)
        self._counted: set[str] = set()
        self._closed: list[str] = []  # by the event loop, which must not wait for the lock
        self._relist_at = 0.0

    def _require(self) -> None:
        if not self._settings.enable_stateful_sessions:
            raise RequestError("sessions are refused: option.enable_stateful_sessions is false")

    def _file(self, session: str) -> Path:
        return self._folder / f"{session}{_SUFFIX}"

    def _relist(self) -> None:
        """Delete the expired sessions, and count those that other workers have opened."""
        live, began = set(), time.monotonic()
        for file in self._folder.glob(f"*{_SUFFIX}"):
            with contextlib.suppress(FileNotFoundError):
                if file.stat().st_mtime < time.time():
                    file.unlink()
                    continue
                if file.stem not in self._counted:
                    self._budget.add(
                        file.read_text("utf-8", "replace") or BASE_TENANT, file.stem, 1
                    )
                live.add(file.stem)
        for session in self._counted - live:
            self._budget.remove(session)
        self._counted = live
        self._relist_at = began + (time.monotonic() - began) / _RELIST_SHARE

    def open(self, tenant: str) -> tuple[str, float]:
        """Return a new session's id and its expiry. It lists a folder, so call it on a thread."""
        self._require()
        session, expires = str(uuid.uuid4()), time.time() + self._settings.sessions_expiration
        try:
            with self._opening:
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                if len(self._counted) < _FEW or time.monotonic() >= self._relist_at:
                    self._relist()
                self._make_room(tenant)
                # Another worker would delete it, if it saw it before its expiry was set.
                draft = self._folder / session
                draft.write_text(tenant, "utf-8", "replace")
                os.utime(draft, (expires, expires))
                draft.rename(self._file(session))
                self._budget.add(tenant, session, 1)
                self._counted.add(session)
        except OSError as error:
            reason = f"option.sessions_path cannot be written: {error.strerror}"
            raise RequestError(reason, 500) from None
        return session, expires

    def _make_room(self, tenant: str) -> None:
        while self._closed:
            self._budget.remove(self._closed.pop())
        victims = self._budget.victims(tenant, 1)
        if victims is None:
            maximum = self._budget.maximum
            raise RequestError(f"{maximum} sessions are open (option.max_sessions)", 429)
        for victim in victims:
            self._file(victim).unlink(missing_ok=True)
            self._budget.remove(victim)

    def check(self, session: str) -> None:
        self._require()
        with contextlib.suppress(OSError):
            if _ID.fullmatch(session) and self._file(session).stat().st_mtime >= time.time():
                return
        raise RequestError(f"the session {show(session)} is unknown, closed or expired")

    def close(self, session: str) -> None:
        self.check(session)
        self._file(session).unlink(missing_ok=True)
        self._closed.append(session)

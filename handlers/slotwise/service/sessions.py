"""Stateful sessions. SageMaker does the routing, so a session is only an id that expires.

Each is an empty file whose modification time is its expiry. So every worker sees the same sessions,
and a restarted one still has them.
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
from slotwise.settings.model import Settings

_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_SUFFIX = ".session"


class Sessions:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._opening = settings, threading.Lock()
        shared = "/dev/shm" if os.path.isdir("/dev/shm") else tempfile.gettempdir()
        self._folder = settings.model_dir / (
            settings.sessions_path or f"{shared}/slotwise_sessions"
        )

    def _require(self) -> None:
        if not self._settings.enable_stateful_sessions:
            raise RequestError("sessions are refused: option.enable_stateful_sessions is false")

    def _file(self, session: str) -> Path:
        return self._folder / f"{session}{_SUFFIX}"

    def _count(self) -> int:
        return sum(name.endswith(_SUFFIX) for name in os.listdir(self._folder))

    def _sweep(self) -> None:
        for file in self._folder.glob(f"*{_SUFFIX}"):
            with contextlib.suppress(FileNotFoundError):
                if file.stat().st_mtime < time.time():
                    file.unlink()

    def open(self) -> tuple[str, float]:
        """Return a new session's id and its expiry. It lists a folder, so call it on a thread."""
        self._require()
        session, most = str(uuid.uuid4()), self._settings.max_sessions
        expires = time.time() + self._settings.sessions_expiration
        try:
            with self._opening:
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                if self._count() >= most:
                    self._sweep()
                    if self._count() >= most:
                        raise RequestError(f"{most} sessions are open (option.max_sessions)", 429)
                self._file(session).touch()
                os.utime(self._file(session), (expires, expires))
        except OSError as error:
            reason = f"option.sessions_path cannot be written: {error.strerror}"
            raise RequestError(reason, 500) from None
        return session, expires

    def check(self, session: str) -> None:
        self._require()
        with contextlib.suppress(OSError):
            if _ID.fullmatch(session) and self._file(session).stat().st_mtime >= time.time():
                return
        raise RequestError(f"the session {show(session)} is unknown, closed or expired")

    def close(self, session: str) -> None:
        self.check(session)
        self._file(session).unlink(missing_ok=True)

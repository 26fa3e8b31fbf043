"""A child process that answers each line with a line, for work that may crash or never end."""

import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path


class ChildLostError(Exception):
    """The process has ended, or has been killed for its silence. The next call starts another."""

    exit_code: int | None = None  # negative for a signal


class Child:
    """Runs a script from its first call on. One thread may use it at a time."""

    def __init__(
        self, script: Path, *arguments: str, variables: Mapping[str, str] | None = None
    ) -> None:
        self._command = [sys.executable, str(script), *arguments]
        self._variables = {"PYTHONUTF8": "1", **(variables or {})}
        self.process: subprocess.Popen[bytes] | None = None

    @property
    def is_running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def start(self) -> None:
        if not self.is_running:
            self.close()
            self.process = subprocess.Popen(
                self._command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                env={**os.environ, **self._variables},
                start_new_session=True,  # so that `close` also reaches its own children
            )

    def ask(self, line: bytes, seconds: float) -> bytes:
        self.start()
        process = self.process
        assert process
        try:
            return self._exchange(line + b"\n", time.monotonic() + seconds)
        except ChildLostError as error:
            self.close()
            error.exit_code = process.returncode
            raise

    def _exchange(self, line: bytes, deadline: float) -> bytes:
        """The write is under the deadline too, since a frozen process stops reading."""
        assert self.process and self.process.stdin and self.process.stdout
        writing, reading = self.process.stdin.fileno(), self.process.stdout.fileno()
        os.set_blocking(writing, False)
        poller = select.poll()
        poller.register(writing, select.POLLOUT)
        poller.register(reading, select.POLLIN)
        unsent, answer = memoryview(line), bytearray()
        while not answer.endswith(b"\n"):
            ready = dict(poller.poll(max(deadline - time.monotonic(), 0) * 1000))
            if not ready:
                raise ChildLostError("it did not answer in time")
            if reading in ready:
                data = os.read(reading, 1 << 20)
                if not data:
                    raise ChildLostError("it has ended")
                answer += data
            else:
                try:
                    unsent = unsent[os.write(writing, unsent) :]
                except BrokenPipeError:
                    raise ChildLostError("it has ended") from None
                if not unsent:
                    poller.unregister(writing)
        return bytes(answer[:-1])

    def close(self) -> None:
        process, self.process = self.process, None
        if process:
            with process:  # closes the pipes, and waits
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)

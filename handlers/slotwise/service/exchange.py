"""One request from its arrival to its last byte, as its host and the service see it.

It is running until its task ends, or until `stop` cancels the task. Either way the service then
closes its buffer, exactly once, and releases its adapters.
"""

import asyncio
import time
import uuid
from collections import abc
from collections.abc import Callable

from slotwise.common.context import Caller, RequestContext
from slotwise.common.errors import RequestError
from slotwise.intake.leases import Lease
from slotwise.protocol.dialect import RawRequest, Renderer, Reply
from slotwise.protocol.events import Output
from slotwise.service.buffer import ReplyBuffer
from slotwise.service.checked_generation import CheckedGeneration
from slotwise.service.generation import Generation
from slotwise.service.pooling import Pooling
from slotwise.wire import headers

AnyRun = Generation | CheckedGeneration | Pooling


class Exchange:
    def __init__(self, raw: RawRequest, buffer: ReplyBuffer, lease: Lease) -> None:
        self.raw, self.buffer, self.lease = raw, buffer, lease
        self.arrived = time.monotonic()
        request_id = headers.request_id(raw.headers) or raw.host_id or str(uuid.uuid4())
        self.context = RequestContext(request_id)
        self.task: asyncio.Task[bytes] | None = None
        self.stopped_by: RequestError | None = None
        # A host that may be slow to send a reply sets this. It must then drop the connection.
        self.on_dropped: Callable[[], object] | None = None
        self._timer: asyncio.TimerHandle | None = None
        # What the stages have found so far, for the reply's headers, aborts and the log.
        self.caller: Caller | None = None
        self.body_id: str | None = None
        self.tenant: str | None = None
        self.operation: str | None = None
        self.spellings: dict[str, str] = {}
        self.renderer: Renderer | None = None
        self.runs: abc.Sequence[AnyRun] = ()
        self.prepaid_tokens = 0

    @property
    def id(self) -> str:
        return str(self.context.id)

    @property
    def outputs(self) -> list[Output]:
        return [run.output for run in self.runs]

    def set_headers(self, content_type: str | None = None) -> None:
        attributes = {"adapter": self.lease.label, "adapter_version": self.lease.version_label}
        self.buffer.headers = headers.reply_headers(self.id, attributes, content_type)

    def answer(self, reply: Reply) -> bytes:
        """Take the headers of a reply that no renderer wrote, and return its bytes."""
        if not self.buffer.written:
            self.set_headers()
            self.buffer.headers.update(reply.headers)
        return reply.data

    def stop(self, error: RequestError) -> bool:
        """End the request with `error`, unless it is already ending. Call it on the loop."""
        if self.buffer.done and self.buffer.unsent and self.on_dropped:
            self.buffer.chunks.clear()
            self.on_dropped()
        if self.stopped_by or not self.task or self.task.done():
            return False
        streams = self.renderer and self.renderer.streams
        if streams and self.runs and all(output.finished for output in self.outputs):
            return False  # its last record is out, and no error may follow that
        self.stopped_by = error
        self.task.cancel()
        return True

    def set_deadline(self, seconds: float | None) -> None:
        """The seconds count from the request's arrival."""
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if seconds:
            error = RequestError(f"the request passed its timeout of {seconds:g} s", 408, "timeout")
            remaining = self.arrived + seconds - time.monotonic()
            self._timer = asyncio.get_running_loop().call_later(remaining, self.stop, error)

    def forget(self) -> None:
        """Free the prompts and tokens now, since this object may live until garbage collection."""
        self.set_deadline(None)
        self.task, self.renderer, self.runs = None, None, ()
        self.raw.body, self.raw.upload = b"", None

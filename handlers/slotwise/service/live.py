"""One request from its arrival to its last byte: who it is, what it holds, and how it ended.

It is running until its task ends, or until `stop` cancels the task. Either way the service then
closes its buffer, exactly once, and releases its adapters.
"""

import asyncio
import time
from collections import abc

from slotwise.adapters.registration import Registration
from slotwise.common import limits
from slotwise.common.context import RequestContext
from slotwise.common.errors import RequestError
from slotwise.common.logs import label
from slotwise.protocol.dialect import Renderer, Reply, RequestReader, UserCode
from slotwise.protocol.engine import Adapter
from slotwise.protocol.events import Output
from slotwise.service.buffer import ReplyBuffer
from slotwise.service.generation import Generation
from slotwise.service.metrics import Outcome, tenant_label
from slotwise.service.pooling import Pooling
from slotwise.settings.tenants import UNKNOWN_TENANT

CLOSED = 499  # nginx's "client closed request", which is also used for aborts


class LiveRequest:
    def __init__(self, reader: RequestReader, buffer: ReplyBuffer) -> None:
        self.reader, self.envelope, self.buffer = reader, reader.envelope, buffer
        self.arrived = time.monotonic()
        self.context = RequestContext(self.envelope.id, tenant=self.envelope.tenant)
        self.tenant = self.envelope.tenant or UNKNOWN_TENANT  # as far as it is known yet
        self.pending_as: str | None = None
        # One for all prompts, or one for each. None is the base model.
        self.adapters: list[Registration | None] = []
        self.code: UserCode | None = None
        self.is_large = False  # reading it would hold up the event loop
        self.spellings: dict[str, str] = {}
        self.generations: abc.Sequence[Generation | Pooling] = []
        self.renderer: Renderer | None = None
        self.task: asyncio.Task[bytes] | None = None
        self.stopped_by: RequestError | None = None
        self._timer: asyncio.TimerHandle | None = None

    @property
    def outputs(self) -> list[Output]:
        return [generation.output for generation in self.generations]

    @property
    def adapter_label(self) -> str | None:
        names = dict.fromkeys(label(entry.name) for entry in self.adapters if entry)
        return ",".join(names)[: 2 * limits.ID_LENGTH] or None

    def set_headers(self, content_type: str | None = None) -> None:
        self.buffer.headers = self.reader.reply_headers(self.adapter_label, content_type)

    def answer(self, reply: Reply) -> bytes:
        """Take the headers of a reply that no renderer wrote, and return its bytes."""
        if not self.buffer.written:
            self.set_headers()
            self.buffer.headers.update(reply.headers)
        return reply.data

    def adapters_for(self, prompts: int) -> list[Adapter | None]:
        if len(self.adapters) not in (1, prompts):
            raise RequestError(
                f"adapters has {len(self.adapters)} names for {prompts} prompts; "
                "send one, or one for each",
                param="adapters",
            )
        return [entry.adapter if entry else None for entry in self.adapters]

    def stop(self, error: RequestError) -> bool:
        """End the request with `error`, unless it is already ending. Call it on the loop."""
        if self.stopped_by or not self.task or self.task.done():
            return False
        streams = self.renderer and self.renderer.streams
        if streams and self.generations and all(output.finished for output in self.outputs):
            return False  # its last record is out, and no error may follow that
        self.stopped_by = error
        self.task.cancel()
        return True

    def expire_after(self, seconds: float) -> None:
        """Set the deadline, counted from the request's arrival."""
        if self._timer:
            self._timer.cancel()
        error = RequestError(f"the request passed its timeout of {seconds:g} s", 408, "timeout")
        remaining = self.arrived + seconds - time.monotonic()
        self._timer = asyncio.get_running_loop().call_later(remaining, self.stop, error)

    def forget(self) -> None:
        """Free the prompts and tokens now, since this object may live until garbage collection."""
        if self._timer:
            self._timer.cancel()
        self.task, self._timer, self.renderer, self.generations = None, None, None, []
        del self.reader

    def outcome(self, error: RequestError | None, with_prompt: bool) -> Outcome:
        outputs = self.outputs
        begun = [generation for generation in self.generations if generation.first_token_at]
        finish = "none"
        if error:
            finish = {408: "timeout", CLOSED: "abort"}.get(error.status, "error")
        elif outputs and outputs[0].finished:
            finish = outputs[0].finished.reason.value
        queued = [generation.scheduled_at - self.arrived for generation in begun]
        first_tokens = [generation.first_token_at - self.arrived for generation in begun]
        return Outcome(
            id=label(self.context.id),
            adapter=self.adapter_label,
            tenant=tenant_label(self.tenant),
            status=error.status if error else 200,
            finish=finish,
            prompt_tokens=sum({out.prompt.index: out.prompt.length for out in outputs}.values()),
            output_tokens=sum(len(output.ids) for output in outputs),
            queue_seconds=min(queued, default=None),
            first_token_seconds=min(first_tokens, default=None),
            total_seconds=time.monotonic() - self.arrived,
            error=error.logged if error else None,
            prompt=outputs[0].prompt_text if with_prompt and outputs else None,
        )

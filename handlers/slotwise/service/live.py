"""One request from arrival to its last byte: who it is, what it holds, and how it ended."""

import asyncio
import time
import uuid

from slotwise.adapters.registration import Registration
from slotwise.admission.call import Reply
from slotwise.admission.fields import Fields
from slotwise.common import limits
from slotwise.common.checks import short_string
from slotwise.common.context import RequestContext
from slotwise.common.errors import RequestError
from slotwise.common.logs import label
from slotwise.common.types import Json
from slotwise.protocol.dialect import RawRequest
from slotwise.service.buffer import JSON, ReplyBuffer
from slotwise.service.metrics import Outcome
from slotwise.text.generation import Generation

CUSTOM_ATTRIBUTES = "X-Amzn-SageMaker-Custom-Attributes"
_ID_HEADERS = ("x-request-id", "x-amzn-sagemaker-inference-id")
CLOSED = 499  # nginx's status for a request that its own side gave up


def body_id(body: Json) -> str | None:
    sources: Json = {name: body[name] for name in ("request_id", "parameters") if name in body}
    if not isinstance(sources.get("parameters"), dict | str):
        sources.pop("parameters", None)  # a formatter may have its own use for it
    given: str | None = Fields(sources).take("request_id", short_string)
    return given or None


class LiveRequest:
    def __init__(self, raw: RawRequest, buffer: ReplyBuffer) -> None:
        self.buffer = buffer
        self.arrived = time.monotonic()
        self._header_id = next(filter(None, map(raw.headers.get, _ID_HEADERS)), None)
        self.context = RequestContext(self._header_id or raw.host_id or str(uuid.uuid4()))
        self.held: list[Registration | None] = []
        self.generations: list[Generation] = []
        self.reply: Reply | None = None
        self.every_token = False
        self.task: asyncio.Task[bytes] | None = None
        self.timer: asyncio.TimerHandle | None = None
        self.stopped_by: RequestError | None = None

    def identify(self, body: Json) -> None:
        if given := body_id(body):
            self.buffer.body_id = given
            self.context.id = self._header_id or given

    @property
    def adapter_label(self) -> str | None:
        names = dict.fromkeys(label(held.name) for held in self.held if held)
        return ",".join(names)[: 2 * limits.ID_LENGTH] or None

    def set_headers(self, content_type: str = JSON) -> None:
        request_id, adapter = label(self.context.id), self.adapter_label
        attributes = f"request_id={request_id}" + (f";adapter={adapter}" if adapter else "")
        self.buffer.headers = {
            "Content-Type": content_type,
            "X-Request-Id": request_id,
            CUSTOM_ATTRIBUTES: attributes,
        }

    def stop(self, error: RequestError) -> bool:
        """End the request with `error`, unless it is already ending. Call it on the loop."""
        if self.stopped_by or not self.task or self.task.done():
            return False
        if self.reply and self.reply.streams and all(one.finish for one in self.generations):
            return False  # its last record is out, and no error may follow that
        self.stopped_by = error
        self.task.cancel()
        return True

    def expire_after(self, seconds: float) -> None:
        if self.timer:
            self.timer.cancel()
        error = RequestError(f"the request passed its timeout of {seconds:g} s", 408, "timeout")
        remaining = self.arrived + seconds - time.monotonic()
        self.timer = asyncio.get_running_loop().call_later(remaining, self.stop, error)

    def outcome(self, error: RequestError | None, with_prompt: bool) -> Outcome:
        generations = self.generations
        begun = [one for one in generations if one.first_token_at]
        if error:
            finish = {408: "timeout", CLOSED: "abort"}.get(error.status, "error")
        else:
            finish = (generations[0].finish if generations else None) or "none"
        prompts = {one.prompt_index: one.sequence.prompt_length for one in generations}
        return Outcome(
            id=label(self.context.id),
            adapter=self.adapter_label,
            status=error.status if error else 200,
            finish=finish,
            prompt_tokens=sum(prompts.values()),
            output_tokens=sum(len(one.ids) for one in generations),
            queue_seconds=min((one.scheduled_at - self.arrived for one in begun), default=None),
            first_token_seconds=min(
                (one.first_token_at - self.arrived for one in begun), default=None
            ),
            total_seconds=time.monotonic() - self.arrived,
            error=error.logged if error else None,
            prompt=generations[0].prompt_text if with_prompt and generations else None,
        )

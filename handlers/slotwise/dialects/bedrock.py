"""Bedrock's schema for imported models, as LMI writes it with option.bedrock_compat."""

from collections import abc

from slotwise.common.checks import integer, string, wrong
from slotwise.common.errors import RequestError
from slotwise.common.types import Json
from slotwise.dialects.base import Dialect, WireRequest
from slotwise.dialects.lmi.reply import finish_reason
from slotwise.protocol.dialect import Parsed
from slotwise.protocol.events import Events, Output, Token
from slotwise.protocol.jobs import Defaults, GenerateJob, Text
from slotwise.wire.framing import Framing, spaced

_API_HEADER, _STREAMING_API = "x-amzn-sagemaker-forwarded-api", "InvokeEndpointWithResponseStream"
_DEFAULTS = Defaults(max_tokens=512, use_generation_config=False)


class BedrockRenderer:
    def __init__(self, framing: Framing) -> None:
        self._framing, self.content_type = framing, framing.content_type
        self.streams = self.wants_every_token = framing.streams
        self._has_begun = False

    def _record(self, output: Output, text: str) -> bytes:
        """Only the first record counts the prompt."""
        prompt_tokens = None if self._has_begun else output.prompt.length
        self._has_begun = True
        body = {
            "generation": text,
            "prompt_token_count": prompt_tokens,
            "generation_token_count": len(output.ids),
            "stop_reason": finish_reason(output),
        }
        metering = {"inputTokenCount": prompt_tokens} if prompt_tokens else {}
        metering["outputTokenCount"] = len(output.ids)
        return spaced({"body": body, "metering": metering, "content_type": self.content_type})

    def record(self, output: Output, events: Events) -> bytes:
        assert type(events[0]) is Token
        return self._framing.record(self._record(output, events[0].text))

    def end(self, outputs: abc.Sequence[Output]) -> bytes:
        if self.streams:
            return b""
        (output,) = outputs
        return self._framing.whole(self._record(output, output.prompt_text + output.text))

    def error(self, error: RequestError) -> bytes:
        failure = {"error_code": error.status, "error_msg": error.message}
        return self._framing.error(spaced({"error": failure, "content_type": self.content_type}))


class BedrockDialect(Dialect):
    def claims(self, body: Json, headers: dict[str, str]) -> bool:
        return self.settings.bedrock_compat and body.get("prompt") is not None

    def parse(self, request: WireRequest) -> Parsed:
        prompt = request.fields.take("prompt", string)
        if not prompt:
            raise wrong("prompt", "a string that is not empty", prompt)
        job = GenerateJob(
            [Text(prompt)],
            _DEFAULTS,
            max_tokens=request.fields.take("max_gen_len", integer(1)),
            options={"temperature": 0.5, "top_p": 0.9},
        )
        streams = request.raw.headers.get(_API_HEADER) == _STREAMING_API
        return job, BedrockRenderer(self.frame(request, "jsonlines" if streams else "json", b""))

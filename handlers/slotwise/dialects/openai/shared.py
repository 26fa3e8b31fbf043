"""What chats and completions have in common."""

import time
from abc import ABC, abstractmethod
from collections import abc
from dataclasses import dataclass

from slotwise.common.checks import boolean, integer, mapping
from slotwise.common.context import current_request
from slotwise.common.errors import RequestError, show
from slotwise.common.types import Json
from slotwise.dialects.base import Dialect, WireRequest
from slotwise.dialects.errors import openai_error
from slotwise.dialects.fields import Fields
from slotwise.protocol.events import NO_TOKEN, FinishReason, Output, RankedLogprobs, Token
from slotwise.wire.framing import Framing, compact, finite, in_pieces

_REASONS = {
    FinishReason.LENGTH: "length",
    FinishReason.END_TOKEN: "stop",
    FinishReason.STOP: "stop",
    FinishReason.REPETITION: "repetition",
}
CHANGE_NOTHING = (
    "user",
    "store",
    "metadata",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prompt_cache_options",
    "prediction",
    "verbosity",
)


@dataclass(slots=True)
class ReplyOptions:
    framing: Framing
    model: str
    body_id: str | None
    usage_at_end: bool = False
    usage_always: bool = False
    token_ids: bool = False
    ids_as_tokens: bool = False
    prompt_logprobs: int | None = None
    fingerprint: str | None = None


class OpenAiDialect(Dialect):
    def error(self, error: RequestError) -> Json:
        return openai_error(error)

    def read_reply_options(self, request: WireRequest, forced: str | None) -> ReplyOptions:
        fields, style = request.fields, self.settings.reply_style
        is_lmis_async = style == "async" and not self.settings.in_vllm_server
        usual = "jsonlines" if is_lmis_async or style == "dynamic" else "sse"
        framing = self.choose_framing(request, usual, forced, b"\n" if is_lmis_async else b"")
        fields.drop(CHANGE_NOTHING)
        at_end, always = read_stream_options(fields)
        prompt_logprobs = fields.take("prompt_logprobs", integer(0, self.info.max_logprobs))
        if prompt_logprobs is not None and framing.streams:
            raise RequestError("prompt_logprobs cannot be streamed", param="prompt_logprobs")
        return ReplyOptions(
            framing,
            request.model,
            request.body_id,
            usage_at_end=at_end,
            usage_always=at_end and always,
            token_ids=fields.take("return_token_ids", boolean, False),
            ids_as_tokens=fields.take("return_tokens_as_token_ids", boolean, False),
            prompt_logprobs=prompt_logprobs,
            fingerprint=self.settings.system_fingerprint,
        )


def read_stream_options(fields: Fields) -> tuple[bool, bool]:
    """Return whether to report usage at the end, and whether in every record."""
    given = {k: v for k, v in fields.take("stream_options", mapping, {}).items() if v is not None}
    flags = ("include_usage", "continuous_usage_stats", "include_obfuscation")
    at_end, always, _ = (boolean(f"stream_options.{f}", given.pop(f, False)) for f in flags)
    if given:
        message = f"stream_options has the unknown key {show(next(iter(given)))}"
        raise RequestError(message, param="stream_options")
    return at_end, always


def usage(outputs: abc.Sequence[Output]) -> Json:
    prompts = {output.prompt.index: output.prompt for output in reversed(outputs)}.values()
    prompt_tokens = sum(prompt.length for prompt in prompts)
    output_tokens = sum(len(output.ids) for output in outputs)
    counts: Json = {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": output_tokens,
        "total_tokens": prompt_tokens + output_tokens,
    }
    if cached := sum(prompt.cached_tokens for prompt in prompts):
        counts["prompt_tokens_details"] = {"cached_tokens": cached}
    return counts


def position_of(token: Token, output: Output) -> int:
    """Return the number of tokens that came before the newest one."""
    return len(output.ids) if token.id == NO_TOKEN else len(output.ids) - 1


class OpenAiRenderer(ABC):
    def __init__(self, options: ReplyOptions, prefix: str, kind: str, chunk_kind: str) -> None:
        self._options, self._framing = options, options.framing
        self._frame = options.framing.record
        self.content_type = options.framing.content_type
        self.streams = self.wants_every_token = options.framing.streams
        self._head = {
            "id": f"{prefix}-{options.body_id or current_request().id}",
            "object": chunk_kind if self.streams else kind,
            "created": int(time.time()),
            "model": options.model,
        }
        if options.fingerprint:
            self._head["system_fingerprint"] = options.fingerprint

    def _make_template(self, choice: bytes) -> bytes | None:
        """Write once what all the plain records of a stream share."""
        if not self.streams or self._options.usage_always or self._options.token_ids:
            return None
        head = compact(self._head)[:-1].replace(b"%", b"%%")
        return head + b',"choices":[' + choice + b',"logprobs":null,"finish_reason":null}]}'

    def _chunk(self, output: Output, choice: Json, first: bool = False) -> bytes:
        record: Json = {**self._head, "choices": [{"index": output.index, **choice}]}
        if self._options.usage_always:
            record["usage"] = usage([output])
        if first and self._options.token_ids:
            record["prompt_token_ids"] = output.prompt.token_ids
        return self._frame(compact(record))

    def _ending(self, output: Output, start: int, called: bool = False) -> Json:
        """Return the fields that close a choice or leave it open, for the tokens from `start`."""
        ending: Json = {"finish_reason": None}
        if output.finished:
            reason = _REASONS[output.finished.reason]
            ending["finish_reason"] = "tool_calls" if called and reason == "stop" else reason
            ending["stop_reason"] = output.finished.matched
        if self._options.token_ids:
            ending["token_ids"] = output.ids[start:]
        return ending

    def _shown(self, output: Output, token: int) -> str:
        return (
            f"token_id:{token}" if self._options.ids_as_tokens else output.vocabulary.piece(token)
        )

    def _about_prompt(self, output: Output) -> Json:
        """Return vLLM's optional fields about the prompt."""
        extra: Json = {}
        if self._options.token_ids:
            extra["prompt_token_ids"] = output.prompt.token_ids
        if self._options.prompt_logprobs is not None:
            positions = output.prompt.logprobs or ()
            extra["prompt_logprobs"] = [_ranked(output, ranked) for ranked in positions]
        return extra

    @abstractmethod
    def _whole(self, outputs: abc.Sequence[Output]) -> Json: ...

    def end(self, outputs: abc.Sequence[Output]) -> bytes:
        if not self.streams:
            body = {**self._head, **self._whole(outputs), "usage": usage(outputs)}
            return self._framing.whole(in_pieces(body, compact))
        if not self._options.usage_at_end:
            return self._framing.done()
        last = compact({**self._head, "choices": [], "usage": usage(outputs)})
        return self._frame(last) + self._framing.done()

    def error(self, error: RequestError) -> bytes:
        return self._framing.error(compact(openai_error(error)))


def _ranked(output: Output, ranked: RankedLogprobs | None) -> Json | None:
    if ranked is None:
        return None
    piece = output.vocabulary.piece
    return {
        str(token): {"logprob": finite(logprob), "rank": rank, "decoded_token": piece(token)}
        for token, (logprob, rank) in ranked.items()
    }

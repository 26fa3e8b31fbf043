"""What chat and completion replies have in common."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from slotwise.admission.fields import Fields
from slotwise.common.checks import boolean, mapping
from slotwise.common.context import current_request
from slotwise.common.errors import RequestError, show
from slotwise.common.types import Json
from slotwise.dialects.framing import Framing, compact, finite
from slotwise.service.buffer import nested_error
from slotwise.text.generation import Generation

_REASONS = {"eos_token": "stop", "stop_sequence": "stop"}
_CHANGE_NOTHING = (
    "user",
    "store",
    "metadata",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prediction",
)


@dataclass(slots=True)
class Common:
    framing: Framing
    model: str
    body_id: str | None
    usage_at_end: bool = False
    usage_always: bool = False
    token_ids: bool = False
    ids_as_tokens: bool = False
    prompt_logprobs: bool = False


def read_common(fields: Fields, framing: Framing, model: str, body_id: str | None) -> Common:
    fields.drop(_CHANGE_NOTHING)
    options = {k: v for k, v in fields.take("stream_options", mapping, {}).items() if v is not None}
    flags = ("include_usage", "continuous_usage_stats", "include_obfuscation")
    at_end, always, _ = (boolean(f"stream_options.{f}", options.pop(f, False)) for f in flags)
    if options:
        raise RequestError(
            f"stream_options has the unknown key {show(next(iter(options)))}",
            param="stream_options",
        )
    return Common(
        framing,
        model,
        body_id,
        usage_at_end=at_end,
        usage_always=at_end and always,
        token_ids=fields.take("return_token_ids", boolean, False),
        ids_as_tokens=fields.take("return_tokens_as_token_ids", boolean, False),
        prompt_logprobs="prompt_logprobs" in fields,
    )


def usage(generations: Sequence[Generation]) -> Json:
    prompts = {one.prompt_index: one for one in reversed(generations)}.values()
    prompt = sum(one.sequence.prompt_length for one in prompts)
    output = sum(len(one.ids) for one in generations)
    counts: Json = {
        "prompt_tokens": prompt,
        "completion_tokens": output,
        "total_tokens": prompt + output,
    }
    if cached := sum(one.cached_tokens for one in prompts):
        counts["prompt_tokens_details"] = {"cached_tokens": cached}
    return counts


class OpenAiReply:
    def __init__(self, common: Common, prefix: str, kind: str, chunk_kind: str) -> None:
        self._common, self._framing = common, common.framing
        self._record = common.framing.record
        self.content_type, self.streams = common.framing.content_type, common.framing.streams
        self._head = {
            "id": f"{prefix}-{common.body_id or current_request().id}",
            "object": chunk_kind if self.streams else kind,
            "created": int(time.time()),
            "model": common.model,
        }

    def _template(self, choice: bytes) -> bytes | None:
        """Write once what all the plain records of a stream share."""
        if not self.streams or self._common.usage_always or self._common.token_ids:
            return None
        head = compact(self._head)[:-1].replace(b"%", b"%%")
        return head + b',"choices":[' + choice + b',"logprobs":null,"finish_reason":null}]}'

    def _chunk(self, one: Generation, choice: Json, first: bool = False) -> bytes:
        record: Json = {**self._head, "choices": [{"index": one.index, **choice}]}
        if self._common.usage_always:
            record["usage"] = usage([one])
        if first and self._common.token_ids:
            record["prompt_token_ids"] = one.sequence.token_ids
        return self._record(compact(record))

    def _ending(self, one: Generation, called: bool = False) -> Json:
        """Return the fields that close a choice, or that say it is still open."""
        ending: Json = {"finish_reason": None}
        if one.finish:
            reason = _REASONS.get(one.finish, one.finish)
            ending["finish_reason"] = "tool_calls" if called and reason == "stop" else reason
            ending["stop_reason"] = one.stop_reason
        if self._common.token_ids:
            newest = [one.token] if one.token >= 0 else []
            ending["token_ids"] = newest if self.streams else one.ids
        return ending

    def _shown(self, one: Generation, token: int) -> str:
        return f"token_id:{token}" if self._common.ids_as_tokens else one.vocabulary.piece(token)

    def _about_prompt(self, one: Generation) -> Json:
        """Return vLLM's optional fields about the prompt."""
        extra: Json = {"prompt_token_ids": one.sequence.token_ids} if self._common.token_ids else {}
        if self._common.prompt_logprobs:
            piece = one.vocabulary.piece
            extra["prompt_logprobs"] = [
                ranked
                and {
                    str(t): {"logprob": finite(score), "rank": rank, "decoded_token": piece(t)}
                    for t, (score, rank) in ranked.items()
                }
                for ranked in one.prompt_logprobs or ()
            ]
        return extra

    def _whole(self, generations: Sequence[Generation]) -> Json:
        raise NotImplementedError

    def end(self, generations: Sequence[Generation]) -> bytes:
        if not self.streams:
            body = {**self._head, **self._whole(generations), "usage": usage(generations)}
            return self._framing.whole(compact(body))
        if not self._common.usage_at_end:
            return self._framing.done()
        last = compact({**self._head, "choices": [], "usage": usage(generations)})
        return self._record(last) + self._framing.done()

    def error(self, error: RequestError) -> bytes:
        return self._framing.error(compact(nested_error(error)))

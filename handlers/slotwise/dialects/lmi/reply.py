"""Writes LMI's and TGI's replies: `generated_text`, or a record for each token."""

from collections import abc
from dataclasses import dataclass

import orjson

from slotwise.common.errors import RequestError
from slotwise.common.turns import by_turns
from slotwise.common.types import Json
from slotwise.dialects.errors import flat_error
from slotwise.dialects.lmi.styles import Style
from slotwise.dialects.prompts import best_first
from slotwise.protocol.events import Events, FinishReason, Output, Token, TopLogprobs
from slotwise.wire.framing import Framing, compact, finite, in_pieces, spaced

_REASONS = {
    FinishReason.LENGTH: "length",
    FinishReason.END_TOKEN: "eos_token",
    FinishReason.STOP: "stop_sequence",
    FinishReason.REPETITION: "repetition",
}


def finish_reason(output: Output) -> str | None:
    return _REASONS[output.finished.reason] if output.finished else None


@dataclass(slots=True)
class Wanted:
    """What the caller asked to see."""

    details: bool
    prefill: bool
    top_tokens: int
    full_text: bool
    listed: bool
    keep: int  # how many sequences of each prompt
    rank: bool  # the best first
    indexed: bool  # there are several sequences, so a record says which it belongs to
    request_id: str | None


class LmiRenderer:
    __slots__ = (
        "_extra",
        "_frame",
        "_framing",
        "_placeholders",
        "_style",
        "_template",
        "content_type",
        "streams",
        "wanted",
        "wants_every_token",
    )

    def __init__(self, style: Style, framing: Framing, wanted: Wanted) -> None:
        self._style, self._framing, self.wanted = style, framing, wanted
        self.content_type = framing.content_type
        self.streams = self.wants_every_token = framing.streams
        self._frame = framing.record
        self._extra = {"request_id": wanted.request_id} if wanted.request_id else {}
        self._placeholders = {"generated_text": None, "details": None} if style.padded else {}
        plain = self.streams and not (wanted.indexed or wanted.top_tokens)
        self._template = self._make_template() if plain else None

    def _make_template(self) -> bytes:
        """A stream's records differ only in their token until the last, so write the rest once."""
        start = b'{"index": 0, ' if self._style.padded else b"{"
        token = b'"token": {"id": %d, "text": %b, "' + self._style.logprob_key.encode() + b'": %b}'
        rest = {**self._placeholders, **self._extra}
        if not rest:
            return start + token + b"}"
        return start + token + b", " + spaced(rest)[1:].replace(b"%", b"%%")

    def _token(self, token: int, text: str, logprob: float | None) -> Json:
        return {"id": token, "text": text, self._style.logprob_key: finite(logprob)}

    def _top(self, output: Output, top: TopLogprobs) -> list[Json]:
        piece = output.vocabulary.piece
        return [self._token(token, piece(token), logprob) for token, logprob in top]

    def _text(self, output: Output) -> str:
        return output.prompt_text + output.text if self.wanted.full_text else output.text

    def record(self, output: Output, events: Events) -> bytes:
        token = events[0]
        assert type(token) is Token
        if self._template and not output.finished:
            logprob = orjson.dumps(finite(token.logprob))
            return self._frame(self._template % (token.id, compact(token.text), logprob))
        record: Json = {"index": output.index} if self._style.padded or self.wanted.indexed else {}
        record["token"] = self._token(token.id, token.text, token.logprob)
        if self.wanted.top_tokens and token.top is not None:
            record["top_tokens"] = self._top(output, token.top)
        record.update(self._placeholders)
        if output.finished:
            record["generated_text"] = self._text(output)
            if self.wanted.details:
                record["details"] = self._details(output)
        return self._frame(spaced({**record, **self._extra}))

    def _prefill(self, output: Output) -> list[Json]:
        piece, scored = output.vocabulary.piece, output.scored_prompt()
        tokens = [self._token(token, piece(token), logprob) for token, logprob, _ in scored]
        return tokens[1:] if self._style.padded else tokens

    def _details(self, output: Output, with_inputs: bool = True) -> Json:
        style, reason = self._style, finish_reason(output) or ""
        if self.streams:
            reason = style.stream_reasons.get(reason, reason)
        details: Json = {"finish_reason": reason, "generated_tokens": len(output.ids)}
        if style.padded:
            details["seed"] = output.seed
            if self.streams:
                details["input_length"] = output.prompt.length
            else:
                details["prefill"] = []
        elif with_inputs:
            details["inputs"] = output.prompt_text
        if not self.streams:
            details["tokens"] = list(map(self._token, output.ids, output.pieces, output.logprobs))
        if self.wanted.prefill:
            details["prefill"] = self._prefill(output)
        if self.wanted.top_tokens:
            details["top_tokens"] = [self._top(output, top) for top in output.tops]
        return details

    def end(self, outputs: abc.Sequence[Output]) -> bytes:
        if self.streams:
            return b""
        answers = []
        for best, *others in by_turns(best_first(outputs, self.wanted.keep, self.wanted.rank)):
            answer: Json = {"generated_text": self._text(best)}
            if self.wanted.details or others:
                answer["details"] = self._details(best)
            if others:
                answer["details"]["best_of_sequences"] = [
                    {**self._details(other, with_inputs=False), "generated_text": self._text(other)}
                    for other in others
                ]
            answers.append({**answer, **self._extra})
        as_array = self.wanted.listed or self._style.in_array
        return self._framing.whole(in_pieces(answers if as_array else answers[0], spaced))

    def error(self, error: RequestError) -> bytes:
        record = {**flat_error(error), "error_type": "generation"}
        return self._framing.error(spaced({**record, **self._extra}))

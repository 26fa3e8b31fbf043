"""The LMI schema: `inputs` and `parameters` in; `generated_text` or token records out."""

from collections.abc import Sequence
from dataclasses import dataclass

from slotwise.admission.call import Call
from slotwise.admission.fields import Fields
from slotwise.common import limits
from slotwise.common.checks import boolean, integer, wrong
from slotwise.common.errors import RequestError
from slotwise.common.types import Json
from slotwise.dialects.constraints import read_constraint
from slotwise.dialects.framing import Framing, compact, finite, spaced
from slotwise.dialects.lmi_styles import Style
from slotwise.dialects.prompts import read_prompts
from slotwise.text.generation import Generation

COUNT = integer(1, limits.SEQUENCES_PER_PROMPT)
# transformers' own arguments, which callers of dynamic batches send. Neither changes the text.
_HARMLESS = ("pad_token_id", "use_cache")


def read_counts(fields: Fields, streams: bool) -> tuple[int | None, int | None]:
    """Return `n` and `best_of`."""
    n, best_of = fields.take("n", COUNT), fields.take("best_of", COUNT)
    if n and best_of and best_of < n:
        raise wrong("best_of", f"at least n ({n})", best_of)
    if streams and best_of and best_of > (n or 1):
        raise RequestError(
            "best_of cannot be streamed: the best is known only at the end", param="best_of"
        )
    return n, best_of


def best_first(generations: Sequence[Generation], keep: int, rank: bool) -> list[list[Generation]]:
    """Group the sequences by prompt, keeping the best `keep` of each."""
    groups: dict[int, list[Generation]] = {}
    for generation in generations:
        groups.setdefault(generation.prompt_index, []).append(generation)
    if rank:
        for group in groups.values():
            group.sort(key=lambda generation: -generation.mean_logprob)
    return [group[:keep] for group in groups.values()]


@dataclass(slots=True)
class Wanted:
    """What the caller asked to see."""

    details: bool
    prefill: bool
    top_tokens: int
    full_text: bool
    listed: bool
    keep: int
    rank: bool
    indexed: bool
    request_id: str | None


class LmiReply:
    def __init__(self, style: Style, framing: Framing, wanted: Wanted) -> None:
        self._style, self._framing, self.wanted = style, framing, wanted
        self.content_type, self.streams = framing.content_type, framing.streams
        self._record = framing.record
        self._extra = {"request_id": wanted.request_id} if wanted.request_id else {}
        # All but a stream's last record differ only in their token, so the rest is written once.
        self._template: bytes | None = None
        if not (wanted.indexed or wanted.top_tokens):
            rest = spaced({**self._placeholders(), **self._extra})[1:].replace(b"%", b"%%")
            self._template = b'{%b"token": {"id": %%d, "text": %%b, "%b": %%b}%b%b' % (
                b'"index": 0, ' if style.padded else b"",
                style.logprob_key.encode(),
                b"" if rest == b"}" else b", ",
                rest,
            )

    def _placeholders(self) -> Json:
        return {"generated_text": None, "details": None} if self._style.padded else {}

    def _token(self, token: int, text: str, logprob: float | None) -> Json:
        return {"id": token, "text": text, self._style.logprob_key: finite(logprob)}

    def _top(self, one: Generation, position: int) -> list[Json]:
        piece = one.vocabulary.piece
        return [self._token(token, piece(token), score) for token, score in one.tops[position]]

    def _text(self, one: Generation) -> str:
        return one.prompt_text + one.text if self.wanted.full_text else one.text

    def token(self, one: Generation) -> bytes:
        if self._template and not one.finish:
            score = compact(finite(one.logprob))
            return self._record(self._template % (one.token, compact(one.piece), score))
        record: Json = {"index": one.index} if self._style.padded or self.wanted.indexed else {}
        record["token"] = self._token(one.token, one.piece, one.logprob)
        if self.wanted.top_tokens and one.tops and one.token >= 0:
            record["top_tokens"] = self._top(one, -1)
        record.update(self._placeholders())
        if one.finish:
            record["generated_text"] = self._text(one)
            if self.wanted.details:
                record["details"] = self._details(one)
        return self._record(spaced({**record, **self._extra}))

    def _prefill(self, one: Generation) -> list[Json]:
        piece = one.vocabulary.piece
        tokens = [
            self._token(token, piece(token), score) for token, score, _ in one.scored_prompt()
        ]
        return tokens[1:] if self._style.padded else tokens

    def _details(self, one: Generation, with_inputs: bool = True) -> Json:
        style, wanted, finish = self._style, self.wanted, one.finish or ""
        details: Json = {
            "finish_reason": style.stream_reasons.get(finish, finish) if self.streams else finish,
            "generated_tokens": len(one.ids),
        }
        if style.padded:
            details["seed"] = one.sequence.seed
            details.update({"input_length": one.sequence.prompt_length} if self.streams else {})
        elif with_inputs:
            details["inputs"] = one.prompt_text
        if not self.streams:
            details.update({"prefill": []} if style.padded else {})
            details["tokens"] = list(map(self._token, one.ids, one.pieces, one.logprobs))
        if wanted.prefill:
            details["prefill"] = self._prefill(one)
        if wanted.top_tokens:
            details["top_tokens"] = [self._top(one, at) for at in range(len(one.tops))]
        return details

    def end(self, generations: Sequence[Generation]) -> bytes:
        if self.streams:
            return b""
        answers = []
        for best, *others in best_first(generations, self.wanted.keep, self.wanted.rank):
            answer: Json = {"generated_text": self._text(best)}
            if self.wanted.details or others:
                answer["details"] = self._details(best)
            if others:
                answer["details"]["best_of_sequences"] = [
                    {**self._details(one, with_inputs=False), "generated_text": self._text(one)}
                    for one in others
                ]
            answers.append({**answer, **self._extra})
        as_array = self.wanted.listed or self._style.in_array
        return self._framing.whole(spaced(answers if as_array else answers[0]))

    def error(self, error: RequestError) -> bytes:
        record = {"error": error.message, "code": error.status, "error_type": "generation"}
        return self._framing.error(spaced({**record, **self._extra}))


def parse(
    fields: Fields, style: Style, framing: Framing, request_id: str | None, max_logprobs: int
) -> Call:
    prompts = read_prompts(fields, "inputs")
    n, best_of = read_counts(fields, framing.streams)
    sequences = best_of or n or 1
    alternatives = integer(0, max_logprobs)

    def count(name: str, value: object) -> int:
        return 0 if isinstance(value, bool) else int(alternatives(name, value))

    logprobs = fields.take("logprobs", count)
    top = fields.take("top_n_tokens", alternatives) or logprobs or 0
    prefill = fields.take("decoder_input_details", boolean, False)
    prefill |= fields.take("prompt_logprobs", count) is not None
    wanted = Wanted(
        details=fields.take("details", boolean, style.details),
        prefill=prefill,
        top_tokens=top,
        full_text=fields.take("return_full_text", boolean, style.full_text),
        listed=prompts.listed,
        keep=n or sequences,
        rank=(best_of or 1) > 1,
        indexed=sequences * len(prompts.items) > 1,
        request_id=request_id,
    )
    fields.drop(_HARMLESS)
    # Scores cost the engine time, so it is asked for them only if the reply will show them.
    scored = framing.streams or wanted.details or sequences > 1
    return Call(
        fields,
        LmiReply(style, framing, wanted),
        prompts.items,
        prompts.field,
        max_tokens=None if "max_length" in fields else style.max_tokens,
        samples=style.samples,
        use_generation_config=style.use_generation_config,
        sequences=sequences,
        logprobs=top if scored else None,
        prompt_logprobs=0 if prefill and (wanted.details or sequences > 1) else None,
        constraint=read_constraint(fields),
    )

"""OpenAI's completions."""

from collections.abc import Sequence

from slotwise.admission.call import Call
from slotwise.admission.fields import Fields
from slotwise.common.checks import boolean, integer, string
from slotwise.common.errors import RequestError
from slotwise.common.types import Json
from slotwise.dialects.constraints import read_constraint
from slotwise.dialects.framing import compact, finite
from slotwise.dialects.lmi import best_first, read_counts
from slotwise.dialects.openai.reply import Common, OpenAiReply
from slotwise.dialects.prompts import read_prompts
from slotwise.protocol.engine import TopLogprobs
from slotwise.text.generation import Generation

_Scored = tuple[
    int, str, float | None, TopLogprobs | None
]  # id, its text in the reply, score, rivals


class CompletionReply(OpenAiReply):
    def __init__(self, common: Common, echo: bool, logprobs: bool, keep: int, rank: bool) -> None:
        super().__init__(common, "cmpl", "text_completion", "text_completion")
        self._echo, self._logprobs, self._keep, self._rank = echo, logprobs, keep, rank
        self._plain = None if logprobs or echo else self._template(b'{"index":%d,"text":%b')
        self._offsets: dict[int, int] = {}

    def _scored_prompt(self, one: Generation) -> list[_Scored]:
        scored: list[_Scored] = []
        for token, score, ranked in one.scored_prompt():
            alternatives = (
                [(alternative, logprob) for alternative, (logprob, _) in ranked.items()]
                if ranked
                else None
            )
            scored.append((token, one.vocabulary.piece(token), score, alternatives))
        return scored

    def _scores(self, one: Generation, start: int, with_prompt: bool) -> Json | None:
        if not self._logprobs:
            return None
        scored = self._scored_prompt(one) if with_prompt else []
        for at in range(start, len(one.ids)):
            token, score = one.ids[at], one.logprobs[at]
            alternatives = [*(one.tops[at] if one.tops else ()), (token, score or 0.0)]
            scored.append((token, one.pieces[at], score, alternatives))
        offsets = [self._offsets.get(one.index, 0)]
        for _, text, _, _ in scored:
            offsets.append(offsets[-1] + len(text))
        self._offsets[one.index] = offsets.pop()
        return {
            "text_offset": offsets,
            "token_logprobs": [finite(score) for _, _, score, _ in scored],
            "tokens": [self._shown(one, token) for token, *_ in scored],
            "top_logprobs": [
                top and {self._shown(one, token): finite(score) for token, score in top}
                for *_, top in scored
            ],
        }

    def token(self, one: Generation) -> bytes:
        if self._plain and not one.finish:
            return self._record(self._plain % (one.index, compact(one.piece)))
        start = len(one.ids) - (one.token >= 0)
        echo = self._echo and start == 0
        choice = {
            "text": one.prompt_text + one.piece if echo else one.piece,
            "logprobs": self._scores(one, start, echo),
            **self._ending(one),
        }
        if start == 0 and self._common.token_ids:
            choice["prompt_token_ids"] = one.sequence.token_ids
        return self._chunk(one, choice)

    def _whole(self, generations: Sequence[Generation]) -> Json:
        kept = [one for group in best_first(generations, self._keep, self._rank) for one in group]
        choices = [
            {
                "index": index,
                "text": one.prompt_text + one.text if self._echo else one.text,
                "logprobs": self._scores(one, 0, self._echo),
                **self._ending(one),
                **self._about_prompt(one),
            }
            for index, one in enumerate(kept)
        ]
        return {"choices": choices}


def read_prompt_logprobs(fields: Fields, common: Common, max_logprobs: int) -> int | None:
    count: int | None = fields.take("prompt_logprobs", integer(0, max_logprobs))
    if count is not None and common.framing.streams:
        raise RequestError("prompt_logprobs cannot be streamed", param="prompt_logprobs")
    return count


def parse(fields: Fields, common: Common, max_logprobs: int) -> Call:
    prompts = read_prompts(fields, "prompt")
    if fields.take("suffix", string):
        raise RequestError(
            "suffix is refused: filling in the middle is not supported", param="suffix"
        )
    n, best_of = read_counts(fields, common.framing.streams)
    alternatives = integer(0, max_logprobs)
    logprobs = fields.take(
        "logprobs", lambda k, v: (1 if v else None) if isinstance(v, bool) else alternatives(k, v)
    )
    echo = fields.take("echo", boolean, False)
    prompt_logprobs = read_prompt_logprobs(fields, common, max_logprobs)
    rank = (best_of or 1) > (n or 1)
    return Call(
        fields,
        CompletionReply(common, echo, logprobs is not None, n or 1, rank),
        prompts.items,
        prompts.field,
        max_tokens=16,
        samples=True,
        use_generation_config=True,
        sequences=best_of or n or 1,
        logprobs=0 if rank and logprobs is None else logprobs,
        prompt_logprobs=logprobs if echo and prompt_logprobs is None else prompt_logprobs,
        constraint=read_constraint(fields),
    )

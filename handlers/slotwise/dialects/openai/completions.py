"""OpenAI's completions."""

import itertools
from collections import abc
from typing import NamedTuple

from slotwise.common.checks import boolean, flag_or, integer, string
from slotwise.common.errors import RequestError
from slotwise.common.turns import by_turns
from slotwise.common.types import Json
from slotwise.dialects.base import WireRequest
from slotwise.dialects.openai.shared import OpenAiDialect, OpenAiRenderer, ReplyOptions, position_of
from slotwise.dialects.prompts import best_first, read_counts, read_prompts
from slotwise.protocol.dialect import Parsed
from slotwise.protocol.events import (
    NO_TOKEN,
    Events,
    Finished,
    FinishReason,
    Output,
    Token,
    TopLogprobs,
)
from slotwise.protocol.jobs import Defaults, GenerateJob
from slotwise.wire.framing import compact, finite


class _Scored(NamedTuple):
    token: int
    text: str  # as it stands in the reply
    logprob: float | None
    alternatives: TopLogprobs | None


def _scored_prompt(output: Output) -> list[_Scored]:
    scored = []
    for token, logprob, ranked in output.scored_prompt():
        alternatives = [(other, at[0]) for other, at in ranked.items()] if ranked else None
        scored.append(_Scored(token, output.vocabulary.piece(token), logprob, alternatives))
    return scored


class CompletionRenderer(OpenAiRenderer):
    def __init__(
        self, options: ReplyOptions, echo: bool, logprobs: bool, keep: int, rank: bool
    ) -> None:
        super().__init__(options, "cmpl", "text_completion", "text_completion")
        self._echo, self._has_logprobs, self._keep, self._rank = echo, logprobs, keep, rank
        self._template = None if logprobs or echo else self._make_template(b'{"index":%d,"text":%b')
        self._offsets: dict[int, int] = {}

    def _logprobs(self, output: Output, start: int, with_prompt: bool) -> Json | None:
        if not self._has_logprobs:
            return None
        scored = _scored_prompt(output) if with_prompt else []
        for at in range(start, len(output.ids)):
            token, logprob = output.ids[at], output.logprobs[at]
            alternatives = [*(output.tops[at] if output.tops else ()), (token, logprob or 0.0)]
            scored.append(_Scored(token, output.pieces[at], logprob, alternatives))
        offsets = [self._offsets.get(output.index, 0)]
        for each in scored:
            offsets.append(offsets[-1] + len(each.text))
        self._offsets[output.index] = offsets.pop()
        return {
            "text_offset": offsets,
            "token_logprobs": [finite(each.logprob) for each in scored],
            "tokens": [self._shown(output, each.token) for each in scored],
            "top_logprobs": [self._by_text(output, each.alternatives) for each in scored],
        }

    def _by_text(self, output: Output, alternatives: TopLogprobs | None) -> Json | None:
        if alternatives is None:
            return None
        return {self._shown(output, token): finite(logprob) for token, logprob in alternatives}

    def record(self, output: Output, events: Events) -> bytes:
        token = events[0]
        assert type(token) is Token
        if self._template and not output.finished:
            return self._frame(self._template % (output.index, compact(token.text)))
        start = position_of(token, output)
        echo = self._echo and start == 0
        choice = {
            "text": output.prompt_text + token.text if echo else token.text,
            "logprobs": self._logprobs(output, start, echo),
            **self._ending(output, start),
        }
        if start == 0 and self._options.token_ids:
            choice["prompt_token_ids"] = output.prompt.token_ids
        return self._chunk(output, choice)

    def _whole(self, outputs: abc.Sequence[Output]) -> Json:
        kept = itertools.chain(*best_first(outputs, self._keep, self._rank))
        choices = [
            {
                "index": index,
                "text": output.prompt_text + output.text if self._echo else output.text,
                "logprobs": self._logprobs(output, 0, self._echo),
                **self._ending(output, 0),
                **self._about_prompt(output),
            }
            for index, output in enumerate(by_turns(kept))
        ]
        return {"choices": choices}


class _PromptOnly:
    """Renders an echo as if nothing had been generated."""

    def __init__(self, inner: CompletionRenderer) -> None:
        self._inner = inner
        self.content_type = inner.content_type
        self.streams = self.wants_every_token = inner.streams

    def _bare(self, output: Output) -> Output:
        finished = Finished(FinishReason.LENGTH)
        return Output(output.index, output.prompt, output.vocabulary, finished=finished)

    def record(self, output: Output, events: Events) -> bytes:
        return self._inner.record(self._bare(output), (Token(NO_TOKEN, ""),))

    def end(self, outputs: abc.Sequence[Output]) -> bytes:
        return self._inner.end(list(map(self._bare, outputs)))

    def error(self, error: RequestError) -> bytes:
        return self._inner.error(error)


class CompletionDialect(OpenAiDialect):
    routes = ("/v1/completions",)

    def claims(self, body: Json, headers: dict[str, str]) -> bool:
        if body.get("prompt") is not None:
            return True
        return "prompt" in body and "prompt_embeds" in body and body.get("inputs") is None

    def parse(self, request: WireRequest) -> Parsed:
        fields, options = request.fields, self.read_reply_options(request, forced=None)
        prompts = read_prompts(fields, "prompt")
        if fields.take("suffix", string):
            message = "suffix is refused: filling in the middle is not supported"
            raise RequestError(message, param="suffix")
        counts = read_counts(fields, options.framing.streams)
        logprobs = fields.take("logprobs", flag_or(integer(0, self.info.max_logprobs)))
        if isinstance(logprobs, bool):
            logprobs = 1 if logprobs else None
        echo = fields.take("echo", boolean, False)
        keep = counts.n or 1
        rank = counts.sequences > keep
        job = GenerateJob(
            prompts.items,
            Defaults(max_tokens=16),
            sequences_per_prompt=counts.sequences,
            logprobs=0 if rank and logprobs is None else logprobs,
            prompt_logprobs=options.prompt_logprobs,
            spellings={"prompt": prompts.field, "sequences_per_prompt": counts.field},
        )
        if echo and logprobs is not None and options.prompt_logprobs is None:
            job.prompt_logprobs = logprobs
            job.spellings["prompt_logprobs"] = "echo"
        renderer = CompletionRenderer(options, echo, logprobs is not None, keep, rank)
        if echo:
            job.spellings["max_tokens"] = fields.spelling("max_tokens")
            job.max_tokens = fields.take("max_tokens", integer(0))
        if job.max_tokens == 0:  # an engine scores a prompt only on its way to a token
            job.max_tokens = 1
            return job, _PromptOnly(renderer)
        return job, renderer

"""Checks a PoolJob, and builds a sequence for each of its prompts."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from slotwise.admission.identities import Identities
from slotwise.admission.options import OptionChecker
from slotwise.admission.pooled_tokens import Encoded, JobTokenizer, SharedTokenizer
from slotwise.admission.prompts import check_token_ids, too_long
from slotwise.common.checks import integer, wrong
from slotwise.common.errors import RequestError
from slotwise.common.turns import give_way
from slotwise.protocol.dialect import Request
from slotwise.protocol.engine import EngineInfo, Sequence
from slotwise.protocol.jobs import Pair, PoolJob, Text, Tokens

# A turn at the tokenizer is bounded, so that a large request does not keep others from it.
_TEXTS_A_TURN, _CHARACTERS_A_TURN = 64, 1 << 16
# A tokenizer may drop blanks, or make one token of a long word. So characters are bounded loosely.
_CHARACTERS_A_TOKEN = 64


@dataclass(frozen=True, slots=True)
class Pooled:
    """A sequence for the engine, and what is to be done with its vector."""

    sequence: Sequence
    prompt_index: int
    dimensions: int | None
    activates: bool | None


class PoolAdmission:
    """`admit` may run on several threads at once."""

    def __init__(self, info: EngineInfo, identities: Identities) -> None:
        self._info, self._identities = info, identities
        self._options = OptionChecker(info)
        self._tokenizer = SharedTokenizer(info.tokenizer) if info.pooling else None

    def admit(self, request: Request, job: PoolJob) -> list[Pooled]:
        adapters, context = request.adapters, request.context
        options = {}
        for name, value in job.options.items():
            options.update(self._options.check(name, value))
        if job.dimensions is not None:
            integer(1)("dimensions", job.dimensions)
        salt = self._identities.cache_salt(context, options.get("cache_salt"))
        sequences = []
        for index, encoded in enumerate(self._encode(job)):
            self._check_tokens(index, encoded)
            adapter = adapters[index % len(adapters)]
            if len(adapters) > 1:
                context = dataclasses.replace(context, adapter=adapter.name if adapter else None)
            sequences.append(
                Sequence(
                    self._identities.new_key(context),
                    context,
                    encoded.token_ids,
                    max_tokens=0,
                    adapter=adapter,
                    priority=options.get("priority", 0),
                    cache_salt=salt,
                    trace_headers=request.trace_context,
                    type_ids=encoded.type_ids,
                    pool_from=encoded.pool_from,
                )
            )
        pooled = [
            Pooled(sequence, index, job.dimensions, job.activates)
            for index, sequence in enumerate(sequences)
        ]
        # Prompts of like length then reach the engine together, and need little padding.
        return sorted(pooled, key=lambda each: -each.sequence.prompt_length)

    def _kept_tokens(self, job: PoolJob) -> int | None:
        if job.truncate_to is None:
            return None
        if job.truncate_to == -1:
            return self._info.context_length
        if job.truncate_to < 1:
            raise wrong("truncate_to", "at least 1, or -1 for what fits", job.truncate_to)
        return min(job.truncate_to, self._info.context_length)

    def _encode(self, job: PoolJob) -> list[Encoded]:
        assert self._tokenizer and self._info.pooling
        keep = self._kept_tokens(job)
        tokenizer = JobTokenizer(self._tokenizer, self._info.pooling, job, keep)
        encoded: list[Encoded] = []
        for _, group in itertools.groupby(job.prompts, type):
            for prompts in _in_turns(group):
                give_way()
                encoded += self._encode_group(job, tokenizer, prompts, len(encoded))
                for index in range(len(encoded) - len(prompts), len(encoded)):
                    self._check_length(index, len(encoded[index].token_ids), keep)
        return encoded

    def _encode_group(
        self, job: PoolJob, tokenizer: JobTokenizer, prompts: list[Text | Tokens | Pair], start: int
    ) -> list[Encoded]:
        """The prompts are of one kind, and `start` is the first one's index in the job."""
        given, inputs = [], []
        for index, prompt in enumerate(prompts, start):
            if isinstance(prompt, Tokens):
                ids = tokenizer.given(index, prompt.ids)
                check_token_ids(ids, self._info.vocab_size)
                given.append(Encoded(ids))
            else:
                texts = [prompt.text] if isinstance(prompt, Text) else [prompt.first, prompt.second]
                # max_document_tokens keeps a document's start, whatever side truncation takes.
                keeps_start = tokenizer.keeps_start or bool(job.max_document_tokens)
                inputs.append(tuple(self._bounded(job, index, text, keeps_start) for text in texts))
        return given or tokenizer.encode(inputs)

    def _bounded(self, job: PoolJob, index: int, text: str, keeps_start: bool) -> str:
        """Spare the tokenizer a text that is far too long."""
        limit = self._info.context_length * _CHARACTERS_A_TOKEN
        if len(text) <= limit:
            return text
        if job.truncate_to is None and not job.max_document_tokens:
            raise self._too_long(index, f"{len(text)} characters")
        return text[:limit] if keeps_start else text[-limit:]

    def _too_long(self, index: int, size: str) -> RequestError:
        limit = self._info.context_length
        advice = 'send "truncate": true to cut it'
        return too_long(f"prompt[{index}] is {size} long; the limit is {limit} tokens; {advice}")

    def _check_length(self, index: int, length: int, keep: int | None) -> None:
        if length > (keep or self._info.context_length):
            raise self._too_long(index, f"{length} tokens")

    def _check_tokens(self, index: int, encoded: Encoded) -> None:
        ids = encoded.token_ids
        if len(ids) <= encoded.pool_from:
            raise RequestError(f"prompt[{index}] has no tokens", param="prompt")
        if max(ids) >= self._info.vocab_size:
            raise RequestError(f"prompt[{index}] has a token that the model lacks", param="prompt")


def _in_turns(prompts: Iterable[Text | Tokens | Pair]) -> Iterator[list[Text | Tokens | Pair]]:
    turn, characters = [], 0
    for prompt in prompts:
        turn.append(prompt)
        if not isinstance(prompt, Tokens):
            characters += len(prompt.text if isinstance(prompt, Text) else prompt.second)
        if len(turn) == _TEXTS_A_TURN or characters >= _CHARACTERS_A_TURN:
            yield turn
            turn, characters = [], 0
    if turn:
        yield turn

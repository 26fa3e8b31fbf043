"""Checks a PoolJob, and builds a sequence for each of its prompts."""

import dataclasses
import itertools
import threading
from collections.abc import Callable

from slotwise.admission.options import OptionChecker
from slotwise.admission.prompts import check_token_ids, too_long
from slotwise.common.checks import integer, wrong
from slotwise.common.context import RequestContext
from slotwise.common.errors import RequestError
from slotwise.protocol.engine import Adapter, EngineInfo, Sequence
from slotwise.protocol.jobs import Envelope, Pair, PoolJob, Text, Tokens

_TEXTS_A_TURN = 64  # at the tokenizer, so that a large request does not keep others from it
# A tokenizer may drop blanks, or make one token of a long word. So characters are bounded loosely.
_CHARACTERS_A_TOKEN = 64

_Encoded = tuple[list[int], list[int] | None]  # token ids, and for a pair their type ids


class PoolAdmission:
    """`admit` may run on several threads at once."""

    def __init__(self, info: EngineInfo, new_key: Callable[[RequestContext], str]) -> None:
        self._info, self._new_key = info, new_key
        self._options = OptionChecker(info)
        self._lock = threading.Lock()  # transformers reconfigures a tokenizer on each call

    def admit(
        self,
        job: PoolJob,
        envelope: Envelope,
        context: RequestContext,
        adapters: list[Adapter | None],
    ) -> list[Sequence]:
        options = {}
        for name, value in job.options.items():
            options.update(self._options.check(name, value))
        if job.dimensions is not None:
            integer(1)("dimensions", job.dimensions)
        sequences = []
        for index, (token_ids, type_ids) in enumerate(self._encode(job)):
            self._check_tokens(index, token_ids)
            adapter = adapters[index % len(adapters)]
            if len(adapters) > 1:
                context = dataclasses.replace(context, adapter=adapter.name if adapter else None)
            sequences.append(
                Sequence(
                    self._new_key(context),
                    context,
                    token_ids,
                    max_tokens=0,
                    adapter=adapter,
                    priority=options.get("priority", 0),
                    cache_salt=options.get("cache_salt") or None,
                    trace_headers=envelope.trace_context,
                    type_ids=type_ids,
                )
            )
        return sequences

    def _kept_tokens(self, job: PoolJob) -> int | None:
        if job.truncate_to is None:
            return None
        if job.truncate_to == -1:
            return self._info.context_length
        if job.truncate_to < 1:
            raise wrong("truncate_to", "at least 1, or -1 for what fits", job.truncate_to)
        return min(job.truncate_to, self._info.context_length)

    def _encode(self, job: PoolJob) -> list[_Encoded]:
        keep, encoded = self._kept_tokens(job), []
        for kind, group in itertools.groupby(job.prompts, type):
            while prompts := list(itertools.islice(group, _TEXTS_A_TURN)):
                if kind is Tokens:
                    encoded += [self._given(job, p, keep) for p in prompts if type(p) is Tokens]
                else:
                    texts = [p for p in prompts if not isinstance(p, Tokens)]
                    encoded += self._tokenise(job, texts, keep, len(encoded))
                for index in range(len(encoded) - len(prompts), len(encoded)):
                    self._check_length(index, len(encoded[index][0]), keep)
        return encoded

    def _given(self, job: PoolJob, prompt: Tokens, keep: int | None) -> _Encoded:
        ids = prompt.ids
        if keep:
            ids = ids[:keep] if job.truncate_keeps_start else ids[-keep:]
        check_token_ids(ids, self._info.vocab_size)
        return ids, None

    def _text(self, job: PoolJob, index: int, text: str) -> str:
        most = self._info.context_length * _CHARACTERS_A_TOKEN
        if len(text) > most:
            if job.truncate_to is None:
                raise self._too_long(index, f"{len(text)} characters")
            text = text[:most] if job.truncate_keeps_start else text[-most:]
        assert self._info.pooling
        return text.lower() if self._info.pooling.lower_case else text

    def _tokenise(
        self, job: PoolJob, prompts: list[Text | Pair], keep: int | None, start: int
    ) -> list[_Encoded]:
        """The tokenizer truncates, because it knows which special tokens must stay."""
        texts: list[str | tuple[str, str]] = []
        for index, prompt in enumerate(prompts, start):
            if isinstance(prompt, Text):
                texts.append(self._text(job, index, prompt.text))
            else:
                first, second = (self._text(job, index, t) for t in (prompt.first, prompt.second))
                texts.append((first, second))
        tokenizer = self._info.tokenizer
        with self._lock:
            tokenizer.truncation_side = "right" if job.truncate_keeps_start else "left"
            special = tokenizer.num_special_tokens_to_add(pair=isinstance(prompts[0], Pair))
            if keep and job.add_special_tokens and keep <= special:
                raise wrong("truncate_to", f"above the {special} special tokens", keep)
            batch = tokenizer(
                texts,
                add_special_tokens=job.add_special_tokens,
                truncation=keep is not None,
                max_length=keep,
                return_attention_mask=False,
                verbose=False,
            )
        type_ids = batch.get("token_type_ids") if isinstance(prompts[0], Pair) else None
        return list(zip(batch["input_ids"], type_ids or [None] * len(texts), strict=True))

    def _too_long(self, index: int, size: str) -> RequestError:
        limit = self._info.context_length
        advice = 'send "truncate": true to cut it'
        return too_long(f"prompt[{index}] is {size} long; the limit is {limit} tokens; {advice}")

    def _check_length(self, index: int, length: int, keep: int | None) -> None:
        if length > (keep or self._info.context_length):
            raise self._too_long(index, f"{length} tokens")

    def _check_tokens(self, index: int, ids: list[int]) -> None:
        if not ids:
            raise RequestError(f"prompt[{index}] has no tokens", param="prompt")
        if max(ids) >= self._info.vocab_size:
            raise RequestError(f"prompt[{index}] has a token that the model lacks", param="prompt")

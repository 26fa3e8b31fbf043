"""Turns the texts of one PoolJob into tokens, as sentence-transformers would."""

import copy
import itertools
from collections import abc
from typing import Any, NamedTuple

from slotwise.common.checks import wrong
from slotwise.common.errors import RequestError
from slotwise.common.spares import Spares
from slotwise.protocol.engine import PoolingInfo
from slotwise.protocol.jobs import PoolJob

# The values of input_type that mean one of the library's two tasks.
_TASKS = {
    "query": "query",
    "search_query": "query",
    "document": "document",
    "search_document": "document",
    "passage": "document",
}

Texts = tuple[str, ...]  # one text, or the two of a pair


class Encoded(NamedTuple):
    token_ids: list[int]
    type_ids: list[int] | None = None
    pool_from: int = 0


class SharedTokenizer:
    """transformers reconfigures a tokenizer on each call, so each thread uses a copy."""

    def __init__(self, tokenizer: Any) -> None:
        self.plain = tokenizer
        # Two are ready, so that a second tenant need not wait for its copy to be made.
        self._copies = Spares(lambda: copy.deepcopy(tokenizer), ready=2)
        self.keeps_start = tokenizer.truncation_side != "left"
        self.named_special = set(tokenizer.all_special_ids)
        added = tokenizer.added_tokens_decoder
        self.special = self.named_special | {at for at, token in added.items() if token.special}

    def __call__(
        self, texts: list[Any], keep: int | None = None, keeps_start: bool = True, **options: Any
    ) -> Any:
        with self._copies.borrow() as tokenizer:
            tokenizer.truncation_side = "right" if keeps_start else "left"
            return tokenizer(
                texts,
                truncation=keep is not None,
                max_length=keep,
                return_attention_mask=False,
                verbose=False,
                **options,
            )


def _choose_prompt(job: PoolJob, pooling: PoolingInfo) -> str:
    """Return the text that the model's files put before each input of this request."""
    prompts, kind = pooling.prompts, job.input_type
    if kind is not None and kind not in prompts and kind not in _TASKS:
        raise wrong("input_type", f"one of {', '.join(sorted({*prompts, *_TASKS}))}", kind)
    if job.prompt_name is not None:
        if job.prompt_name and job.prompt_name not in prompts:
            names = ", ".join([*prompts, '"" for none'])
            raise wrong("prompt_name", f"one of the model's prompts ({names})", job.prompt_name)
        return prompts.get(job.prompt_name, "")
    if kind is not None:
        return prompts[kind] if kind in prompts else prompts.get(_TASKS[kind], "")
    return "" if pooling.default_prompt_name is None else prompts[pooling.default_prompt_name]


class JobTokenizer:
    """`keep` is the number of tokens to truncate to, or None to leave every text whole."""

    def __init__(
        self, tokenizer: SharedTokenizer, pooling: PoolingInfo, job: PoolJob, keep: int | None
    ) -> None:
        self._tokenizer, self._template, self._job = tokenizer, pooling.template, job
        self._keep, self._skips_prompt = keep, pooling.skips_prompt
        self._prompt, self._task = _choose_prompt(job, pooling), _TASKS.get(job.input_type or "")
        asked = job.truncate_keeps_start
        self.keeps_start = tokenizer.keeps_start if asked is None else asked
        self._probes: dict[Texts, list[int]] = {}

    def _tokenize(self, inputs: abc.Sequence[Texts], keep: int | None) -> Any:
        texts: list[Any]
        if self._template:  # which writes the special tokens itself
            texts = [self._template(each, self._prompt, self._task) for each in inputs]
            return self._tokenizer(texts, keep, self.keeps_start, add_special_tokens=False)
        texts = [
            (self._prompt + each[0], each[1]) if len(each) == 2 else self._prompt + each[0]
            for each in inputs
        ]
        special = self._job.add_special_tokens
        return self._tokenizer(texts, keep, self.keeps_start, add_special_tokens=special)

    def _probe(self, *texts: str) -> list[int]:
        """Return the tokens of an input that shows what the model puts around a text."""
        if texts not in self._probes:
            self._probes[texts] = self._tokenize([texts], None)["input_ids"][0]
        return self._probes[texts]

    def _template_ending(self, count: int) -> list[int]:
        """Return the tokens with which the template ends, whatever its texts are."""
        one, other = self._probe(*["0"] * count), self._probe(*["1 2 3 4"] * count)
        size = 0
        while size < min(len(one), len(other)) and one[-1 - size] == other[-1 - size]:
            size += 1
        return one[len(one) - size :] if size < min(len(one), len(other)) else []

    def _check_room(self, count: int) -> None:
        fixed = len(self._probe(*[""] * count))
        if self._keep and self._keep <= fixed:
            raise wrong("truncate_to", f"above the {fixed} tokens that the model adds", self._keep)

    def _end_as_the_template_does(self, ids: list[int], texts: Texts) -> None:
        """Put back the ending that truncation took, because the model's answer is read there."""
        if len(texts) == 2 and self.keeps_start and len(self._probe(texts[0], "")) >= len(ids):
            raise RequestError(
                f"the query leaves no room for a document in {len(ids)} tokens; shorten it",
                param="query",
            )
        if ending := self._template_ending(len(texts))[-len(ids) :]:
            ids[-len(ending) :] = ending

    def _prompt_length(self) -> int:
        """Count the tokens that come before the caller's text, a start token included."""
        ids = self._probe("")
        return len(ids) - 1 if ids and ids[-1] in self._tokenizer.named_special else len(ids)

    def _cut_documents(self, pairs: list[Texts], limit: int) -> list[Texts]:
        if not self._tokenizer.plain.is_fast:
            raise RequestError("max_tokens_per_doc needs a model with a fast tokenizer; send 0")
        documents = [document for _, document in pairs]
        batch = self._tokenizer(
            documents, limit + 1, add_special_tokens=False, return_offsets_mapping=True
        )
        cut: list[Texts] = []
        for (query, document), spans in zip(pairs, batch["offset_mapping"], strict=True):
            if len(spans) > limit:  # two tokens overlap where each has part of one character
                document = document[: min(spans[limit - 1][1], spans[limit][0])]
            cut.append((query, document))
        return cut

    def encode(self, inputs: list[Texts]) -> list[Encoded]:
        """The inputs are all single texts or all pairs."""
        if self._keep:
            self._check_room(len(inputs[0]))
        if self._job.max_document_tokens:
            inputs = self._cut_documents(inputs, self._job.max_document_tokens)
        batch = self._tokenize(inputs, self._keep)
        pool_from = self._prompt_length() if self._skips_prompt and self._prompt else 0
        type_ids = batch.get("token_type_ids") or [[]] * len(inputs)
        encoded = []
        for texts, ids, types in zip(inputs, batch["input_ids"], type_ids, strict=True):
            if self._template and len(ids) == self._keep:
                self._end_as_the_template_does(ids, texts)
            encoded.append(Encoded(ids, types if any(types) else None, pool_from))
        return encoded

    def given(self, index: int, ids: list[int]) -> list[int]:
        """Check and truncate a caller's own token ids, to which nothing is added."""
        advice = "send text (in LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False)"
        if self._prompt:
            raise RequestError(
                f"prompt[{index}] is token ids, to which the model's prompt cannot be added; "
                f'{advice}, or send "prompt_name": "" if the ids include it',
                param="prompt",
            )
        start: list[int] = []
        end: list[int] = []
        if self._job.add_special_tokens:
            usual = self._probe("a")
            is_added = (self._tokenizer.special - {self._tokenizer.plain.unk_token_id}).__contains__
            start = list(itertools.takewhile(is_added, usual))
            end = list(itertools.takewhile(is_added, reversed(usual)))[::-1]
        if ids[: len(start)] != start or ids[len(ids) - len(end) :] != end:
            raise RequestError(
                f"prompt[{index}] lacks this model's special tokens ({start} first, {end} last), "
                f"so its ids seem to be another tokenizer's; {advice}, "
                'or send "add_special_tokens": false if they are meant so',
                param="prompt",
            )
        if not self._keep or len(ids) <= self._keep:
            return ids
        self._check_room(1)
        if self._template and self._job.add_special_tokens:
            end = self._template_ending(1)
        if self.keeps_start:
            return ids[: self._keep - len(end)] + end
        return start + ids[len(ids) - self._keep + len(start) :]

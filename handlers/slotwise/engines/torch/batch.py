"""The rolling batch: admit by priority, prefill in chunks, and decode one token for each row.

A row is waiting, then prefilling, then decoding, and may be closed in any of these.

Invariants:

- At most one row is prefilling. It has a cache of its own until it joins the batch.
- `_rows[i]` is row i of the batch's cache, which holds all its tokens but the last one sampled.
- Steps and errors are put in the outbox, which the engine hands to the event loop.
"""

import heapq
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

from slotwise.common.errors import RequestError, describe
from slotwise.common.logs import label, log
from slotwise.engines.base import Inbox
from slotwise.engines.torch import vision
from slotwise.engines.torch.cache import BatchCache
from slotwise.engines.torch.lora import Lora
from slotwise.engines.torch.model import Model
from slotwise.engines.torch.sampling import Sampler
from slotwise.protocol.engine import RankedLogprobs, Sequence, Step

# Prompt logprobs keep two float32 rows of the vocabulary's size for each token of a chunk.
_SCORED_CHUNK = 256


@dataclass(eq=False, slots=True)
class Row:
    sequence: Sequence
    prompt: list[int] | torch.Tensor
    sampler: Sampler
    inbox: Inbox
    arrived: float = field(default_factory=time.monotonic)
    queued: float = 0.0
    closed: bool = False  # finished, failed or aborted
    cache: Any = None  # its own, during its prefill
    prefilled: int = 0  # tokens of the prompt
    prompt_logprobs: list[RankedLogprobs | None] = field(default_factory=lambda: [None])

    @property
    def adapter_id(self) -> int | None:
        return self.sequence.adapter.engine_id if self.sequence.adapter else None

    @property
    def width(self) -> int:
        return len(self.prompt) + self.sequence.max_tokens


def _ranked(logits: torch.Tensor, tokens: list[int], count: int) -> list[RankedLogprobs]:
    """Score each prompt token and the `count` likeliest ones, from the logits before it."""
    logprobs = logits[: len(tokens)].log_softmax(1)
    own = logprobs.gather(1, torch.tensor(tokens, device=logits.device, dtype=torch.long)[:, None])
    ranks = (logprobs > own).sum(1) + 1
    best = logprobs.topk(count)
    columns = (own[:, 0], ranks, best.indices, best.values)
    positions = []
    for token, score, rank, ids, scores in zip(tokens, *(c.tolist() for c in columns), strict=True):
        ranked = {token: (score, rank)}
        for place, (other, logprob) in enumerate(zip(ids, scores, strict=True), 1):
            ranked.setdefault(other, (logprob, place))
        positions.append(ranked)
    return positions


class Batch:
    """Used by the engine's thread alone."""

    def __init__(self, model: Model, most_rows: int, most_tokens: int, prefill_tokens: int) -> None:
        self._model, self.lora = model, Lora(model.module)
        self._most_rows, self._most_tokens, self._prefill_tokens = (
            most_rows,
            most_tokens,
            prefill_tokens,
        )
        self._waiting: list[tuple[tuple[int, int, int], Row]] = []
        self._order = itertools.count()
        self._prefilling: Row | None = None
        self._rows: list[Row] = []
        self._cache = BatchCache()
        self._outbox: list[tuple[Inbox, Step | RequestError]] = []

    @property
    def stages(self) -> list[Callable[[], None]]:
        return [self.prefill, self.decode]

    def __len__(self) -> int:
        return len(self._waiting) + bool(self._prefilling) + len(self._rows)

    def add(self, row: Row) -> None:
        order = row.sequence.priority, row.sequence.queue_position, next(self._order)
        heapq.heappush(self._waiting, (order, row))

    def remove(self, row: Row) -> None:
        row.closed, row.cache = True, None
        if row is self._prefilling:
            self._prefilling = None
        elif row in self._rows:
            index = self._rows.index(row)
            self._cache.drop(index)
            self._rows[index] = self._rows[-1]
            self._rows.pop()
        else:
            self._waiting = [item for item in self._waiting if item[1] is not row]
            heapq.heapify(self._waiting)

    def take_outbox(self) -> list[tuple[Inbox, Step | RequestError]]:
        outbox, self._outbox = self._outbox, []
        return outbox

    def _next_to_prefill(self) -> Row | None:
        if self._prefilling is None and self._waiting and len(self._rows) < self._most_rows:
            rows = [*self._rows, self._waiting[0][1]]
            # Padding is real memory: every row is as wide as the widest may become.
            if len(rows) == 1 or len(rows) * max(row.width for row in rows) <= self._most_tokens:
                row = self._prefilling = heapq.heappop(self._waiting)[1]
                row.queued, row.cache = time.monotonic() - row.arrived, transformers.DynamicCache()
        return self._prefilling

    def prefill(self) -> None:
        """Prefill at most one step's tokens, so that a long prompt stalls no stream."""
        allowance = self._prefill_tokens
        while allowance > 0 and (row := self._next_to_prefill()):
            size = self._prefill_tokens
            if row.sequence.prompt_logprobs is not None:
                size = min(size, _SCORED_CHUNK)
            allowance -= min(size, len(row.prompt) - row.prefilled)
            try:
                if row.sequence.media and isinstance(row.prompt, list):
                    self.lora.select([row.adapter_id])
                    row.prompt = vision.embed(self._model, row.sequence.media)
                self._prefill_chunk(row, row.prompt[row.prefilled : row.prefilled + size])
            except Exception as error:
                self._fail(row, error)

    def _prefill_chunk(self, row: Row, chunk: list[int] | torch.Tensor) -> None:
        alternatives = row.sequence.prompt_logprobs
        self.lora.select([row.adapter_id])
        logits = self._model.prefill(chunk, row.cache, all_logits=alternatives is not None)
        if alternatives is not None:
            following = row.sequence.token_ids[row.prefilled + 1 : row.prefilled + 1 + len(chunk)]
            row.prompt_logprobs += _ranked(logits, following, alternatives)
        row.prefilled += len(chunk)
        if row.prefilled < len(row.prompt):
            self._outbox.append((row.inbox, Step(())))  # tells the watchdog of the progress
            return
        self._sample([row], logits[-1:])
        if not row.closed:
            try:
                self._cache.join(row.cache)
            except Exception as error:  # out of memory, with the cache half moved
                self._fail_all(error)
                raise
            self._rows.append(row)
            self._prefilling = row.cache = None

    def decode(self) -> None:
        if rows := list(self._rows):
            try:
                self.lora.select([row.adapter_id for row in rows])
                logits = self._model.decode(
                    [row.sampler.generated[-1] for row in rows], self._cache
                )
            except Exception as error:
                return self._fail_all(error)
            self._sample(rows, logits)

    def _sample(self, rows: list[Row], logits: torch.Tensor) -> None:
        peaks, bests = logits.max(1)
        finite, best_ids = peaks.isfinite().tolist(), bests.tolist()
        scored = any(row.sequence.logprobs is not None for row in rows)
        logprobs = logits.log_softmax(1) if scored else logits
        for index, row in enumerate(rows):
            sampler, count = row.sampler, row.sequence.logprobs
            try:
                if not finite[index]:
                    raise RequestError("the model's output for this request is not finite", 500)
                token = best_ids[index] if sampler.takes_the_best else sampler.choose(logits[index])
                step = Step((token,), finish=sampler.accept(token))
            except Exception as error:
                self._fail(row, error)
                continue
            if count is not None:
                step.logprobs = (float(logprobs[index, token]),)
            if count:
                top = logprobs[index].topk(count)
                step.top = (list(zip(top.indices.tolist(), top.values.tolist(), strict=True)),)
            if len(sampler.generated) == 1:
                step.queued_seconds = row.queued
                if row.sequence.prompt_logprobs is not None:
                    step.prompt_logprobs = row.prompt_logprobs
            self._outbox.append((row.inbox, step))
            if step.finish:
                self.remove(row)

    def _fail(self, row: Row, error: Exception) -> None:
        # After a CUDA fault this raises, which ends the engine's thread and turns health off.
        self._model.check_devices()
        if not isinstance(error, RequestError):
            facts = {"id": label(row.sequence.context.id)}
            log.error("the torch engine failed", exc_info=error, extra={"facts": facts})
            error = RequestError(f"the engine failed: {describe(error)}", 500)
        self._outbox.append((row.inbox, error))
        self.remove(row)

    def fail_everything(self, error: RequestError) -> None:
        waiting = [row for _, row in self._waiting]
        for row in filter(None, [*self._rows, self._prefilling, *waiting]):
            self._outbox.append((row.inbox, error))

    def _fail_all(self, error: Exception) -> None:
        self._model.check_devices()
        rows, self._rows = self._rows, []
        self._cache.clear()
        for row in rows:
            self._fail(row, error)

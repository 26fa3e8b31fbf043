"""The rolling batch: admit by priority, prefill in chunks, and decode one token for each row.

A row is waiting, then prefilling, then decoding, and may be closed in any of these. When the cache
is full, the least urgent row gives up its blocks and waits again. It then prefills what the prefix
cache no longer has of its prompt and its output, and goes on from there.

Every pass reads all the weights, so a short prompt has none of its own. It joins the next decode.

Invariants:

- At most one row is prefilling. A waiting row holds no blocks.
- After a decode step, the cache holds all of a decoding row's tokens but the last one sampled.
- Only a pass with finite logits adds to the prefix cache. NaN at one token also reaches the
  earlier tokens of its pass, which other rows may share.
- Steps and errors are put in the outbox, which the engine hands to the event loop.
"""

import heapq
import itertools
import time
from collections.abc import Callable

import torch

from slotwise.common.errors import RequestError, describe
from slotwise.common.logs import label, log
from slotwise.engines.base import Inbox, check_prompt_logprobs
from slotwise.engines.torch import vision
from slotwise.engines.torch.blocks import BLOCK, blocks_for
from slotwise.engines.torch.cache import PagedCache
from slotwise.engines.torch.choice import Chooser, score_prompt
from slotwise.engines.torch.lora import Lora
from slotwise.engines.torch.model import Model
from slotwise.engines.torch.row import Row
from slotwise.protocol.engine import Step

# Prompt logprobs keep two float32 rows of the vocabulary's size for each token of a chunk.
_SCORED_CHUNK = 256
_SHORT_PROMPT = 128  # tokens. A longer one gains little by sharing a pass
_MOST_MASK_CELLS = 1 << 22  # a decode step's mask is its new tokens by its longest row


class Batch:
    """Used by the engine's thread alone."""

    def __init__(self, model: Model, cache: PagedCache, most_rows: int, chunk_tokens: int) -> None:
        self._model, self.lora = model, Lora(model.module)
        self._cache, self._blocks = cache, cache.blocks
        self._chooser = Chooser()
        self._most_rows, self._chunk_tokens = most_rows, chunk_tokens
        self._waiting: list[tuple[tuple[int, int, int], Row]] = []
        self._arrivals = itertools.count()
        self._prefilling: Row | None = None
        self._rows: list[Row] = []
        self._joining: list[Row] = []  # those of `_rows` whose prompt the next decode step has
        self._is_retrying = False  # the last decode step failed, perhaps for such a prompt
        self._outbox: list[tuple[Inbox, Step | RequestError]] = []

    @property
    def stages(self) -> list[Callable[[], None]]:
        return [self.prefill, self.decode]

    def __len__(self) -> int:
        return len(self._waiting) + bool(self._prefilling) + len(self._rows)

    def add(self, row: Row) -> None:
        row.order = row.sequence.priority, row.sequence.queue_position, next(self._arrivals)
        heapq.heappush(self._waiting, (row.order, row))

    def remove(self, row: Row) -> None:
        row.closed = True
        if not self._stop(row):
            self._waiting = [item for item in self._waiting if item[1] is not row]
            heapq.heapify(self._waiting)

    def take_outbox(self) -> list[tuple[Inbox, Step | RequestError]]:
        outbox, self._outbox = self._outbox, []
        return outbox

    def _running(self) -> list[Row]:
        return [*self._rows, self._prefilling] if self._prefilling else list(self._rows)

    def _stop(self, row: Row) -> bool:
        """Take a row's place and blocks, and say whether it had any."""
        if row is self._prefilling:
            self._prefilling = None
        elif row in self._rows:
            self._rows.remove(row)
            if row in self._joining:
                self._joining.remove(row)
        else:
            return False
        self._blocks.close(row.table)
        return True

    def _preempt(self, row: Row) -> None:
        self._stop(row)
        heapq.heappush(self._waiting, (row.order, row))

    def _admit_next(self) -> None:
        row, found = self._waiting[0][1], []
        if not row.scores_prompt:  # cached tokens have no logits, and nor would the last one
            keys = row.keys()[: (row.length - 1) // BLOCK]
            found = self._blocks.find(keys)
            coming = itertools.chain.from_iterable(other.keys() for other in self._joining)
            if len(found) < len(keys) and keys[len(found)] in coming:
                return  # more of its prefix will be cached after the next step
        if self._joining and not self._mask_fits(row, 1):
            return
        # With a block to spare for each row, the newcomer is not preempted at once.
        lengths = [other.length + BLOCK for other in (*self._rows, row)]
        has_room = self._blocks.cost(found, row.length) + len(lengths) <= self._blocks.room
        if self._rows and not (has_room and self._cache.can_attend(lengths)):
            return
        self._prefilling = heapq.heappop(self._waiting)[1]
        row.table = self._blocks.open(found, row.length)
        if not row.sampler.generated:
            row.queued, row.cached_tokens = time.monotonic() - row.arrived, row.table.length
            row.prompt_logprobs = [None]

    def _next_to_prefill(self) -> Row | None:
        if self._prefilling is None and self._waiting and len(self._rows) < self._most_rows:
            self._admit_next()
        return self._prefilling

    def prefill(self) -> None:
        """Prefill at most one step's tokens, so that a long prompt stalls no stream."""
        allowance = self._chunk_tokens
        while allowance > 0 and (row := self._next_to_prefill()):
            size = self._chunk_tokens
            if row.scores_prompt:
                size = min(size, _SCORED_CHUNK)
            allowance -= min(size, row.lacking)
            try:
                if self._may_join(row):
                    self._join(row)
                    continue
                self.lora.select([row.adapter_id])
                self._embed_pictures(row)
                self._prefill_chunk(row, row.next_chunk(size))
            except Exception as error:
                self._fail(row, error)

    def _may_join(self, row: Row) -> bool:
        if row.prefills_alone or row.scores_prompt or row.sequence.embeds or row.sequence.media:
            return False
        if not self._model.decodes_prompts or self._is_retrying or len(self) == 1:
            return False
        is_short = row.lacking <= min(_SHORT_PROMPT, self._chunk_tokens)
        return is_short and self._mask_fits(row, row.lacking)

    def _mask_fits(self, row: Row, tokens: int) -> bool:
        """Say whether the next decode step can also take this many tokens of a new row."""
        tokens += sum(other.lacking for other in self._rows)
        return tokens * max(each.length for each in (*self._rows, row)) <= _MOST_MASK_CELLS

    def _join(self, row: Row) -> None:
        row.sampler.generator(self._model.device)  # if its seed is bad, it fails here and alone
        self._prefilling = None
        self._rows.append(row)
        self._joining.append(row)

    def _embed_pictures(self, row: Row) -> None:
        sequence = row.sequence
        if not sequence.media or row.embeds is not None:
            return
        if not vision.is_past_pictures(self._model, sequence.token_ids, row.table.length):
            row.embeds = vision.embed(self._model, sequence.media)

    def _prefill_chunk(self, row: Row, chunk: list[int] | torch.Tensor) -> None:
        start = row.table.length
        logits = self._model.prefill(self._cache, row.table, chunk, all_logits=row.scores_prompt)
        if row.scores_prompt:
            following = row.sequence.token_ids[start + 1 : row.table.length + 1]
            count = row.sequence.prompt_logprobs or 0
            scores = score_prompt(logits, following, count)
            check_prompt_logprobs(scores)
            row.prompt_logprobs += scores
        if row.table.length < row.length:
            if logits[-1].amax().isfinite():
                self._blocks.publish(row.table, row.keys())
            self._outbox.append((row.inbox, Step(())))  # tells the watchdog of the progress
            return
        self._prefilling = None
        self._rows.append(row)
        (step,) = self._chooser.choose([row.sampler], logits[-1:])
        if isinstance(step, Step):
            self._blocks.publish(row.table, row.keys())
        self._send([row], [step])

    def _make_room(self) -> None:
        """Give each decoding row a slot for its next token."""
        while len(running := self._running()) > 1:
            needed = sum(blocks_for(row.length) - len(row.table.blocks) for row in self._rows)
            lengths = [row.length for row in running]
            if needed <= self._blocks.room and self._cache.can_attend(lengths):
                break
            self._preempt(max(running, key=lambda row: row.order))
        for row in self._rows:
            self._blocks.extend(row.table, row.length)

    def decode(self) -> None:
        self._make_room()
        self._is_retrying = False
        if not self._rows:
            return
        rows = sorted(self._rows, key=lambda row: (row.lacking > 1, -row.table.length))
        tokens = [row.tokens(row.table.length, row.length) for row in rows]
        joining, self._joining = self._joining, []
        try:
            self.lora.select([row.adapter_id for row in rows], [len(new) for new in tokens])
            logits = self._model.decode(self._cache, [row.table for row in rows], tokens)
        except Exception as error:
            if joining:
                return self._separate(joining, error)
            return self._fail_each(rows, error)
        try:
            steps = self._chooser.choose([row.sampler for row in rows], logits)
        except Exception as error:
            return self._fail_each(rows, error)
        for row, new, step in zip(rows, tokens, steps, strict=True):
            has_filled_a_block = row.table.length % BLOCK < len(new)
            if has_filled_a_block and isinstance(step, Step):
                self._blocks.publish(row.table, row.keys())
        self._send(rows, steps)

    def _separate(self, joining: list[Row], error: Exception) -> None:
        """One of these prompts may have spoilt a step. Each gets its own pass, to fail alone."""
        self._model.check_devices()
        log.warning("a step with new prompts failed; each is tried alone: %s", describe(error))
        self._is_retrying = True
        for row in joining:
            row.prefills_alone = True
            self._preempt(row)
        self._recover_cache()

    def _send(self, rows: list[Row], steps: list[Step | Exception]) -> None:
        for row, step in zip(rows, steps, strict=True):
            if isinstance(step, Exception):
                self._fail(row, step)
                continue
            if len(row.sampler.generated) == 1:
                step.queued_seconds, step.cached_tokens = row.queued, row.cached_tokens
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
        self._recover_cache()

    def _fail_each(self, rows: list[Row], error: Exception) -> None:
        for row in rows:
            self._fail(row, error)

    def _recover_cache(self) -> None:
        if self._cache.failed_to_grow:  # every later pass would ask for the same memory
            for other in self._running():
                self._preempt(other)
            self._cache.clear()

    def fail_everything(self, error: RequestError) -> None:
        for row in [*self._running(), *(row for _, row in self._waiting)]:
            self._outbox.append((row.inbox, error))

"""The torch engine for a model that embeds or classifies: one forward pass for each sequence.

Each step takes the sequence whose turn it is, with the waiting ones that are nearest to it in
length. So batches span requests, and hold little padding.
"""

import asyncio
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from slotwise.common.errors import RequestError, describe
from slotwise.common.logs import log
from slotwise.engines.sentence.files import read_sentence_files
from slotwise.engines.sentence.info import vet_adapter
from slotwise.engines.torch.encoder import Encoder, Row
from slotwise.engines.torch.lora import Lora
from slotwise.engines.torch.thread import Outbox, ThreadedEngine
from slotwise.protocol.engine import Adapter, EngineInfo, Sequence, Sink
from slotwise.settings.model import Settings, TorchOptions

# The share of a batch that may be padding. A GPU gains more from a large batch than padding costs.
_PADDING = {"cpu": 0.1, "cuda": 0.4}
_BATCH_TOKENS = {"cpu": 1024, "cuda": 16384}


@dataclass(eq=False, slots=True)
class _Item:
    sequence: Sequence
    result: "asyncio.Future[np.ndarray]"

    @property
    def length(self) -> int:
        return len(self.sequence.token_ids)

    def put(self, result: np.ndarray | RequestError) -> None:
        if self.result.done():
            return
        if isinstance(result, RequestError):
            self.result.set_exception(result)
        else:
            self.result.set_result(result)


class PoolBatch:
    """Used by the engine's thread alone."""

    def __init__(self, encoder: Encoder, most_rows: int, most_tokens: int | None) -> None:
        kind = "cpu" if encoder.device.type == "cpu" else "cuda"
        self._encoder, self.lora = encoder, Lora(encoder.module)
        self._most_rows = most_rows if encoder.pads else 1
        self._most_tokens, self._padding = most_tokens or _BATCH_TOKENS[kind], _PADDING[kind]
        self._waiting: dict[_Item, tuple[int, int, int]] = {}  # each with its place in the order
        self._order = itertools.count()
        self._outbox: Outbox = []

    @property
    def stages(self) -> list[Callable[[], None]]:
        return [self.step]

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, item: _Item) -> None:
        sequence = item.sequence
        self._waiting[item] = sequence.priority, sequence.queue_position, next(self._order)

    def remove(self, item: _Item) -> None:
        self._waiting.pop(item, None)

    def take_outbox(self) -> Outbox:
        outbox, self._outbox = self._outbox, []
        return outbox

    def _choose(self) -> list[_Item]:
        first = min(self._waiting, key=self._waiting.__getitem__)
        others = (item for item in self._waiting if item is not first)
        chosen, width, tokens = [first], first.length, first.length
        for item in sorted(others, key=lambda item: abs(item.length - first.length)):
            size = max(width, item.length) * (len(chosen) + 1)
            is_full = size > self._most_tokens or len(chosen) == self._most_rows
            if is_full or tokens + item.length < size * (1 - self._padding):
                break
            chosen.append(item)
            width, tokens = max(width, item.length), tokens + item.length
        return chosen

    def step(self) -> None:
        items = self._choose()
        self._run(items)
        for item in items:
            del self._waiting[item]

    def _run(self, items: list[_Item]) -> None:
        sequences = [item.sequence for item in items]
        try:
            self.lora.select(
                [each.adapter.engine_id if each.adapter else None for each in sequences]
            )
            rows = [Row(each.token_ids, each.type_ids, each.pool_from) for each in sequences]
            vectors = self._encoder.run(rows)
        except Exception as error:
            if self._encoder.device.type == "cuda":
                torch.cuda.synchronize(self._encoder.device)  # it raises after a fault, for good
            if len(items) == 1:
                log.error("the torch engine failed", exc_info=error)
                failure = RequestError(f"the engine failed: {describe(error)}", 500)
                return self._outbox.append((items[0], failure))
        else:
            return self._outbox.extend(zip(items, vectors.numpy(), strict=True))
        for item in items:  # so that only the sequence at fault fails
            self._run([item])

    def fail_everything(self, error: RequestError) -> None:
        self._outbox += [(item, error) for item in self._waiting]


class PoolingEngine(ThreadedEngine[PoolBatch]):
    def _load(self, settings: Settings, options: TorchOptions) -> None:
        encoder = Encoder(settings, options, read_sentence_files(settings))
        embedding = encoder.module.get_input_embeddings()
        self.info = EngineInfo(
            name="torch",
            tokenizer=encoder.tokenizer,
            context_length=encoder.context_length,
            vocab_size=embedding.num_embeddings,
            hidden_size=embedding.embedding_dim,
            eos_ids=frozenset(),
            options=dict.fromkeys(("priority", "cache_salt")),
            model_config=encoder.config.to_dict(),
            pooling=encoder.pooling,
        )
        self._settings = settings
        self.batch = PoolBatch(encoder, settings.batch_size, options.max_num_batched_tokens)

    def vet_adapter(self, adapter: Adapter) -> None:
        assert self.info.pooling
        vet_adapter(self._settings, self.info.pooling, adapter)

    async def generate(self, sequence: Sequence, sink: Sink) -> None:
        raise RequestError("this model does not generate text; see option.task")

    async def pool(self, sequence: Sequence) -> np.ndarray:
        await self.check_health()
        item = _Item(sequence, self._loop.create_future())
        self._commands.put(functools.partial(self.batch.add, item))
        try:
            return await item.result
        except asyncio.CancelledError:
            self._commands.put(functools.partial(self.batch.remove, item))
            raise

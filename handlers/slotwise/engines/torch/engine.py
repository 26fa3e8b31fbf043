"""The torch engine as the event loop sees it. The batch runs on a thread of its own."""

import asyncio
import functools
import importlib.util

import numpy as np

from slotwise.common.errors import RequestError
from slotwise.engines.base import Inbox, end_tokens, to_torch
from slotwise.engines.torch import sampling, vision
from slotwise.engines.torch.batch import Batch
from slotwise.engines.torch.constraints import ConstraintCompiler
from slotwise.engines.torch.model import Model
from slotwise.engines.torch.pooling import PoolingEngine
from slotwise.engines.torch.row import Row, cache_root
from slotwise.engines.torch.thread import ThreadedEngine
from slotwise.protocol.engine import EngineInfo, Sequence, Sink
from slotwise.settings.model import Settings, TorchOptions

_FEATURES = ("prompt_embeds", "prompt_logprobs", "logits_processor", "priority", "cache_salt")


def _info(model: Model) -> EngineInfo:
    generation = model.generation_config
    guided = importlib.util.find_spec("llguidance") is not None
    return EngineInfo(
        name="torch",
        tokenizer=model.tokenizer,
        context_length=model.context_length,
        vocab_size=model.vocab_size,
        hidden_size=model.module.get_input_embeddings().embedding_dim,
        eos_ids=end_tokens(model.tokenizer, generation),
        options=dict.fromkeys([*sampling.OPTIONS, *_FEATURES, *["structured_outputs"] * guided]),
        refusals={} if guided else {"structured_outputs": "install the package llguidance"},
        generation_config=generation,
        model_config=model.config.to_dict(),
        orders_its_queue=True,
        constraint_libraries=["llguidance"],
        max_logprobs=min(20, model.vocab_size),
    )


class TorchEngine(ThreadedEngine[Batch]):
    def _load(self, settings: Settings, options: TorchOptions) -> None:
        model = Model(settings, options)
        info, self.render_chat = vision.with_pictures(_info(model), settings, options, model)
        self.info = info
        self._dtype = model.module.dtype
        self._constraints = ConstraintCompiler(info.tokenizer, info.vocab_size, info.eos_ids)
        self._caches_prefixes = options.enable_prefix_caching
        self.batch = Batch(
            model,
            model.new_cache(options.max_batch_total_tokens, settings.batch_size),
            settings.batch_size,
            options.max_num_batched_tokens or (256 if model.device.type == "cpu" else 2048),
        )

    def check(self, sequence: Sequence) -> None:
        if sequence.constraint:
            self._constraints.compile(sequence.constraint)
        if sequence.embeds:
            to_torch(sequence.embeds, self._dtype)

    def _row(self, sequence: Sequence, inbox: Inbox) -> Row:
        matcher = self._constraints.compile(sequence.constraint) if sequence.constraint else None
        sampler = sampling.Sampler(sequence, self.info.eos_ids, matcher)
        embeds = to_torch(sequence.embeds, self._dtype) if sequence.embeds else None
        root = cache_root(sequence) if self._caches_prefixes else None
        return Row(sequence, sampler, inbox, root, embeds)

    async def generate(self, sequence: Sequence, sink: Sink) -> None:
        await self.check_health()
        prepare = functools.partial(self._row, sequence, Inbox(sink))
        ngram_size = sequence.sampling.no_repeat_ngram_size
        slow = sequence.constraint or sequence.embeds or sequence.media or ngram_size
        row = await asyncio.to_thread(prepare) if slow else prepare()
        self._commands.put(functools.partial(self.batch.add, row))
        try:
            await row.inbox.ended
        finally:
            if not row.closed:
                self._commands.put(functools.partial(self.batch.remove, row))

    async def pool(self, sequence: Sequence) -> np.ndarray:
        raise RequestError("this model generates text; see option.task")


async def load(settings: Settings) -> TorchEngine | PoolingEngine:
    engine = PoolingEngine(settings) if settings.pools else TorchEngine(settings)
    await asyncio.wrap_future(engine.loaded)
    return engine

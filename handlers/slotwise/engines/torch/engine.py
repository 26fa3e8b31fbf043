"""The torch engine as the event loop sees it. The batch runs on a thread of its own."""

import asyncio
import functools
import importlib.util
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future

import torch

from slotwise.common.errors import EngineDeadError, RequestError, describe
from slotwise.common.logs import log
from slotwise.engines.base import Inbox, end_tokens, to_torch
from slotwise.engines.torch import sampling
from slotwise.engines.torch.batch import Batch, Row
from slotwise.engines.torch.constraints import ConstraintCompiler
from slotwise.engines.torch.model import Model
from slotwise.protocol.engine import Adapter, EngineInfo, Sequence, Sink, Step
from slotwise.settings.model import Settings, TorchOptions

# There is no prefix cache here, so requests share nothing whatever their cache_salt.
_FEATURES = ("prompt_embeds", "prompt_logprobs", "logits_processor", "priority", "cache_salt")


def _deliver(outbox: list[tuple[Inbox, Step | RequestError]]) -> None:
    for inbox, item in outbox:
        inbox.put(item)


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
        constraint_libraries=["llguidance"],
        max_logprobs=min(20, model.vocab_size),
    )


class TorchEngine:
    def __init__(self, settings: Settings) -> None:
        self._loop = asyncio.get_running_loop()
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._failure: str | None = None
        # torch keeps a pool of threads for each thread that calls it, so one does everything.
        self.loaded: Future[None] = Future()
        self._thread = threading.Thread(
            target=self._main, args=(settings,), name="slotwise-torch", daemon=True
        )
        self._thread.start()

    def _load(self, settings: Settings) -> None:
        options = TorchOptions.model_validate(settings.engine_args)
        model = Model(settings, options)
        self.info = info = _info(model)
        self._dtype = model.module.dtype
        self._constraints = ConstraintCompiler(info.tokenizer, info.vocab_size, info.eos_ids)
        self.batch = Batch(
            model,
            settings.batch_size,
            options.max_batch_total_tokens or model.token_budget(),
            options.max_num_batched_tokens or (256 if model.device.type == "cpu" else 2048),
        )
        info.layers = self.batch.lora

    def _main(self, settings: Settings) -> None:
        try:
            self._load(settings)
        except BaseException as error:
            return self.loaded.set_exception(error)
        self.loaded.set_result(None)
        try:
            with torch.inference_mode():
                while self._run_commands():
                    for work in (self.batch.prefill, self.batch.decode):
                        work()
                        if outbox := self.batch.take_outbox():
                            self._loop.call_soon_threadsafe(_deliver, outbox)
            self._failure = "it was closed"
        except BaseException as error:
            log.critical("the torch engine's thread failed", exc_info=error)
            self._failure = describe(error)
            self.batch.fail_everything(EngineDeadError(self._failure))
            self._loop.call_soon_threadsafe(_deliver, self.batch.take_outbox())

    def _run_commands(self) -> bool:
        """Carry out what the loop has asked for, waiting if there is nothing to run."""
        while not (len(self.batch) and self._commands.empty()):
            command = self._commands.get()
            if command is None:
                return False
            command()
            del command  # or its sequence would stay in memory while this thread waits
        return True

    def _row(self, sequence: Sequence, inbox: Inbox) -> Row:
        matcher = self._constraints.compile(sequence.constraint) if sequence.constraint else None
        sampler = sampling.Sampler(sequence, self.info.eos_ids, matcher)
        prompt = to_torch(sequence.embeds, self._dtype) if sequence.embeds else sequence.token_ids
        return Row(sequence, prompt, sampler, inbox)

    async def generate(self, sequence: Sequence, sink: Sink) -> None:
        await self.check_health()
        prepare = functools.partial(self._row, sequence, Inbox(sink))
        slow = sequence.constraint or sequence.embeds
        row = await asyncio.to_thread(prepare) if slow else prepare()
        self._commands.put(functools.partial(self.batch.add, row))
        try:
            await row.inbox.ended
        finally:
            if not row.closed:
                self._commands.put(functools.partial(self.batch.remove, row))

    async def load_adapter(self, adapter: Adapter) -> None:
        weights = await asyncio.to_thread(self.batch.lora.read, adapter)
        self._commands.put(functools.partial(self.batch.lora.add, adapter.engine_id, weights))

    async def unload_adapter(self, adapter: Adapter) -> None:
        self._commands.put(functools.partial(self.batch.lora.remove, adapter.engine_id))

    async def check_health(self) -> None:
        if self._failure:
            raise EngineDeadError(self._failure)

    async def is_working(self) -> bool:
        return False  # it reports each chunk of a prefill, so silence means that it is stuck

    async def close(self) -> None:
        self._commands.put(None)
        await asyncio.to_thread(self._thread.join, 5)


async def load(settings: Settings) -> TorchEngine:
    engine = TorchEngine(settings)
    await asyncio.wrap_future(engine.loaded)
    return engine

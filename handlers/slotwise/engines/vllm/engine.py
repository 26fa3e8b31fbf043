"""The vLLM engine."""

import asyncio
import contextlib
import os
import time
from typing import Any

import numpy as np
import vllm
from vllm import envs
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine import exceptions
from vllm.v1.engine.async_llm import AsyncLLM

from slotwise.common import processes
from slotwise.common.errors import (
    EngineDeadError,
    LoadError,
    NotFiniteError,
    RequestError,
    describe,
)
from slotwise.common.logs import log
from slotwise.common.tasks import in_daemon_thread
from slotwise.common.types import Json
from slotwise.engines import formats
from slotwise.engines.base import accepted, end_tokens, to_torch
from slotwise.engines.vllm import (
    arguments,
    chat,
    compat,
    lora,
    nans,
    parallel,
    pooling,
    refusals,
    sampling,
)
from slotwise.engines.vllm.outputs import Reader
from slotwise.engines.vllm.parsers import Parsers
from slotwise.protocol.engine import Adapter, Engine, EngineInfo, Sequence, Sink
from slotwise.settings.model import POOLING_TASKS, Settings
from slotwise.settings.parallel import layout_of

_DEAD = "vLLM's engine process has died"
_MOST_LOGPROBS = 1024  # where vLLM is told to allow any number


def _asks_workers(llm: Any) -> bool:
    """Say whether adapters are checked against the loaded model."""
    return bool(llm.vllm_config.lora_config) and compat.has_extension(llm)


class VllmEngine(Engine):
    def __init__(self, settings: Settings, llm: Any, no_prompt_logprobs: str | None) -> None:
        self.llm, self._stall_timeout = llm, settings.stall_timeout
        compat.fail_requests_with_nans(llm)  # first, so that it sees only what the shortcut leaves
        self.shortcut, self._salts = compat.Shortcut(llm), nans.CacheSalts()
        self._processes = compat.processes_of(llm)
        self._is_on_one_host = layout_of(settings).on_one_host
        self._by_priority = llm.vllm_config.scheduler_config.policy == "priority"
        config, tokenizer = llm.model_config, llm.renderer.tokenizer
        if config.runner_type != "generate" and not settings.pools:
            raise LoadError(f"this model does not generate text; set {POOLING_TASKS}")
        own = config.try_get_generation_config()
        # A model that only transcribes is served by vLLM's own routes, which read that file.
        uses_own = config.generation_config != "vllm" and not config.is_encoder_decoder
        defaults = dict(config.get_diff_sampling_param())
        defaults.update(
            max_new_tokens=defaults.pop("max_tokens", None), do_sample=own.get("do_sample")
        )
        options, reasons = sampling.honoured(settings, llm.vllm_config, no_prompt_logprobs)
        eos_ids = end_tokens(tokenizer, own)
        renderer = chat.ChatRenderer(settings, llm.renderer, config)
        self.info = EngineInfo(
            name="vllm",
            tokenizer=tokenizer,
            context_length=config.max_model_len,
            vocab_size=config.get_vocab_size(),
            hidden_size=config.get_inputs_embeds_size(),
            eos_ids=eos_ids,
            options=options,
            refusals=reasons,
            generation_config={**(own if uses_own else {}), **defaults},
            model_config=config.hf_config.to_dict(),
            max_logprobs=config.max_logprobs if config.max_logprobs >= 0 else _MOST_LOGPROBS,
            batch_size=compat.batch_size(llm.vllm_config),
            orders_its_queue=self._by_priority,
            adapter_capacity=lora.adapter_capacity(settings, compat.has_extension(llm)),
            # Both, whatever the back end: xgrammar alone passes a regex that then kills vLLM.
            constraint_libraries=["xgrammar", "llguidance"],
            limits=compat.limits(llm.vllm_config, len(eos_ids)),
            chat_template=None if settings.pools else renderer.found_template(),
            renders_every_chat=renderer.renders_every_chat,
            hides_state=bool(config.logits_processors),
            defers_constraints=True,
            media=compat.media_limits(llm.renderer),
        )
        self.layers = lora.LoadedLayers(settings, llm) if _asks_workers(llm) else None
        self.render_chat, self.add_parser = renderer, Parsers(settings, tokenizer, config).add
        if settings.pools:
            self.pooler = pooling.Pooler(settings, config)
            self.info = self.pooler.amended(self.info)

    def check(self, sequence: Sequence) -> None:
        if not self.info.pooling:
            refusals.check(self.llm, sequence)

    def vet_adapter(self, adapter: Adapter) -> None:
        if self.info.pooling:
            self.pooler.vet_adapter(adapter)
        lora.prepare_config(self.llm, adapter)

    def spell_bad_words(self, words: list[str]) -> list[list[int]]:
        return sampling.spell_bad_words(self.info.tokenizer, words)

    def response_object(self, reply: Json) -> Any:
        return chat.response_object(reply)

    async def _prompt(self, sequence: Sequence, salt: str | None) -> Any:
        prompt: dict[str, Any] = {"cache_salt": salt} if salt else {}
        if sequence.media:  # with the ids alone, the model would see placeholders and no picture
            return {**sequence.media, **prompt, "prompt_token_ids": sequence.token_ids}
        if sequence.embeds:
            dtype = self.llm.model_config.dtype
            prompt["prompt_embeds"] = await asyncio.to_thread(to_torch, sequence.embeds, dtype)
        else:
            prompt["prompt_token_ids"] = sequence.token_ids
        return self.llm.renderer.render_cmpl([prompt])[0]

    def _avoids_cache(self, sequence: Sequence) -> bool:
        """Say whether a cache hit could leave a prefill of one token, where that is unsafe."""
        config = self.llm.vllm_config
        if not compat.pads_short_prefills(config):
            return False
        return bool(sequence.prompt_length % config.cache_config.block_size == 1)

    def _failure(self, error: Exception, sequence: Sequence, begun: bool) -> RequestError:
        if isinstance(error, RequestError):
            return error
        if isinstance(error, exceptions.EngineDeadError) or self.llm.errored:
            return EngineDeadError(_DEAD)
        if not begun and (refusal := refusals.as_refusal(error, sequence)):
            return refusal
        return RequestError(f"vLLM failed: {describe(error)}", getattr(error, "http_status", 500))

    async def _add(self, sequence: Sequence, params: Any, salt: str | None) -> Any:
        """Submit a sequence, and return the collector of its outputs."""
        add = self.llm.add_request
        return await add(
            sequence.key,
            await self._prompt(sequence, salt),
            params,
            lora_request=lora.lora_request(sequence.adapter) if sequence.adapter else None,
            priority=sampling.queue_priority(sequence) if self._by_priority else 0,
            arrival_time=time.time() - sequence.waited_seconds,  # so that its metrics count that
            trace_headers=sequence.trace_headers,
            **(sequence.hints and accepted(add, **sequence.hints)),
        )

    async def _abort(self, sequence: Sequence) -> None:
        with contextlib.suppress(Exception):  # a dead engine cannot be told to abort
            await self.llm.abort(sequence.key)

    async def generate(self, sequence: Sequence, sink: Sink) -> None:
        reader = Reader(sequence, sink, self.info.eos_ids)
        try:
            return await self._read(sequence, reader, self._salts.shared(sequence))
        except NotFiniteError:
            self._salts.abandon_cache(sequence)
            if reader.begun:
                raise
        # The NaN may have come from a prefix that another request cached.
        reader = Reader(sequence, sink, self.info.eos_ids)
        await self._read(sequence, reader, self._salts.private(sequence))

    async def _read(self, sequence: Sequence, reader: Reader, salt: str | None) -> None:
        try:
            params = sampling.sampling_params(sequence, self._avoids_cache(sequence))
            await reader.read(await self._add(sequence, params, salt), self.shortcut)
        except Exception as error:
            raise self._failure(error, sequence, reader.begun) from None
        finally:
            if not reader.finished:
                await self._abort(sequence)

    async def pool(self, sequence: Sequence) -> np.ndarray:
        collector, output = None, None
        try:
            collector = await self._add(*self.pooler.prepare(sequence), sequence.cache_salt)
            while not (output := await collector.get()).finished:
                pass
            if getattr(output, "error", None) or not output.outputs.data.numel():
                raise RequestError("vLLM ended the request without a result", 500)
            return await self.pooler.finish(output.outputs.data, sequence)
        except Exception as error:
            raise self._failure(error, sequence, collector is not None) from None
        finally:
            if not (output and output.finished):
                await self._abort(sequence)

    async def load_adapter(self, adapter: Adapter) -> None:
        try:
            await self.llm.add_lora(lora.lora_request(adapter))
        except Exception:
            await self.check_health()
            await self.llm.remove_lora(adapter.engine_id)  # a failed one stays listed otherwise
            raise

    async def unload_adapter(self, adapter: Adapter) -> None:
        await self.llm.remove_lora(adapter.engine_id)

    async def check_health(self) -> None:
        if self.llm.errored:
            raise EngineDeadError(_DEAD)

    async def is_working(self) -> bool:
        """vLLM returns nothing during a chunked prefill or while it compiles a kernel or grammar.

        Its core answers a call between two steps, and one step may take as long as vLLM allows.
        """
        seconds = max(envs.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS - self._stall_timeout, 10)
        try:
            await asyncio.wait_for(self.llm.is_sleeping(), seconds)
        except Exception:
            return False
        return True

    async def close(self) -> None:
        await in_daemon_thread(self._shut_down)

    def _shut_down(self) -> None:
        try:
            self.llm.shutdown()
        finally:
            if self._processes:  # workers may outlive their core, and would keep the GPUs
                processes.kill(self._processes)

    def why_not_replaceable(self) -> str | None:
        return None if self._is_on_one_host else "its other hosts cannot be restarted from here"


def prepare_process(settings: Settings, args: Any) -> None:
    """Set what vLLM's processes read from the environment when they start."""
    # A fork would copy this process's threads and sockets, DJL's among them.
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    nans.ask_vllm_to_count()
    compat.warn_if_untried()
    parallel.prepare(settings, args)


async def load(settings: Settings) -> VllmEngine:
    args = arguments.engine_arguments(settings)
    prepare_process(settings, args)
    return await start(settings, args)


async def start(settings: Settings, args: Any) -> VllmEngine:
    try:
        # This context chooses the same batch sizes for each kind of GPU as `vllm serve` gets.
        context = UsageContext.OPENAI_API_SERVER
        llm = await in_daemon_thread(lambda: AsyncLLM.from_engine_args(args, usage_context=context))
    except Exception as error:
        raise LoadError(f"vLLM did not start: {describe(error)}") from error
    return await adopt(settings, llm)


async def adopt(settings: Settings, llm: Any) -> VllmEngine:
    try:
        envs.enable_envs_cache()  # as its own processes do; else it reads a variable every token
        await compat.mend_cpu_runner(llm)
        await nans.guard_workers(llm)
        refusal = await lora.guard_head(llm) if settings.enable_lora else None
        engine = VllmEngine(settings, llm, refusal)
        await asyncio.to_thread(formats.equip, settings, engine, llm.model_config)
        if settings.pools:
            await engine.pooler.check_task(llm)
        log.info(
            "vLLM %s: model runner %s; tokens come from its %s; "
            "adapters are checked against the %s; prompt logprobs are %s",
            vllm.__version__,
            "V2" if compat.uses_gpu_runner(llm.vllm_config) else "V1",
            "core" if engine.shortcut.is_on else "output processor",
            "loaded model" if _asks_workers(llm) else "checkpoint",
            "refused" if refusal else "served",
        )
        return engine
    except BaseException:
        llm.shutdown()
        raise

"""The vLLM engine."""

import asyncio
import contextlib
import os
from collections.abc import AsyncGenerator
from typing import Any

from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.request import LoRARequest
from vllm.v1.engine import exceptions
from vllm.v1.engine.async_llm import AsyncLLM

from slotwise.core.adapters.files import read_config, tensor_names
from slotwise.core.errors import EngineDeadError, LoadError, RequestError, describe
from slotwise.core.types import Adapter, EngineInfo, Request, Step, Top
from slotwise.engines.base import accepted, end_tokens, to_torch
from slotwise.engines.vllm import arguments, chat, sampling
from slotwise.settings.model import Settings

_DEAD = "vLLM's engine process has died"
_PACKED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_MOST_LOGPROBS = 1024  # where vLLM is told to allow any number


def _lora(adapter: Adapter) -> Any:
    return LoRARequest(adapter.engine_name, adapter.engine_id, str(adapter.path))


def _top(position: dict[int, Any], count: int | None) -> Top:
    ranked = sorted(position.items(), key=lambda item: -item[1].logprob)
    return [(token, scored.logprob) for token, scored in ranked[:count]]


def _add_first_facts(step: Step, output: Any) -> None:
    step.cached_tokens = output.num_cached_tokens or 0
    if stats := output.metrics:
        step.queued_seconds = max(stats.scheduled_ts - stats.queued_ts, 0.0)
    if output.prompt_logprobs:
        step.prompt_logprobs = [
            position and {token: (one.logprob, one.rank) for token, one in position.items()}
            for position in output.prompt_logprobs
        ]


class VllmEngine:
    def __init__(self, settings: Settings, llm: Any) -> None:
        self.llm = llm
        config, tokenizer = llm.model_config, llm.renderer.tokenizer
        if tokenizer is None:
            raise LoadError("option.skip_tokenizer_init is refused: replies are made of text")
        if config.runner_type != "generate":
            raise LoadError("this model does not generate text, and embeddings are not supported")
        own = config.try_get_generation_config()
        defaults = dict(config.get_diff_sampling_param())
        defaults.update(max_new_tokens=defaults.pop("max_tokens", None))
        options, refusals = sampling.honoured(llm.vllm_config)
        self.info = EngineInfo(
            name="vllm",
            tokenizer=tokenizer,
            context_length=config.max_model_len,
            vocab_size=config.get_vocab_size(),
            hidden_size=config.get_inputs_embeds_size(),
            eos_ids=end_tokens(tokenizer, own),
            options=options,
            refusals=refusals,
            generation_config={**defaults, "do_sample": own.get("do_sample")},
            model_config=config.hf_config.to_dict(),
            max_logprobs=config.max_logprobs if config.max_logprobs >= 0 else _MOST_LOGPROBS,
            adapter_capacity=arguments.adapter_capacity(settings),
            vet_adapter=self._vet,
            render_chat=chat.ChatRenderer(settings, llm.renderer, config),
            response_object=chat.response_object,
        )

    async def _prompt(self, request: Request) -> Any:
        prompt: dict[str, Any] = {"cache_salt": request.cache_salt} if request.cache_salt else {}
        if request.embeds:
            dtype = self.llm.model_config.dtype
            prompt["prompt_embeds"] = await asyncio.to_thread(to_torch, request.embeds, dtype)
        else:
            prompt["prompt_token_ids"] = request.token_ids
        return self.llm.renderer.render_cmpl([prompt])[0]

    def _failure(self, error: Exception, request: Request, begun: bool) -> RequestError:
        if isinstance(error, RequestError):
            return error
        if isinstance(error, exceptions.EngineDeadError) or self.llm.errored:
            return EngineDeadError(_DEAD)
        cause = error.__cause__ if isinstance(error, exceptions.EngineGenerateError) else error
        cause = cause or error
        # Its validation error stopped being a ValueError between releases.
        kinds = {kind.__name__ for kind in type(cause).__mro__}
        if not begun and kinds & {"ValueError", "TypeError", "VLLMClientError"}:
            param = request.guide.source if request.guide else None
            param = getattr(cause, "parameter", None) or param
            return RequestError(f"vLLM refuses {param or 'the request'}: {cause}", param=param)
        return RequestError(f"vLLM failed: {describe(cause)}", getattr(cause, "http_status", 500))

    async def generate(self, request: Request) -> AsyncGenerator[Step, None]:
        outputs, begun = None, False
        chosen = "logprob_token_ids" in request.options
        rivals = None if chosen else request.logprobs
        try:
            outputs = self.llm.generate(
                await self._prompt(request),
                sampling.sampling_params(request),
                request.key,
                lora_request=_lora(request.adapter) if request.adapter else None,
                priority=request.priority,
                trace_headers=request.trace_headers,
                **(request.hints and accepted(self.llm.generate, **request.hints)),
            )
            async for output in outputs:
                one = output.outputs[0]
                step = Step(one.token_ids, None, None, one.finish_reason)
                if scores := one.logprobs:
                    step.logprobs = [
                        at[t].logprob for at, t in zip(scores, one.token_ids, strict=True)
                    ]
                    if rivals or chosen:
                        step.top = [_top(position, rivals) for position in scores]
                if not begun:
                    begun = bool(one.token_ids)
                    _add_first_facts(step, output)
                if step.finish:
                    await anext(outputs, None)  # run it out, or closing it would send an abort
                    self._check_ending(step.finish, request)
                yield step
        except Exception as error:
            raise self._failure(error, request, begun) from None
        finally:
            if outputs is not None:
                with contextlib.suppress(Exception):  # a dead engine cannot be told to abort
                    await outputs.aclose()

    def _check_ending(self, finish: str, request: Request) -> None:
        if finish == "error" and request.guide:
            source = request.guide.source
            raise RequestError(f"vLLM cannot apply {source} to this model", param=source)
        if finish in ("error", "abort"):
            raise RequestError(f"vLLM ended the request with the reason {finish}", 500)

    def _vet(self, adapter: Adapter) -> None:
        lora_config = self.llm.vllm_config.lora_config
        PEFTHelper.from_local_dir(str(adapter.path), None).validate_legal(lora_config)
        # Older releases drop these without a word, and then compute another adapter.
        config = read_config(adapter.path)
        for name in ("rank_pattern", "alpha_pattern"):
            if config.get(name) and name not in PEFTHelper.__dataclass_fields__:
                raise ValueError(f"this vLLM ignores its {name}")
        if targets := lora_config.target_modules:
            served = {*targets, *(part for one in targets for part in _PACKED.get(one, ()))}
            for key in tensor_names(adapter.path):
                if served.isdisjoint(key.split(".")):
                    raise ValueError(
                        f"vLLM would leave out its {key}: see option.lora_target_modules, which "
                        "option.enable_prompt_embeds also limits"
                    )

    async def load_adapter(self, adapter: Adapter) -> None:
        try:
            await self.llm.add_lora(_lora(adapter))
        except Exception:
            await self.check_health()
            await self.llm.remove_lora(adapter.engine_id)  # a failed one stays listed otherwise
            raise

    async def unload_adapter(self, adapter: Adapter) -> None:
        await self.llm.remove_lora(adapter.engine_id)

    async def check_health(self) -> None:
        if self.llm.errored:
            raise EngineDeadError(_DEAD)

    async def close(self) -> None:
        self.llm.shutdown()


async def load(settings: Settings) -> VllmEngine:
    # A fork would copy this process's threads and sockets, DJL's among them.
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    args = arguments.engine_arguments(settings)
    one_host = args.distributed_executor_backend != "ray" and getattr(args, "nnodes", 1) == 1
    if one_host and args.data_parallel_size == 1 and not args.kv_transfer_config:
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    try:
        llm = AsyncLLM.from_engine_args(args)
    except Exception as error:
        raise LoadError(f"vLLM did not start: {describe(error)}") from error
    try:
        return VllmEngine(settings, llm)
    except BaseException:
        llm.shutdown()
        raise

"""The TensorRT-LLM engine."""

import asyncio
import contextlib
import json
import threading
from pathlib import Path
from typing import Any

import transformers
from tensorrt_llm.executor import LoRARequest

from slotwise.core.adapters.files import LORA_KEY, tensor_names
from slotwise.core.errors import EngineDeadError, LoadError, RequestError, describe
from slotwise.core.types import Adapter, EngineInfo, Json, Ranked, Request, Sink, Step
from slotwise.engines.base import Inbox, accepted, end_tokens, require_plain_lora
from slotwise.engines.trtllm import arguments, sampling
from slotwise.settings.model import Settings

_WATCH_SECONDS = 1.0
_SHUTDOWN_SECONDS = 5.0
_MODULES = {
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "o_proj": "attn_dense",
    "qkv_proj": "attn_qkv",
    "gate_proj": "mlp_h_to_4h",
    "up_proj": "mlp_gate",
    "down_proj": "mlp_4h_to_h",
    "gate_up_proj": "mlp_gate_up",
}


def _configs(settings: Settings, values: Json) -> tuple[Json, Json, int | None]:
    """Return the model's config, its generation config, and a built engine's longest sequence."""
    source: Any = {"revision": settings.revision, "trust_remote_code": settings.trust_remote_code}
    file = Path(settings.model) / "config.json"
    own = json.loads(file.read_bytes()) if file.is_file() else {}
    if "build_config" in own:
        config, built = own["pretrained_config"], own["build_config"].get("max_seq_len")
    else:
        loaded = transformers.AutoConfig.from_pretrained(settings.model, **source)
        config = loaded.get_text_config().to_dict()
        built = getattr(values.get("build_config"), "max_seq_len", None)
    generation = {}
    with contextlib.suppress(OSError):
        folder = values.get("tokenizer") if "build_config" in own else None
        saved = transformers.GenerationConfig.from_pretrained(
            folder or settings.model, revision=settings.revision
        )
        generation = saved.to_diff_dict()
    return config, generation, built


def _score(position: Any, token: int) -> float | None:
    """A position is a bare number, or the top few, which need not include the sampled token."""
    if isinstance(position, dict):
        return position[token].logprob if token in position else None
    return float(position)


def _ranked(position: Any) -> Ranked:
    return {token: (one.logprob, one.rank) for token, one in position.items()}


class TrtllmEngine:
    def __init__(self, settings: Settings, llm: Any, values: Json) -> None:
        self.llm = llm
        self._open: dict[Inbox, asyncio.Task[None]] = {}
        self._failure: str | None = None
        backend = arguments.backend(settings)
        config, generation, built = _configs(settings, values)
        tokenizer = getattr(llm.tokenizer, "tokenizer", llm.tokenizer)
        options, refusals = sampling.honoured(backend, values)
        self._scores = backend == "pytorch" or bool(values.get("gather_generation_logits"))
        most = 20 if backend != "pytorch" or arguments.version() >= (1, 2) else 1
        self._lora_modules = getattr(values.get("lora_config"), "lora_target_modules", None)
        self.info = EngineInfo(
            name="trtllm",
            tokenizer=tokenizer,
            context_length=built or values.get("max_seq_len") or config["max_position_embeddings"],
            vocab_size=config["vocab_size"],
            hidden_size=config["hidden_size"],
            eos_ids=end_tokens(tokenizer, generation),
            options=options,
            refusals=refusals,
            generation_config=generation,
            model_config=config,
            vet_adapter=self._vet,
            max_logprobs=most if self._scores else 0,
        )
        self._watchdog = asyncio.get_running_loop().create_task(self._watch())

    def _submit(self, request: Request) -> Any:
        """Call it on the loop: a result is bound to the loop that is running when it is made."""
        lora = None
        if adapter := request.adapter:
            if self._lora_modules is None:
                raise RequestError("the engine has no lora_config, so the base would answer", 500)
            lora = LoRARequest(adapter.engine_name, adapter.engine_id, str(adapter.path))
        # For TensorRT-LLM, 0 means no scores at all.
        wanted = request.logprobs is not None and self._scores
        logprobs = max(request.logprobs or 0, 1) if wanted else None
        generate = self.llm.generate_async
        return generate(
            list(request.token_ids),
            sampling_params=sampling.sampling_params(request, self.info.vocab_size, logprobs),
            lora_request=lora,
            streaming=True,
            **accepted(
                generate, cache_salt=request.cache_salt, trace_headers=request.trace_headers
            ),
        )

    def _step(self, request: Request, output: Any, sent: int) -> Step:
        """Copy what is new. The object is the same each time, and its diffs can be stale."""
        tokens, finish = list(output.token_ids[sent:]), output.finish_reason
        ends = set(request.options.get("stop_token_ids", ()))
        if not request.options.get("ignore_eos"):
            ends |= self.info.eos_ids
        # With ignore_eos it drops the stop tokens too, and 1.0 knows only one end token.
        early = request.options.get("min_tokens", 0) - sent
        if (
            at := next((i for i, t in enumerate(tokens) if t in ends and i >= early), None)
        ) is not None:
            tokens, finish = tokens[: at + 1], "stop"
        if finish in ("cancelled", "timeout"):
            raise RequestError(f"TensorRT-LLM ended the request with the reason {finish}", 500)
        step = Step(tokens, finish=finish)
        positions = (output.logprobs or [])[sent : sent + len(tokens)]
        if request.logprobs is not None and len(positions) == len(tokens):
            step.logprobs = list(map(_score, positions, tokens))
            if request.logprobs and all(isinstance(position, dict) for position in positions):
                step.top = [
                    sorted(((t, one.logprob) for t, one in at.items()), key=lambda pair: -pair[1])
                    for at in positions
                ]
        if not sent and output.prompt_logprobs:
            # Each of its positions scores the token that follows.
            step.prompt_logprobs = [None, *map(_ranked, output.prompt_logprobs)][
                : len(request.token_ids)
            ]
        return step

    def _as_failure(self, error: Exception, begun: bool) -> RequestError:
        if isinstance(error, RequestError):
            return error
        if self._death():
            return EngineDeadError(self._failure or "")
        refused = (
            isinstance(error, ValueError | TypeError) or type(error).__name__ == "RequestError"
        )
        if refused and not begun:
            return RequestError(f"TensorRT-LLM refuses the request: {error}")
        return RequestError(f"TensorRT-LLM failed: {describe(error)}", 500)

    async def _relay(self, request: Request, result: Any, inbox: Inbox) -> None:
        sent = 0
        try:
            async for _ in result:
                step = self._step(request, result.outputs[0], sent)
                step.cached_tokens = getattr(result, "cached_tokens", 0)
                sent += len(step.token_ids)
                inbox.put(step)
                if step.finish:
                    return
            inbox.put(Step((), finish="stop"))
        except Exception as error:
            inbox.put(self._as_failure(error, sent > 0))

    async def generate(self, request: Request, sink: Sink) -> None:
        await self.check_health()
        try:
            result = self._submit(request)
        except Exception as error:
            raise self._as_failure(error, begun=False) from None
        # Through an inbox, so that the watchdog can reach a request that nothing else would wake.
        inbox = Inbox(sink)
        self._open[inbox] = asyncio.create_task(self._relay(request, result, inbox))
        try:
            await inbox.ended
        finally:
            self._open.pop(inbox).cancel()
            if not result.finished:  # it keeps generating for a caller that merely stops reading
                with contextlib.suppress(Exception):
                    result.abort()

    def _death(self) -> str | None:
        """Look for a dead executor. There is no public sign, so each of these may be absent."""
        executor = getattr(self.llm, "_executor", None)
        errors = getattr(executor, "_error_queue", None)
        if self._failure:
            pass
        elif any(future.done() for future in getattr(executor, "mpi_futures", None) or ()):
            self._failure = "a TensorRT-LLM worker has exited"
        elif errors is not None and not errors.empty():
            self._failure = "a TensorRT-LLM worker has failed"
        elif getattr(executor, "is_shutdown", bool)():
            self._failure = "TensorRT-LLM has shut down"
        return self._failure

    async def _watch(self) -> None:
        while not (reason := self._death()):
            await asyncio.sleep(_WATCH_SECONDS)
        for inbox in self._open:
            inbox.put(EngineDeadError(reason))

    async def load_adapter(self, adapter: Adapter) -> None:
        """The worker loads it on first use."""

    def _vet(self, adapter: Adapter) -> None:
        """A bad adapter would kill the worker."""
        unsupported = ("rank_pattern", "alpha_pattern", "modules_to_save", "lora_bias")
        require_plain_lora(adapter, also=unsupported)
        for key in tensor_names(adapter.path):
            match = LORA_KEY.fullmatch(key)
            name = match[1].rpartition(".")[2] if match else ""
            if not match or name in ("embed_tokens", "lm_head"):
                raise ValueError(f"TensorRT-LLM would leave out its {key}")
            if "expert" not in key and _MODULES.get(name, "") not in (
                "",
                *(self._lora_modules or ()),
            ):
                raise ValueError(
                    f"its {name} needs {_MODULES[name]} in lora_config's lora_target_modules"
                )

    async def unload_adapter(self, adapter: Adapter) -> None:
        """TensorRT-LLM evicts adapters by itself, and the id is never used again."""

    async def check_health(self) -> None:
        if reason := self._death():
            raise EngineDeadError(reason)

    async def close(self) -> None:
        self._watchdog.cancel()
        # Its shutdown waits for the workers without a limit, and may raise one's old error.
        closing = threading.Thread(target=self._shut_down, daemon=True)
        closing.start()
        await asyncio.to_thread(closing.join, _SHUTDOWN_SECONDS)

    def _shut_down(self) -> None:
        with contextlib.suppress(Exception):
            self.llm.shutdown()


async def load(settings: Settings) -> TrtllmEngine:
    try:
        values = arguments.llm_arguments(settings)
        llm = arguments.llm_class(settings)(**values)
    except (ValueError, TypeError, RuntimeError, ImportError) as error:
        raise LoadError(f"TensorRT-LLM did not start: {describe(error)}") from error
    try:
        return TrtllmEngine(settings, llm, values)
    except BaseException:
        llm.shutdown()
        raise

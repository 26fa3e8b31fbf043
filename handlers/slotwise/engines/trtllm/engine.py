"""The TensorRT-LLM engine."""

import asyncio
import contextlib
import json
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from tensorrt_llm.executor import LoRARequest

from slotwise.common.errors import EngineDeadError, LoadError, RequestError, describe
from slotwise.common.tasks import in_daemon_thread
from slotwise.common.types import Json
from slotwise.engines.base import Inbox, accepted, end_tokens
from slotwise.engines.trtllm import arguments, compat, prompt_scores, reservations, sampling
from slotwise.protocol.engine import Adapter, Engine, EngineInfo, Sequence, Sink, Step
from slotwise.protocol.events import RankedLogprobs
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


def _context_length(config: Json, values: Json, built: int | None) -> int:
    length: int = built or values.get("max_seq_len") or config["max_position_embeddings"]
    cache = values.get("kv_cache_config")
    # No sequence is longer than the whole KV cache, unless a window drops its oldest tokens.
    if cache and cache.max_tokens and not cache.max_attention_window:
        return min(length, int(cache.max_tokens))
    return length


def _batch_size(values: Json) -> int:
    replicas = values["tensor_parallel_size"] if values.get("enable_attention_dp") else 1
    return int(values["max_batch_size"] * replicas)


class TrtllmEngine(Engine):
    def __init__(self, settings: Settings, llm: Any, values: Json, profile: compat.Profile) -> None:
        self.llm = llm
        self._profile = profile
        self._probe = compat.ExecutorProbe(llm)
        self._open: dict[Inbox, asyncio.Task[None]] = {}
        self._failure: str | None = None
        self._scoring = asyncio.Lock()  # a prompt's logits are large, so one is held at a time
        config, generation, built = _configs(settings, values)
        tokenizer = getattr(llm.tokenizer, "tokenizer", llm.tokenizer)
        options, refusals = sampling.honoured(profile, values)
        self._lora_modules = getattr(values.get("lora_config"), "lora_target_modules", None)
        self._reuses_blocks = getattr(values.get("kv_cache_config"), "enable_block_reuse", True)
        backend = values.get("guided_decoding_backend")
        longest_prefill = compat.longest_prefill(profile, llm)
        self.info = EngineInfo(
            name="trtllm",
            tokenizer=tokenizer,
            context_length=_context_length(config, values, built),
            vocab_size=config["vocab_size"],
            hidden_size=config["hidden_size"],
            eos_ids=end_tokens(tokenizer, generation),
            options=options,
            refusals=refusals,
            generation_config=generation,
            model_config=config,
            max_logprobs=profile.max_logprobs,
            constraint_libraries=[backend] if backend else [],
            batch_size=_batch_size(values),
            # A built engine has a limit of its own on prompts.
            longest_resumed=longest_prefill if profile.backend == "pytorch" else 0,
        )
        self._planner = reservations.Planner(profile, self.info, longest_prefill)
        compat.announce(profile, self._probe, values)
        self._watchdog = asyncio.get_running_loop().create_task(self._watch())

    @contextlib.contextmanager
    def _submitted(
        self, sequence: Sequence, prompt: list[int], params: Any, salt: str | None, streaming: bool
    ) -> Iterator[Any]:
        """Use it on the loop: a result is bound to the loop that is running when it is made."""
        lora = None
        if adapter := sequence.adapter:
            if self._lora_modules is None:
                raise RequestError("the engine has no lora_config, so the base would answer", 500)
            lora = LoRARequest(adapter.engine_name, adapter.engine_id, str(adapter.path))
        generate = self.llm.generate_async
        result = generate(
            list(prompt),
            sampling_params=params,
            lora_request=lora,
            streaming=streaming,
            **accepted(generate, cache_salt=salt, trace_headers=sequence.trace_headers),
        )
        try:
            yield result
        finally:
            if not result.finished:  # it keeps generating for a caller that merely stops reading
                with contextlib.suppress(Exception):
                    result.abort()

    async def _score_prompt(
        self, sequence: Sequence, alternatives: int
    ) -> list[RankedLogprobs | None]:
        """Prefill the prompt in a request of its own, so that its logits are sent only once."""
        prompt, vocab_size = sequence.token_ids, self.info.vocab_size
        prompt_scores.check_size(len(prompt), vocab_size)
        # Cached tokens get no logits, and a salt that no other request has matches no cache block.
        salt = uuid.uuid4().hex
        async with self._scoring:
            params = sampling.prefill_params()
            with self._submitted(sequence, prompt, params, salt, streaming=False) as result:
                await result.aresult()
            if error := compat.request_error(result):
                raise ValueError(error)
            return await asyncio.to_thread(
                prompt_scores.from_logits, result.context_logits, prompt, vocab_size, alternatives
            )

    def _step(self, sequence: Sequence, output: Any, sent: int) -> Step:
        """Copy what is new. The object is the same each time, and its diffs can be stale."""
        tokens, finish = list(output.token_ids[sent:]), output.finish_reason
        if finish in ("cancelled", "timeout"):
            raise RequestError(f"TensorRT-LLM ended the request with the reason {finish}", 500)
        if len(tokens) > sequence.max_tokens - sent:
            tokens, finish = tokens[: sequence.max_tokens - sent], "length"
        ends = reservations.ending_tokens(sequence, self.info)
        # With ignore_eos it drops the stop tokens too, and 1.0 knows only one end token.
        early = sequence.sampling.min_tokens - sent
        if (
            at := next((i for i, t in enumerate(tokens) if t in ends and i >= early), None)
        ) is not None:
            tokens, finish = tokens[: at + 1], "stop"
        if finish == "stop" and len(tokens) < early and not sequence.constraint:
            raise RequestError(
                "min_tokens was not reached: here TensorRT-LLM holds back only the model's main "
                "end token, and another end or stop token came first",
                param="min_tokens",
            )
        if finish is None and sent + len(tokens) == sequence.max_tokens:
            finish = "length"
        step = Step(tokens, finish=finish)
        positions = (output.logprobs or [])[sent : sent + len(tokens)]
        if sequence.logprobs is not None and len(positions) == len(tokens):
            step.logprobs = list(map(_score, positions, tokens))
            if sequence.logprobs and all(isinstance(position, dict) for position in positions):
                step.top = [
                    sorted(
                        ((t, scored.logprob) for t, scored in at.items()), key=lambda pair: -pair[1]
                    )
                    for at in positions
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

    async def _relay(self, sequence: Sequence, inbox: Inbox) -> None:
        sent = 0
        try:
            scores = None
            if sequence.prompt_logprobs is not None:
                scores = await self._score_prompt(sequence, sequence.prompt_logprobs)
            part, logprobs = self._planner.next_part(sequence), None
            if sequence.logprobs is not None and self._profile.scores_tokens:
                logprobs = max(sequence.logprobs, 1)  # before 1.3, 0 means no scores at all
            params = sampling.sampling_params(sequence, part, self.info.vocab_size, logprobs)
            prompt, salt = sequence.token_ids, sequence.cache_salt
            with self._submitted(sequence, prompt, params, salt, streaming=True) as result:
                async for _ in result:
                    if error := compat.request_error(result):
                        raise ValueError(error)
                    step = self._step(sequence, result.outputs[0], sent)
                    if not sent:
                        step.prompt_logprobs = scores
                        step.cached_tokens = getattr(result, "cached_tokens", 0)
                    sent += len(step.token_ids)
                    # A part that is shorter than planned has met the worker's own limit.
                    if step.finish == "length" and not part.last and sent >= (part.max_tokens or 0):
                        step.finish, step.yields = None, True
                    inbox.put(step)
                    if inbox.ended.done():
                        return
            inbox.put(Step((), finish="stop"))
        except Exception as error:
            inbox.put(self._as_failure(error, begun=bool(sent or sequence.resumed_tokens)))

    def check(self, sequence: Sequence) -> None:
        sampling.check(sequence, self._profile)
        self._planner.check_prompt(sequence)
        if sequence.cache_salt and self._reuses_blocks and "cache_salt" not in self.info.options:
            raise RequestError(
                "tenants would share a prefix cache before TensorRT-LLM 1.1; set "
                "option.enable_block_reuse=false, or option.share_prefix_cache=true",
                500,
            )

    async def generate(self, sequence: Sequence, sink: Sink) -> None:
        await self.check_health()
        # Through an inbox, so that the watchdog can reach a request that nothing else would wake.
        inbox = Inbox(sink)
        self._open[inbox] = asyncio.create_task(self._relay(sequence, inbox))
        try:
            await inbox.ended
        finally:
            self._open.pop(inbox).cancel()

    def _death(self) -> str | None:
        self._failure = self._failure or self._probe.death()
        return self._failure

    async def _watch(self) -> None:
        while not (reason := self._death()):
            await asyncio.sleep(_WATCH_SECONDS)
        for inbox in self._open:
            inbox.put(EngineDeadError(reason))

    async def pool(self, sequence: Sequence) -> Any:
        raise RequestError("the trtllm engine only generates text")

    async def load_adapter(self, adapter: Adapter) -> None:
        """The worker loads it on first use."""

    def vet_adapter(self, adapter: Adapter) -> None:
        """A layer outside lora_target_modules would kill the worker, or be left out."""
        for layer in sorted(adapter.layers):
            name = layer.rpartition(".")[2]
            if "expert" in layer:
                continue
            if name not in _MODULES:
                raise ValueError(f"TensorRT-LLM would leave out its {layer}")
            if _MODULES[name] not in (self._lora_modules or ()):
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
    release, backend = compat.installed_release(), arguments.backend(settings)
    speculation = arguments.speculation(settings)
    try:
        llm_class = compat.llm_class(release, backend)
        values = arguments.llm_arguments(settings, release)
        profile = compat.resolve(release, backend, values, speculation)
        llm = await in_daemon_thread(lambda: llm_class(**values))
    except (ValueError, TypeError, RuntimeError, ImportError) as error:
        raise LoadError(f"TensorRT-LLM did not start: {describe(error)}") from error
    try:
        return TrtllmEngine(settings, llm, values, profile)
    except BaseException:
        llm.shutdown()
        raise

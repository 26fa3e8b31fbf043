"""Everything in the serving process that depends on vLLM's private names or on its release.

`worker.py` is the part that runs inside vLLM's worker processes, and `grammar_backends.py` the
part that runs inside its core.
"""

import bisect
import os
from collections import Counter
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
import vllm
from vllm import envs
from vllm.config.lora import LoRAConfig
from vllm.platforms import current_platform
from vllm.v1.metrics.loggers import PrometheusStatLogger

from slotwise.common import processes
from slotwise.common.errors import NotFiniteError
from slotwise.common.logs import log
from slotwise.protocol.engine import EngineLimits, Step

# See tools/matrix.py.
TRIED = ((0, 23), (0, 26), (0, 28), (0, 31), (0, 32), (0, 33), (0, 35), (0, 36))
NEWEST_TRIED = TRIED[-1]
WORKER_EXTENSION = "slotwise.engines.vllm.worker.Extension"
USERS_EXTENSION_VARIABLE = "SLOTWISE_VLLM_WORKER_EXTENSION"

# From 0.35, LoRA on the embedding and lm_head is opt-in, and vLLM then refuses prompt logprobs.
EMBEDDING_LORA_IS_OPT_IN = hasattr(LoRAConfig, "validate_prompt_logprobs")


def version() -> tuple[int, ...]:
    return tuple(vllm.__version_tuple__[:2])


def warn_if_untried() -> None:
    if version() > NEWEST_TRIED:
        log.warning(
            "vLLM %s is newer than any that Slotwise was tested with (%d.%d); "
            "run make test-gpu before you rely on it",
            vllm.__version__,
            *NEWEST_TRIED,
        )


def uses_gpu_runner(config: Any) -> bool:
    """Whether the workers run model runner V2, which is the only one from 0.34."""
    return bool(getattr(config, "use_v2_model_runner", True))


def pads_short_prefills(config: Any) -> bool:
    """With speculation, a prefill of one token is padded with drafts, which V1 may then accept."""
    return bool(config.speculative_config) and not uses_gpu_runner(config)


def misses_moved_adapters() -> bool:
    """Before 0.26, vLLM maps tokens to adapters' slots anew only when the batch changes."""
    return version() < (0, 26)


def zeroing_shares_a_buffer(config: Any) -> bool:
    """Before 0.26, V2 could overwrite one step's list of blocks to zero before the GPU read it."""
    return version() < (0, 26) and uses_gpu_runner(config)


def has_extension(llm: Any) -> bool:
    return bool(llm.vllm_config.parallel_config.worker_extension_cls == WORKER_EXTENSION)


async def mend_cpu_runner(llm: Any) -> None:
    if current_platform.is_cpu() and not uses_gpu_runner(llm.vllm_config) and has_extension(llm):
        await llm.collective_rpc("slotwise_mend_cpu_runner")


def batch_size(config: Any) -> int:
    return int(config.scheduler_config.max_num_seqs * config.parallel_config.data_parallel_size)


def _highest_temperature() -> float:
    try:
        vllm.SamplingParams(temperature=3)
    except Exception:  # the class of its validation error differs between releases
        return 2
    return EngineLimits().temperature


def limits(config: Any, end_tokens: int) -> EngineLimits:
    """Runner V2 samples from fixed tables, and a request that overflows one kills the engine."""
    temperature = _highest_temperature()
    items = {"logprob_token_ids": getattr(vllm.sampling_params, "MAX_LOGPROB_TOKEN_IDS", 128)}
    if most := getattr(envs, "VLLM_MAX_STOP_TOKEN_IDS", None):
        # From 0.35. The core checks it again with the end tokens added, and then stops reading.
        items["stop_token_ids"] = most - end_tokens
    if not uses_gpu_runner(config):
        return EngineLimits(temperature, items)
    from vllm.v1.worker.gpu.sample import bad_words, logit_bias

    # The bad-word tables were constants before they became environment variables.
    words = getattr(bad_words, "MAX_NUM_BAD_WORDS", None) or envs.VLLM_MAX_NUM_BAD_WORDS
    tokens = getattr(bad_words, "MAX_BAD_WORDS_TOTAL_TOKENS", None)
    items["allowed_token_ids"] = logit_bias.MAX_NUM_ALLOWED_TOKEN_IDS
    items["logit_bias"] = logit_bias.MAX_NUM_LOGIT_BIAS_TOKENS
    return EngineLimits(
        temperature,
        items,
        bad_words=words,
        bad_word_tokens=tokens or envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS,
        held_back_stop_tokens=logit_bias.MAX_NUM_STOP_TOKEN_IDS,
    )


def reason(error: Exception) -> str:
    """Return a validation error's message without the caller's value, which vLLM appends."""
    return str(error).partition(" (parameter=")[0]


def pair_arguments(type_ids: list[int]) -> dict[str, Any]:
    """Tell a cross-encoder where a pair's second text begins. The form changed in 0.33."""
    from vllm.entrypoints.pooling.scoring.utils import compress_token_type_ids

    return {"compressed_token_type_ids": compress_token_type_ids(type_ids)}


def media_limits(renderer: Any) -> dict[str, int]:
    """Return the most parts of each kind that the model and the operator allow in a chat."""
    processor = getattr(renderer, "mm_processor", None)
    return dict(processor.info.allowed_mm_limits) if processor else {}


def redirect_collector(collector: Any, put: Callable[[Any], None]) -> None:
    """A monkeypatch: vLLM calls `put` with each output, where it would queue it and wake a task."""
    collector.put = put


def restore_collector(collector: Any) -> None:
    vars(collector).pop("put", None)


def _scored(tokens: list[int], scores: Any, alternatives: int | None) -> Step:
    """Each row of the core's arrays has the sampled token first, and then the likeliest."""
    rows = scores.logprobs.tolist()
    step = Step(tokens, [row[0] for row in rows])
    if alternatives:
        pairs = zip(scores.logprob_token_ids.tolist(), rows, strict=True)
        step.top = [list(zip(*pair, strict=True))[1 : alternatives + 1] for pair in pairs]
    return step


def _decode_small_arrays_directly(decoder: Any) -> None:
    """A monkeypatch. A token's logprob comes as three arrays, which cost more than all its rest."""
    usual = decoder.dec_hook

    def hook(kind: type, value: Any) -> Any:
        if kind is np.ndarray and type(value[2]) is memoryview:
            dtype, shape, data = value
            return np.ndarray(shape, dtype, data)
        return usual(kind, value)

    kind = decoder.decoder.type
    decoder.decoder = msgspec.msgpack.Decoder(kind, ext_hook=decoder.ext_hook, dec_hook=hook)


def _observe_equal_latencies_together(logger: Any) -> None:
    """A monkeypatch: update the histogram once for each distinct latency, not for each token."""
    usual = logger.record

    def record(scheduler: Any, totals: Any, *, engine_idx: int, **named: Any) -> None:
        if totals is None:
            usual(scheduler, totals, engine_idx=engine_idx, **named)
            return
        latencies, totals.inter_token_latencies_iter = totals.inter_token_latencies_iter, []
        usual(scheduler, totals, engine_idx=engine_idx, **named)
        totals.inter_token_latencies_iter = latencies  # for any logger that comes later
        histogram = logger.histogram_inter_token_latency[engine_idx]
        for seconds, count in Counter(latencies).items():
            histogram._sum.inc(seconds * count)
            histogram._buckets[bisect.bisect_left(histogram._upper_bounds, seconds)].inc(count)

    logger.record = record


def fail_requests_with_nans(llm: Any) -> None:
    """A monkeypatch: give such a request's collector an error, ahead of the token that it got."""
    processor = llm.output_processor
    usual = processor.process_outputs

    def process(outputs: list[Any], *others: Any, **named: Any) -> Any:
        for output in outputs:
            state = output.num_nans_in_logits and processor.request_states.get(output.request_id)
            if state:
                state.queue.put(NotFiniteError())
        return usual(outputs, *others, **named)

    processor.process_outputs = process


class Shortcut:
    """A monkeypatch: takes ordinary tokens straight from the core's batch of outputs.

    For each token, vLLM's output processor would build objects that Slotwise only takes apart.
    It still gets a sequence's first and last output and anything unusual, and its statistics are
    kept up here. On other releases, it gets everything.
    """

    def __init__(self, llm: Any) -> None:
        self._processor = processor = llm.output_processor
        self._followed: dict[str, tuple[Callable[[Step], None], int | None, Any]] = {}
        # With an interval, the processor holds tokens back, and these would overtake them.
        has_interval = llm.vllm_config.scheduler_config.stream_interval != 1
        # From 0.36 an output's logprobs are found by its place in the batch, so none may leave it.
        self.is_on = version() in TRIED and version() < (0, 36) and not has_interval
        if self.is_on:
            self._usual, processor.process_outputs = processor.process_outputs, self._process
            _decode_small_arrays_directly(llm.engine_core.decoder)
            for logger in llm.logger_manager.stat_loggers if llm.logger_manager else ():
                if type(logger) is PrometheusStatLogger:  # a subclass has other histograms
                    _observe_equal_latencies_together(logger)

    def follow(
        self, collector: Any, take: Callable[[Step], None], alternatives: int | None
    ) -> None:
        """Give `take`, which must not raise, the steps of a sequence that has had a token."""
        if self.is_on and (state := self._processor.request_states.get(collector.request_id)):
            self._followed[collector.request_id] = take, alternatives, state.stats

    def leave(self, collector: Any) -> None:
        if self.is_on:
            self._followed.pop(collector.request_id, None)

    def _process(self, outputs: list[Any], now: float, totals: Any, **more: Any) -> Any:
        others, find = [], self._followed.get
        for output in outputs:
            followed, tokens = find(output.request_id), output.new_token_ids
            is_unusual = output.finish_reason is not None or output.events or not tokens
            if followed is None or is_unusual or output.num_nans_in_logits:
                others.append(output)
                continue
            take, alternatives, stats = followed
            if totals is not None:
                totals.num_generation_tokens += len(tokens)
                totals.inter_token_latencies_iter.append(now - stats.last_token_ts)
                stats.num_generation_tokens += len(tokens)
                stats.last_token_ts = now
            scores = output.new_logprobs
            take(Step(tokens) if scores is None else _scored(tokens, scores, alternatives))
        return self._usual(others, now, totals, **more)


def processes_of(llm: Any) -> set[tuple[int, int]]:
    """List the engine's cores and their workers, where /proc can tell."""
    manager = getattr(llm.engine_core.resources, "engine_manager", None)
    pids = [core.pid for core in getattr(manager, "processes", ())]
    if not os.path.isdir("/proc/self"):
        return set()
    return processes.descendants({(pid, processes.started(pid) or 0) for pid in pids})


def give_prompt_to_parser(parser: Any, token_ids: list[int]) -> None:
    """From 0.33 this is how a parser learns that the prompt has already closed the reasoning."""
    if hasattr(parser, "set_prompt_token_ids"):
        parser.set_prompt_token_ids(token_ids)


def parser_wrote_the_grammar(request: Any) -> bool:
    """Such a grammar covers the reasoning too, so it must not wait for the reasoning to end."""
    names = ("_grammar_from_parser", "_grammar_from_tool_parser")  # the second before 0.26
    return any(getattr(request, name, False) for name in names)

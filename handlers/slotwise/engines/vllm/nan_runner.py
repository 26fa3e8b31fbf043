"""Monkeypatches that keep one request's NaN from the others, applied inside vLLM's worker."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from slotwise.engines.vllm import compat


def _count_infinity_as_nan(model: Any) -> None:
    """vLLM counts only NaN, but a logit of plus infinity leaves no probabilities either."""
    compute_logits = model.compute_logits

    def compute(*arguments: Any, **named: Any) -> Any:
        logits = compute_logits(*arguments, **named)
        return None if logits is None else logits.nan_to_num_(math.nan, math.nan, -math.inf)

    model.compute_logits = compute


def _count_by_maximum_on_v1(runner: Any) -> None:
    """On a CPU, a row's maximum shows a NaN far more cheaply than vLLM's own count does."""
    bookkeeping = runner._bookkeeping_sync

    def count(step: Any, sampled: Any, logits: Any, *others: Any) -> Any:
        if logits is not None:  # it uses the logits only to count, and a maximum keeps any NaN
            logits = logits.amax(1, keepdim=True).nan_to_num_(math.nan, math.nan, -math.inf)
        return bookkeeping(step, sampled, logits, *others)

    runner._bookkeeping_sync = count


def _sum_by_request(counts: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    totals = counts.cumsum(0)[ends.long() - 1]
    return torch.diff(totals, prepend=totals.new_zeros(1))


def _count_drafts_on_v1(runner: Any) -> None:
    sample, bookkeeping, drafts = runner._sample, runner._bookkeeping_sync, None

    def sample_and_note(logits: Any, metadata: Any) -> Any:
        nonlocal drafts
        drafts = metadata
        return sample(logits, metadata)

    def count(step: Any, sampled: Any, logits: Any, *others: Any) -> Any:
        if drafts is not None:  # it uses the logits only to count, so one for each request will do
            nans = _sum_by_request(logits.isnan().any(1), drafts.cu_num_sampled_tokens)
            logits = torch.where(nans > 0, math.nan, 0.0)[:, None]
        return bookkeeping(step, sampled, logits, *others)

    runner._sample, runner._bookkeeping_sync = sample_and_note, count


def _count_drafts_on_v2(runner: Any) -> None:
    sample = runner.sample

    def sample_and_count(hidden_states: Any, batch: Any, *others: Any, **named: Any) -> Any:
        output, *rest = sample(hidden_states, batch, *others, **named)
        if output.num_nans is not None and len(output.num_nans) > batch.num_reqs:
            ends = batch.cu_num_logits[1 : batch.num_reqs + 1]
            output.num_nans = _sum_by_request(output.num_nans, ends)
        return output, *rest

    runner.sample = sample_and_count


def count_for_each_request(runner: Any) -> None:
    """Make vLLM's count of NaN logits complete, and give it to the right request.

    With speculation a request has a row of logits for each draft token. vLLM reads the counts as
    one row for each request, so it would miss the request that overflowed and blame a neighbour.
    """
    is_v2 = compat.uses_gpu_runner(runner.vllm_config)
    if runner.device.type == "cpu" and not (is_v2 or runner.speculative_config):
        return _count_by_maximum_on_v1(runner)
    _count_infinity_as_nan(runner.get_model())
    if runner.speculative_config and is_v2:
        _count_drafts_on_v2(runner)
    elif runner.speculative_config:
        _count_drafts_on_v1(runner)


def new_blocks(step: Any, block_sizes: list[int]) -> Iterator[int]:
    """Yield the cache blocks that requests get in this step, and that hold no token yet."""
    given = [(new.block_ids, new.num_computed_tokens) for new in step.scheduled_new_reqs]
    known = step.scheduled_cached_reqs
    resumed = getattr(known, "resumed_req_ids", ())  # from 0.36, those come as new requests
    for name, groups, computed in zip(
        known.req_ids, known.new_block_ids, known.num_computed_tokens, strict=True
    ):
        if groups:  # a request that resumes lists all its blocks, and any other only the added ones
            given.append((groups, computed if name in resumed else 0))
    for groups, computed in given:
        for blocks, size in zip(groups, block_sizes, strict=True):
            yield from blocks[math.ceil(computed / size) :]


def zero_new_blocks(runner: Any) -> None:
    """Zero each cache block before a request writes to it, as vLLM does for hybrid models.

    Attention gives a block's unwritten slots a weight of zero, and zero times NaN is NaN. So a
    freed block that held NaN would spoil every request that got it later.
    """
    if runner.kv_cache_config.needs_kv_cache_zeroing:
        return
    groups = runner.kv_cache_config.kv_cache_groups  # from 0.36, a group has the size itself
    block_sizes = [getattr(group, "kv_cache_spec", group).block_size for group in groups]
    if runner.device.type == "cpu" and not compat.uses_gpu_runner(runner.vllm_config):
        from slotwise.engines.vllm import cpu_runner

        cpu_runner.zero_every_kind_of_block(runner)
    else:
        runner._init_kv_zero_meta()
    execute = runner.execute_model
    shares_buffer = compat.zeroing_shares_a_buffer(runner.vllm_config)

    def zero_and_execute(step: Any, *others: Any, **named: Any) -> Any:
        step.new_block_ids_to_zero = list(new_blocks(step, block_sizes))
        if shares_buffer:
            runner.kv_block_zeroer._id_cap = 0  # so that it takes a new one
        return execute(step, *others, **named)

    runner.execute_model = zero_and_execute

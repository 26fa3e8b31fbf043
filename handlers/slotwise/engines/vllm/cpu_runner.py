"""Monkeypatches for model runner V1 on a CPU, applied inside vLLM's worker."""

from typing import Any

import torch
from vllm.v1.sample import rejection_sampler

_apply_constraints = rejection_sampler.apply_sampling_constraints


def _for_each_draft(
    values: torch.Tensor, ends: torch.Tensor, _: int, replace_from: int = 0, replace_to: int = 0
) -> torch.Tensor:
    """Repeat each row's temperature, top_k or top_p for its draft tokens.

    The CPU's kernel writes them to a copy, so drafts were judged with uninitialised memory. That
    changed even a greedy row's tokens, whenever another row in the batch sampled.
    """
    counts = torch.diff(ends, prepend=ends.new_zeros(1))
    return values.masked_fill(values == replace_from, replace_to).repeat_interleave(counts)


def _constrain_drafts(logits: torch.Tensor, *arguments: Any, **named: Any) -> Any:
    """The CPU's top_k crashes on a step in which no row has a draft."""
    return _apply_constraints(logits, *arguments, **named) if len(logits) else logits


def _rewind_generators_by_state(runner: Any) -> None:
    """vLLM also samples a row in mid-prefill, and then rewinds its seed in a way only CUDA has.

    So a seeded prompt that took more than one step killed the engine.
    """
    sample, bookkeeping = runner._sample, runner._bookkeeping_sync

    def sample_and_rewind(*arguments: Any, **named: Any) -> Any:
        discarded, generators = runner.discard_request_mask.np, runner.input_batch.generators
        states = [(own, own.get_state()) for row, own in generators.items() if discarded[row]]
        output = sample(*arguments, **named)
        for generator, state in states:
            generator.set_state(state)
        return output

    def bookkeeping_without_generators(*arguments: Any, **named: Any) -> Any:
        batch = runner.input_batch
        generators, batch.generators = batch.generators, {}
        try:
            return bookkeeping(*arguments, **named)
        finally:
            batch.generators = generators

    runner._sample, runner._bookkeeping_sync = sample_and_rewind, bookkeeping_without_generators


def zero_every_kind_of_block(runner: Any) -> None:
    """The CPU's own method leaves out sliding windows, and on some releases it does nothing."""
    count = runner.kv_cache_config.num_blocks
    caches = [cache.unflatten(0, (count, -1)) for cache in runner.kv_caches]

    def zero(blocks: list[int]) -> None:
        for cache in caches:
            for block in blocks:
                cache[block].zero_()

    runner._zero_block_ids = zero


def mend(runner: Any) -> None:
    rejection_sampler.expand_batch_to_tokens = _for_each_draft
    rejection_sampler.apply_sampling_constraints = _constrain_drafts
    _rewind_generators_by_state(runner)

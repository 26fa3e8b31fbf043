"""Computes a prompt's logprobs from the logits of its prefill.

Before 1.3, TensorRT-LLM's own prompt_logprobs leave out a token that is not among the best.
"""

from typing import Any

import torch

from slotwise.common.errors import RequestError
from slotwise.protocol.events import RankedLogprobs

# The logits of the whole prompt are made on the GPU and copied to this process in float32.
MAX_LOGITS_BYTES = 2 << 30
_ROWS_AT_ONCE = 128


def check_size(length: int, vocab_size: int) -> None:
    longest = MAX_LOGITS_BYTES // (4 * vocab_size)
    if length > longest:
        raise RequestError(
            f"prompt_logprobs is refused for a prompt of {length} "
            f"tokens: its logits would take too much memory; the limit is {longest} tokens",
            param="prompt_logprobs",
        )


def from_logits(
    logits: Any, prompt: list[int], vocab_size: int, alternatives: int
) -> list[RankedLogprobs | None]:
    """Score each token by the row before it. The first token has no score."""
    rows = 0 if logits is None else logits.shape[-2]
    if rows != len(prompt):
        raise RequestError(
            f"prompt_logprobs is refused: TensorRT-LLM gave logits for "
            f"{rows} of the prompt's {len(prompt)} tokens, as it does after a prefix cache hit; "
            "set option.enable_block_reuse=false",
            param="prompt_logprobs",
        )
    logits = logits.reshape(rows, -1)[:-1, :vocab_size]  # the vocabulary may be padded
    positions: list[RankedLogprobs | None] = [None]
    for start in range(0, rows - 1, _ROWS_AT_ONCE):
        logprobs = logits[start : start + _ROWS_AT_ONCE].cpu().float().log_softmax(-1)
        tokens = prompt[start + 1 : start + 1 + _ROWS_AT_ONCE]
        own = logprobs.gather(-1, torch.tensor(tokens)[:, None])
        ranks = (logprobs > own).sum(-1) + 1
        best = logprobs.topk(alternatives)
        for row, token in enumerate(tokens):
            ranked = {token: (float(own[row]), int(ranks[row]))}
            likeliest = zip(best.indices[row].tolist(), best.values[row].tolist(), strict=True)
            for rank, (alternative, logprob) in enumerate(likeliest, 1):
                ranked.setdefault(alternative, (logprob, rank))
            positions.append(ranked)
    return positions

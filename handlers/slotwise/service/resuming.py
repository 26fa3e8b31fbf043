"""Puts a sequence back into an engine as its prompt plus its output so far.

Its text, stop strings, parser and stream are kept above the engines, and go on unaware.
"""

import dataclasses
import hashlib

from slotwise.protocol.engine import EngineInfo, Sequence
from slotwise.protocol.jobs import Constraint


def obstacle(sequence: Sequence, info: EngineInfo, length: int) -> str | None:
    """Name what a prompt of `length` tokens would not carry into the engine, apart from a seed."""
    sampling = sequence.sampling
    if sampling.presence_penalty or sampling.frequency_penalty:
        return "a presence or frequency penalty"
    if sequence.constraint:
        return "a constraint"
    if sequence.logits_hook or info.hides_state:
        return "a logits processor"
    if any(len(word) > 1 for word in sampling.bad_word_ids):
        return "bad_words"
    if sequence.embeds or sequence.media:
        return "a prompt that is not just tokens"
    if info.longest_resumed is not None and length > info.longest_resumed:
        return "more tokens than one prefill takes"
    return next(iter(sampling.engine_options), None)


def is_exact(sequence: Sequence, info: EngineInfo, length: int) -> bool:
    """Say whether resuming at this length changes nothing that a caller could tell."""
    is_seeded = sequence.sampling.seed is not None and sequence.sampling.temperature > 0
    return not (is_seeded or obstacle(sequence, info, length))


def is_repeatable(sequence: Sequence) -> bool:
    return sequence.sampling.seed is not None or not sequence.sampling.temperature


def resumed(sequence: Sequence, output: list[int]) -> Sequence:
    """`sequence` is as it was admitted."""
    done, sampling = len(output), sequence.sampling
    seed = sampling.seed
    if seed is not None:  # the same seed would repeat its first draws
        digest = hashlib.sha256(f"{seed} {done}".encode()).digest()
        seed = int.from_bytes(digest[:8], "little") >> 1
    return dataclasses.replace(
        sequence,
        token_ids=sequence.token_ids + output,
        resumed_tokens=done,
        max_tokens=sequence.max_tokens - done,
        sampling=dataclasses.replace(
            sampling, seed=seed, min_tokens=max(sampling.min_tokens - done, 0)
        ),
        prompt_logprobs=None,
    )


def after_reasoning(sequence: Sequence) -> Sequence:
    """Tell an engine that follows the reasoning itself not to wait for its end."""
    if not sequence.hints:
        return sequence
    return dataclasses.replace(sequence, hints={**sequence.hints, "reasoning_ended": True})


def constrained(sequence: Sequence, constraint: Constraint) -> Sequence:
    """Return a resumed sequence that follows the constraint at once, and ends with it."""
    sampling = dataclasses.replace(sequence.sampling, min_tokens=0, ignore_eos=False)
    return dataclasses.replace(after_reasoning(sequence), constraint=constraint, sampling=sampling)

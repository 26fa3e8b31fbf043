"""One sequence in the torch engine."""

import hashlib
import time
from dataclasses import dataclass, field

import torch

from slotwise.engines.base import Inbox
from slotwise.engines.torch import vision
from slotwise.engines.torch.blocks import BLOCK, Table, next_key
from slotwise.engines.torch.sampling import Sampler
from slotwise.protocol.engine import Sequence
from slotwise.protocol.events import RankedLogprobs


def cache_root(sequence: Sequence) -> bytes | None:
    """Digest all but the tokens that two rows must have in common to share blocks, if they may."""
    pictures = vision.digest(sequence.media) if sequence.media else b""
    if sequence.embeds or pictures is None:
        return None
    adapter = sequence.adapter.engine_id if sequence.adapter else None
    return hashlib.sha256(ascii((adapter, sequence.cache_salt, pictures)).encode()).digest()


@dataclass(eq=False, slots=True)
class Row:
    sequence: Sequence
    sampler: Sampler
    inbox: Inbox
    root: bytes | None  # None keeps it out of the prefix cache
    embeds: torch.Tensor | None = None  # its prompt, if that is not just tokens
    order: tuple[int, int, int] = (0, 0, 0)  # the smallest starts first, and is preempted last
    arrived: float = field(default_factory=time.monotonic)
    queued: float = 0.0
    closed: bool = False  # finished, failed or aborted
    prefills_alone: bool = False  # a decode step that held its prompt has failed
    table: Table = field(default_factory=Table)
    cached_tokens: int = 0
    prompt_logprobs: list[RankedLogprobs | None] = field(default_factory=list)
    _keys: list[bytes] = field(default_factory=list)

    @property
    def adapter_id(self) -> int | None:
        return self.sequence.adapter.engine_id if self.sequence.adapter else None

    @property
    def length(self) -> int:
        return self.sequence.prompt_length + len(self.sampler.generated)

    @property
    def lacking(self) -> int:
        """Return how many of its tokens the cache lacks."""
        return self.length - self.table.length

    @property
    def scores_prompt(self) -> bool:
        """Say whether its prompt's logprobs are still to be sent."""
        return self.sequence.prompt_logprobs is not None and not self.sampler.generated

    def tokens(self, start: int, end: int) -> list[int]:
        prompt = self.sequence.prompt_length
        generated = self.sampler.generated[max(start - prompt, 0) : max(end - prompt, 0)]
        return self.sequence.token_ids[start:end] + generated

    def next_chunk(self, most: int) -> list[int] | torch.Tensor:
        """Return the start of what the cache lacks."""
        start = self.table.length
        if self.embeds is not None and start < len(self.embeds):
            return self.embeds[start : start + most]
        return self.tokens(start, start + most)

    def keys(self) -> list[bytes]:
        """Return a key for each whole block of its tokens."""
        keys = self._keys
        while self.root and len(keys) < self.length // BLOCK:
            start = len(keys) * BLOCK
            keys.append(
                next_key(keys[-1] if keys else self.root, self.tokens(start, start + BLOCK))
            )
        return keys

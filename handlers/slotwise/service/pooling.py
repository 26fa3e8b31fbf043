"""One sequence of a PoolJob while the engine runs it. Its vector is finished here."""

import asyncio
import time

import numpy as np

from slotwise.admission.pooling import Pooled
from slotwise.common.checks import wrong
from slotwise.common.errors import NotFiniteError
from slotwise.protocol.engine import Engine, PoolingInfo
from slotwise.protocol.events import Finished, FinishReason, Output, PromptFacts
from slotwise.scheduling.tenants import Tenant
from slotwise.service.watchdog import Progress
from slotwise.text.vocabulary import Vocabulary


def _activated(vector: np.ndarray, activation: str) -> np.ndarray:
    if activation == "normalize":
        return np.asarray(vector / max(float(np.linalg.norm(vector)), 1e-12))
    if activation == "sigmoid":
        return np.asarray(np.exp(-np.logaddexp(0, -vector)))
    return np.asarray(np.exp(vector - np.logaddexp.reduce(vector)))


class Pooling:
    def __init__(self, pooled: Pooled, vocabulary: Vocabulary) -> None:
        self.sequence = sequence = pooled.sequence
        self._dimensions, self._activates = pooled.dimensions, pooled.activates
        prompt = PromptFacts(pooled.prompt_index, sequence.token_ids, sequence.prompt_length)
        self.output = Output(pooled.prompt_index, prompt, vocabulary)
        self.scheduled_at = self.first_token_at = 0.0
        self.task: asyncio.Task[None] | None = None  # the current attempt's
        self.all_tokens, self.length, self.is_resumable = 0, sequence.prompt_length, False

    def raise_own_error(self) -> None:
        """Its errors are raised at once."""

    async def attempt(self, engine: Engine, progress: Progress, tenant: Tenant) -> None:
        """Cancelling this takes the sequence out of the engine."""
        self.scheduled_at = time.monotonic()
        vector = await engine.pool(self.sequence)
        progress.steps += 1
        self.all_tokens = 1  # so that a request of many texts can outlast a stay
        self.first_token_at = time.monotonic()
        if not np.isfinite(vector).all():
            raise NotFiniteError
        assert engine.info.pooling
        self.output.vector = self._finish(vector, engine.info.pooling)
        self.output.finished = Finished(FinishReason.POOLED)

    def _finish(self, vector: np.ndarray, pooling: PoolingInfo) -> np.ndarray:
        if self._dimensions and self._dimensions > len(vector):
            raise wrong("dimensions", f"at most the model's {len(vector)}", self._dimensions)
        asked = pooling.forced_activates if self._activates is None else self._activates
        size = self._dimensions or pooling.truncate_dim
        # sentence-transformers normalises and then truncates, which leaves a length below 1.
        # Whoever asks for dimensions or for normalising gets a length of 1.
        if self._dimensions or asked:
            vector = vector[:size]
        if pooling.activates if asked is None else asked:
            vector = _activated(vector, pooling.activation)
        return vector[:size]

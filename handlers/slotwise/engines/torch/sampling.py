"""One row's own part in sampling. The order and meaning of the options are vLLM's."""

from collections import Counter
from collections.abc import Collection

import torch

from slotwise.common.context import CURRENT
from slotwise.common.errors import RequestError
from slotwise.engines.torch.constraints import Matcher
from slotwise.engines.torch.ngrams import Ngrams
from slotwise.engines.torch.transfer import upload
from slotwise.protocol.engine import EngineFinish, Sequence

# What this and `choice.py` apply. Admission refuses any other field of Sampling.
OPTIONS = (
    "seed",
    "top_p",
    "top_k",
    "min_p",
    "typical_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "no_repeat_ngram_size",
    "min_tokens",
    "ignore_eos",
    "stop_token_ids",
    "allowed_token_ids",
    "logit_bias",
    "bad_words",
)
NEVER = float("-inf")
_COLDEST = 1e-5  # a lower temperature is greedy
# These options leave the logits as they are until the batch is sampled.
_NOT_ADJUSTING = {"ignore_eos", "stop_token_ids", "top_p", "top_k", "min_p", "typical_p"}


class Sampler:
    def __init__(
        self, sequence: Sequence, eos_ids: Collection[int], matcher: Matcher | None
    ) -> None:
        self._sequence, self._matcher = sequence, matcher
        self.sampling = sampling = sequence.sampling
        self._generator: torch.Generator | None = None
        self.generated: list[int] = []
        stops = set(sampling.stop_token_ids)
        self._eos_ids = eos_ids
        self._ends = stops if sampling.ignore_eos else stops | set(eos_ids)
        adjusting = sampling.requested().keys() - _NOT_ADJUSTING
        self.adjusts = bool(adjusting or matcher or sequence.logits_hook)
        self.is_greedy = sampling.temperature < _COLDEST
        self.logprobs = sequence.logprobs
        size = sampling.no_repeat_ngram_size
        self._ngrams = Ngrams(size, sequence.token_ids) if size else None

    def generator(self, device: torch.device) -> torch.Generator | None:
        """Return its own random generator, if it has a seed."""
        if self._generator is None and self.sampling.seed is not None:
            self._generator = torch.Generator(device).manual_seed(self.sampling.seed)
        return self._generator

    def accept(self, token: int) -> EngineFinish | None:
        """Record the token, and return why the sequence ends with it, if it does."""
        self.generated.append(token)
        if self._ngrams:
            self._ngrams.add(token)
        if token in self._ends or (self._matcher and self._matcher.accept(token)):
            return "stop"
        return "length" if len(self.generated) >= self._sequence.max_tokens else None

    def _banned(self) -> list[int]:
        sampling, generated = self.sampling, self.generated
        banned = []
        if len(generated) < sampling.min_tokens:
            banned += [*self._ends, *self._eos_ids]
        for *start, last in sampling.bad_word_ids:
            if not start or generated[-len(start) :] == start:
                banned.append(last)
        if self._ngrams:
            banned += self._ngrams.banned()
        return banned

    def adjust(self, logits: torch.Tensor) -> None:
        """Apply this row's biases, penalties and bans in place, without a device sync."""
        sampling, sequence, device = self.sampling, self._sequence, logits.device
        if bias := sampling.logit_bias:
            logits[upload(list(bias), device)] += upload(list(bias.values()), device, logits.dtype)
        penalty = sampling.repetition_penalty
        if penalty != 1 and (tokens := list({*sequence.token_ids, *self.generated})):
            seen = upload(tokens, device)
            scores = logits[seen]
            logits[seen] = torch.where(scores > 0, scores / penalty, scores * penalty)
        presence, frequency = sampling.presence_penalty, sampling.frequency_penalty
        if (presence or frequency) and (counts := Counter(self.generated)):
            times = upload(list(counts.values()), device, logits.dtype)
            logits[upload(list(counts), device)] -= presence + frequency * times
        if sequence.logits_hook:
            # It gets a copy, which it may keep or resize without touching the other rows.
            own = logits.clone()
            previous = CURRENT.set(sequence.context)
            try:
                changed = sequence.logits_hook(list(self.generated), own)
            finally:
                CURRENT.reset(previous)
            if changed is None:
                changed = own
            if not isinstance(changed, torch.Tensor) or changed.shape != logits.shape:
                raise RequestError("model.py's logits processor must return the logits", 500)
            logits.copy_(changed).clamp_(max=torch.finfo(logits.dtype).max / 2)
        if sampling.allowed_token_ids:
            allowed = upload(sampling.allowed_token_ids, device)
            kept = logits[allowed]
            logits.fill_(NEVER)[allowed] = kept
        if banned := [token for token in self._banned() if token < len(logits)]:
            logits.index_fill_(0, upload(banned, device), NEVER)
        if self._matcher:
            self._matcher.restrict(logits)

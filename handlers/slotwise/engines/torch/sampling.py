"""Chooses one row's next token. The order and meaning of the options are vLLM's."""

from collections import Counter
from collections.abc import Collection

import torch

from slotwise.common.context import CURRENT
from slotwise.common.errors import RequestError
from slotwise.engines.torch.constraints import Matcher
from slotwise.protocol.engine import EngineFinish, Sequence

# What this sampler applies. Admission refuses any other field of Sampling.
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
_NEVER = float("-inf")
_COLDEST = 1e-5  # a lower temperature is greedy
# These options leave the likeliest token as it is.
_KEEP_THE_BEST = {"ignore_eos", "stop_token_ids", "top_p", "top_k", "min_p", "typical_p"}


class Sampler:
    def __init__(
        self, sequence: Sequence, eos_ids: Collection[int], matcher: Matcher | None
    ) -> None:
        self._sequence, self._matcher = sequence, matcher
        self._sampling = sampling = sequence.sampling
        self._generator: torch.Generator | None = None
        self.generated: list[int] = []
        stops = set(sampling.stop_token_ids)
        self._eos_ids = eos_ids
        self._ends = stops if sampling.ignore_eos else stops | set(eos_ids)
        adjusting = sampling.requested().keys() - _KEEP_THE_BEST
        self._adjusts = bool(adjusting or matcher or sequence.logits_hook)
        self.takes_the_best = sampling.temperature < _COLDEST and not self._adjusts

    def choose(self, logits: torch.Tensor) -> int:
        if self._adjusts:
            logits = self._adjusted(logits.clone())
        best, token = logits.max(0)
        if not best.isfinite():
            raise RequestError("the request's options together leave no token to choose")
        if self._sampling.temperature < _COLDEST:
            return int(token)
        if self._generator is None:
            self._generator = torch.Generator(logits.device)
            if self._sampling.seed is None:
                self._generator.seed()
            else:
                self._generator.manual_seed(self._sampling.seed)
        weights = self._narrowed((logits - best) / self._sampling.temperature).softmax(0)
        return int(torch.multinomial(weights, 1, generator=self._generator))

    def accept(self, token: int) -> EngineFinish | None:
        """Record the token, and return why the sequence ends with it, if it does."""
        self.generated.append(token)
        if token in self._ends or (self._matcher and self._matcher.accept(token)):
            return "stop"
        return "length" if len(self.generated) >= self._sequence.max_tokens else None

    def _banned(self) -> list[int]:
        sampling, generated = self._sampling, self.generated
        banned = []
        if len(generated) < sampling.min_tokens:
            banned += [*self._ends, *self._eos_ids]
        for *start, last in sampling.bad_word_ids:
            if not start or generated[-len(start) :] == start:
                banned.append(last)
        if size := sampling.no_repeat_ngram_size:
            seen = self._sequence.token_ids + generated
            start = seen[len(seen) - size + 1 :]
            ends = range(size - 1, len(seen))
            banned += [seen[end] for end in ends if seen[end - size + 1 : end] == start]
        return banned

    def _adjusted(self, logits: torch.Tensor) -> torch.Tensor:
        sampling, sequence = self._sampling, self._sequence
        if bias := sampling.logit_bias:
            logits[list(bias)] += logits.new_tensor(list(bias.values()))
        penalty = sampling.repetition_penalty
        if penalty != 1 and (seen := list({*sequence.token_ids, *self.generated})):
            scores = logits[seen]
            logits[seen] = torch.where(scores > 0, scores / penalty, scores * penalty)
        presence, frequency = sampling.presence_penalty, sampling.frequency_penalty
        if (presence or frequency) and (counts := Counter(self.generated)):
            logits[list(counts)] -= presence + frequency * logits.new_tensor(list(counts.values()))
        if sequence.logits_hook:
            CURRENT.set(sequence.context)
            changed = sequence.logits_hook(list(self.generated), logits)
            if changed is not None:
                if not isinstance(changed, torch.Tensor) or changed.shape != logits.shape:
                    raise RequestError("model.py's logits processor must return the logits", 500)
                logits = changed.to(logits).clamp(max=torch.finfo(logits.dtype).max / 2)
        if allowed := list(sampling.allowed_token_ids):
            kept = logits[allowed]
            logits.fill_(_NEVER)[allowed] = kept
        if banned := [token for token in self._banned() if token < len(logits)]:
            logits[banned] = _NEVER
        if self._matcher:
            self._matcher.restrict(logits)
        return logits

    def _narrowed(self, logits: torch.Tensor) -> torch.Tensor:
        """Apply the cut-offs, to logits whose largest is zero."""
        sampling = self._sampling
        if min_p := sampling.min_p:
            logits = logits.masked_fill(logits.exp() < min_p, _NEVER)
        if top_k := sampling.top_k:
            logits = logits.masked_fill(logits < logits.topk(top_k).values[-1], _NEVER)
        if (top_p := sampling.top_p) < 1:
            logits = _first_mass(logits, -logits, top_p)
        if (typical_p := sampling.typical_p) < 1:
            surprise = -logits.log_softmax(0)
            entropy = (logits.softmax(0) * surprise).nansum()
            logits = _first_mass(logits, (surprise - entropy).abs(), typical_p)
        return logits


def _first_mass(logits: torch.Tensor, rank: torch.Tensor, mass: float) -> torch.Tensor:
    """Keep tokens in ascending `rank` until they hold `mass` of the probability."""
    order = rank.argsort()
    chances = logits.softmax(0)[order]
    beyond = chances.cumsum(0) - chances >= mass
    beyond[0] = False
    return logits.index_fill(0, order[beyond], _NEVER)

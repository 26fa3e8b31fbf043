"""Chooses the next token of every row at once, with one GPU sync."""

import math
from collections.abc import Callable, Sequence

import torch

from slotwise.common.errors import NotFiniteError, RequestError
from slotwise.engines.torch.sampling import NEVER, Sampler
from slotwise.engines.torch.transfer import download, upload
from slotwise.protocol.engine import Sampling, Step
from slotwise.protocol.events import RankedLogprobs

# Each cut-off takes some rows' logits, whose largest is zero, and each of those rows' values.
_CutOff = Callable[[torch.Tensor, list[float]], torch.Tensor]


def _column(values: list[float], like: torch.Tensor) -> torch.Tensor:
    return upload(values, like.device, like.dtype)[:, None]


def _first_mass(logits: torch.Tensor, rank: torch.Tensor, masses: list[float]) -> torch.Tensor:
    """Keep tokens in ascending `rank` until they hold each row's mass of the probability."""
    order = rank.argsort(dim=1, stable=True)
    probabilities = logits.softmax(1).gather(1, order)
    beyond = probabilities.cumsum(1) - probabilities >= _column(masses, logits)
    beyond[:, 0].fill_(False)
    return logits.masked_fill(beyond.scatter(1, order, beyond), NEVER)


def _min_p(logits: torch.Tensor, values: list[float]) -> torch.Tensor:
    return logits.masked_fill(logits.exp() < _column(values, logits), NEVER)


def _top_k(logits: torch.Tensor, values: list[float]) -> torch.Tensor:
    places = [min(int(count), logits.shape[1]) - 1 for count in values]
    best = logits.topk(max(places) + 1).values
    return logits.masked_fill(logits < best.gather(1, upload(places, best.device)[:, None]), NEVER)


def _top_p(logits: torch.Tensor, values: list[float]) -> torch.Tensor:
    return _first_mass(logits, -logits, values)


def _typical_p(logits: torch.Tensor, values: list[float]) -> torch.Tensor:
    surprise = -logits.log_softmax(1)
    entropy = (logits.softmax(1) * surprise).nansum(1, keepdim=True)
    return _first_mass(logits, (surprise - entropy).abs(), values)


_CUT_OFFS: dict[str, _CutOff] = {
    "min_p": _min_p,
    "top_k": _top_k,
    "top_p": _top_p,
    "typical_p": _typical_p,
}
_NO_CUT_OFF = Sampling()
_ROOM_FOR_TIES = 256  # top_k also keeps every token that ties with its last


def _cut(logits: torch.Tensor, rows: list[Sampling]) -> torch.Tensor:
    for name, cut_off in _CUT_OFFS.items():
        asked = [getattr(sampling, name) for sampling in rows]
        if chosen := [
            row for row, value in enumerate(asked) if value != getattr(_NO_CUT_OFF, name)
        ]:
            index = upload(chosen, logits.device)
            logits[index] = cut_off(logits[index], [asked[row] for row in chosen])
    return logits


def _cut_among_the_best(logits: torch.Tensor, rows: list[Sampling]) -> torch.Tensor:
    """With top_k, few tokens need sorting."""
    count = min(max(sampling.top_k for sampling in rows) + _ROOM_FOR_TIES, logits.shape[1])
    # In the order of their ids, so that a neighbour's top_k cannot change how ties are broken.
    tokens = logits.topk(count, sorted=False).indices.sort(1).values
    kept = _cut(logits.gather(1, tokens), rows)
    return logits.fill_(NEVER).scatter_(1, tokens, kept)


class Chooser:
    def __init__(self) -> None:
        self._unseeded: dict[torch.device, torch.Generator] = {}

    def _noise(self, like: torch.Tensor, samplers: list[Sampler]) -> torch.Tensor:
        """A row with a seed draws what `torch.multinomial` would, whatever is beside it."""
        noise = torch.empty_like(like)
        generators = [sampler.generator(like.device) for sampler in samplers]
        if None in generators:
            if like.device not in self._unseeded:
                self._unseeded[like.device] = torch.Generator(like.device)
                self._unseeded[like.device].seed()
            noise.exponential_(generator=self._unseeded[like.device])
        for index, generator in enumerate(generators):
            if generator:
                noise[index].exponential_(generator=generator)
        return noise

    def _draw(self, logits: torch.Tensor, samplers: list[Sampler]) -> torch.Tensor:
        logits = logits / _column([sampler.sampling.temperature for sampler in samplers], logits)
        for has_top_k, cut in ((True, _cut_among_the_best), (False, _cut)):
            if rows := [
                row for row, s in enumerate(samplers) if bool(s.sampling.top_k) == has_top_k
            ]:
                index = upload(rows, logits.device)
                logits[index] = cut(logits[index], [samplers[row].sampling for row in rows])
        # Gumbel-max: the largest probability over an exponential variate is a fair draw,
        # and needs no GPU sync.
        probabilities = logits.softmax(1)
        scores = (probabilities / self._noise(probabilities, samplers)).masked_fill(
            probabilities == 0, -1
        )
        return scores.argmax(1)

    def choose(self, samplers: Sequence[Sampler], logits: torch.Tensor) -> list[Step | Exception]:
        """Return each row's step or its own failure. `logits` is changed."""
        counts = [sampler.logprobs for sampler in samplers if sampler.logprobs is not None]
        logprobs = logits.log_softmax(1) if counts else None
        raw_peaks, failures = logits.amax(1), {}
        for row, sampler in enumerate(samplers):
            if sampler.adjusts:
                try:
                    sampler.adjust(logits[row])
                except Exception as error:
                    failures[row] = error
        peaks, tokens = logits.max(1)
        if drawn := [row for row, sampler in enumerate(samplers) if not sampler.is_greedy]:
            index = upload(drawn, logits.device)
            shifted = logits[index] - peaks[index, None]
            tokens[index] = self._draw(shifted, [samplers[row] for row in drawn])
        columns = [raw_peaks, peaks, tokens]
        if logprobs is not None:
            top = logprobs.topk(max(counts))
            columns += [logprobs.gather(1, tokens[:, None]), top.indices, top.values]
        return [
            _step(sampler, failures.get(row), *line)
            for row, (sampler, line) in enumerate(zip(samplers, download(*columns), strict=True))
        ]


def _step(
    sampler: Sampler,
    failure: Exception | None,
    raw_peak: float,
    peak: float,
    token: float,
    *scores: float,
) -> Step | Exception:
    if not math.isfinite(raw_peak):
        return NotFiniteError()
    if failure:
        return failure
    if not math.isfinite(peak):
        return RequestError("the request's options together leave no token to choose")
    try:
        step = Step((int(token),), finish=sampler.accept(int(token)))
    except Exception as error:
        return error
    if sampler.logprobs is not None:
        step.logprobs = scores[:1]
    if sampler.logprobs:
        step.top = (_pairs(scores[1:])[: sampler.logprobs],)
    return step


def _pairs(ids_then_scores: Sequence[float]) -> list[tuple[int, float]]:
    half = len(ids_then_scores) // 2
    return list(zip(map(int, ids_then_scores[:half]), ids_then_scores[half:], strict=True))


def score_prompt(logits: torch.Tensor, tokens: list[int], count: int) -> list[RankedLogprobs]:
    """Score each prompt token and the `count` likeliest ones, from the logits before it."""
    logprobs = logits[: len(tokens)].log_softmax(1)
    own = logprobs.gather(1, upload(tokens, logits.device)[:, None])
    best = logprobs.topk(count)
    lines = download(own, (logprobs > own).sum(1) + 1, best.indices, best.values)
    positions = []
    for token, (score, rank, *others) in zip(tokens, lines, strict=True):
        ranked = {token: (score, int(rank))}
        for place, (other, logprob) in enumerate(_pairs(others), 1):
            ranked.setdefault(other, (logprob, place))
        positions.append(ranked)
    return positions

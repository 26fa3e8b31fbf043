"""Finds the request that kills the engine, by resuming those that were in it apart.

A request gets a strike if it is in the engine when that dies, and loses its strikes by outlasting
its last stay there. After one death, all go on together. Those with two strikes are then put on
trial, a quarter of them at a time, while the other requests wait. A group that kills the engine is
divided again, until one request has killed it with nothing else inside.
"""

import hashlib
import time
from collections import abc, deque
from collections.abc import Callable
from dataclasses import dataclass

from slotwise.common.errors import RequestError
from slotwise.common.types import Json
from slotwise.protocol.engine import Sequence

_GROUPS = 4
_MARGIN_TOKENS = 16
_REMEMBERED, _REMEMBERED_SECONDS = 1024, 3600.0


def killed_the_engine(what: str) -> RequestError:
    return RequestError(f"{what} stops the engine each time; the log has more", 500)


@dataclass(eq=False, slots=True)
class Case:
    """A request, or the loading of an adapter, as far as it may kill the engine."""

    name: str
    sequences: abc.Sequence[Sequence] = ()
    count_tokens: Callable[[], int] = lambda: 0  # that it has had from any engine, in all
    attempts: int = 0  # that are in the engine, or wait at its door
    strikes: int = 0
    is_guilty: bool = False
    tokens_at_death: int = 0
    tokens_to_outlast: int = 0

    @property
    def has_outlasted(self) -> bool:
        return self.count_tokens() - self.tokens_at_death >= self.tokens_to_outlast

    def add_strike(self) -> None:
        stay = self.count_tokens() - self.tokens_at_death
        self.strikes = 1 if self.has_outlasted else self.strikes + 1
        self.tokens_at_death += stay
        self.tokens_to_outlast = stay + _MARGIN_TOKENS


class Trials:
    def __init__(self) -> None:
        self._groups: deque[list[Case]] = deque()  # the first is on trial
        self._cleared: set[Case] = set()  # on this engine

    def __bool__(self) -> bool:
        return bool(self._groups)

    def admits(self, case: Case) -> bool:
        return not self._groups or case in self._groups[0] or case in self._cleared

    def advance(self) -> None:
        """Clear each group whose members have all ended, or have outlasted their last stay."""
        while self._groups and all(c.has_outlasted or not c.attempts for c in self._groups[0]):
            self._cleared.update(self._groups.popleft())
        if not self._groups:
            self._cleared.clear()

    def note_death(self, inside: abc.Sequence[Case]) -> Case | None:
        """Return the case that is now known to kill the engine, if one is."""
        for case in inside:
            case.add_strike()
        on_trial = self._groups.popleft() if self._groups else []
        self._cleared.clear()
        suspects = [case for case in on_trial if case in inside and case.strikes > 1]
        if suspects and len(inside) == 1:
            suspects[0].is_guilty = True
            return suspects[0]
        suspects = suspects or [case for case in inside if case.strikes > 1]
        groups = [suspects[start::_GROUPS] for start in range(_GROUPS)]
        self._groups.extendleft(group for group in reversed(groups) if group)
        return None


def _fingerprint(sequences: abc.Sequence[Sequence]) -> bytes:
    digest = hashlib.sha256()
    for each in sequences:
        constraint = each.constraint and (each.constraint.kind, each.constraint.value)
        adapter = each.adapter and each.adapter.engine_name
        asked = (each.max_tokens, each.logprobs, each.prompt_logprobs, each.extra_args)
        facts = (each.token_ids, each.sampling, constraint, adapter, asked, each.media)
        digest.update(ascii(facts).encode())
        if each.embeds:
            digest.update(each.embeds.array.tobytes())
    return digest.digest()


class Killers:
    """Remembers the guilty for an hour, so that a client's retry does not begin it all again."""

    def __init__(self) -> None:
        self._until: dict[bytes, float] = {}  # the oldest first
        self._lengths: set[int] = set()  # of their first prompts, to spare most requests the hash

    def add(self, sequences: abc.Sequence[Sequence]) -> None:
        self._until[_fingerprint(sequences)] = time.monotonic() + _REMEMBERED_SECONDS
        self._lengths.add(sequences[0].prompt_length)
        if len(self._until) > _REMEMBERED:
            del self._until[next(iter(self._until))]

    def check(self, sequences: abc.Sequence[Sequence]) -> None:
        if sequences[0].prompt_length not in self._lengths:
            return
        if self._until.get(_fingerprint(sequences), 0) > time.monotonic():
            raise killed_the_engine("this request")


def report_on(case: Case) -> Json:
    """Gather what a bug report needs, and none of the caller's text."""
    if not case.sequences:
        return {}
    first = case.sequences[0]
    options = {"temperature": first.sampling.temperature, **first.sampling.requested()}
    return {
        "sequences": len(case.sequences),
        "prompt_tokens": first.prompt_length,
        "max_tokens": first.max_tokens,
        "output_tokens": case.count_tokens(),
        "adapter": first.adapter and first.adapter.name,
        "options": {k: v if isinstance(v, int | float) else "set" for k, v in options.items()},
        "logprobs": first.logprobs,
        "prompt_logprobs": first.prompt_logprobs,
        "constraint": first.constraint and first.constraint.kind,
        "has_embeds": first.embeds is not None,
        "has_media": first.media is not None,
    }

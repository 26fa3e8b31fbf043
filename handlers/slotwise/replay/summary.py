"""What is kept of a replay. Its size does not depend on the number of requests."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from slotwise.common.errors import printable
from slotwise.replay.capture import Broken
from slotwise.replay.compare import Outcome, Verdict
from slotwise.replay.replies import Reply
from slotwise.replay.run import Result

_MOST_CAUSES = 40
_EXAMPLES_OF_A_CAUSE = 20
_LONGEST_EXAMPLE = 4000  # characters
_SHOWN_PLACES = 5
_BUCKETS_A_DOUBLING = 8


class Times:
    """A histogram of durations, with buckets that are 9% apart."""

    def __init__(self) -> None:
        self.counts: Counter[int] = Counter()

    def add(self, seconds: float) -> None:
        self.counts[round(math.log2(max(seconds, 1e-4)) * _BUCKETS_A_DOUBLING)] += 1

    @staticmethod
    def label(bucket: int) -> str:
        seconds = 2 ** (bucket / _BUCKETS_A_DOUBLING)
        return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms"

    def percentile(self, share: float) -> str:
        left = share * self.counts.total()
        for bucket in sorted(self.counts):
            left -= self.counts[bucket]
            if left <= 0:
                break
        return self.label(bucket)

    def __str__(self) -> str:
        return f"median {self.percentile(0.5)}, 99th percentile {self.percentile(0.99)}"


class Example(NamedTuple):
    where: str
    request: str
    old: str | None
    new: str


@dataclass
class Group:
    count: int = 0
    examples: list[Example] = field(default_factory=list)


def _clipped(text: str) -> str:
    return text if len(text) <= _LONGEST_EXAMPLE else text[:_LONGEST_EXAMPLE] + " [...]"


def _example(result: Result) -> Example:
    old, new = result.old, result.new
    shows_text = old and old.status == new.status == 200 and old.texts != new.texts

    def shown(reply: Reply) -> str:
        if shows_text and "lacks" not in result.verdict.cause:
            return _clipped("\n\n".join(reply.texts))
        return _clipped(reply.body.decode(errors="replace"))

    request = _clipped(result.exchange.body.decode(errors="replace"))
    return Example(result.exchange.where, request, shown(old) if old else None, shown(new))


class Summary:
    def __init__(self) -> None:
        self._groups: dict[Verdict, Group] = {}
        self._served = 0
        self.skipped, self.first_skipped = 0, list[Broken]()
        # By what was measured, and then by the side: the target, or what it is compared with.
        self.times = {
            name: {"target": Times(), "against": Times()}
            for name in ("Latency", "Time to first token")
        }

    @property
    def requests(self) -> int:
        return sum(group.count for group in self._groups.values())

    @property
    def has_failed(self) -> bool:
        is_bad = (key.outcome in (Outcome.DIFFERENT, Outcome.FAILED) for key in self._groups)
        return any(is_bad) or not self._served

    def skip(self, line: Broken) -> None:
        self.skipped += 1
        if len(self.first_skipped) < _SHOWN_PLACES:
            self.first_skipped.append(line)

    def add(self, result: Result) -> None:
        verdict = result.verdict
        if verdict not in self._groups and len(self._groups) >= _MOST_CAUSES:
            verdict = Verdict(verdict.outcome, "other causes")
        group = self._groups.setdefault(verdict, Group())
        group.count += 1
        self._served += result.new.status == 200
        is_notable = verdict.outcome not in (Outcome.SAME, Outcome.ANSWERED)
        if is_notable and len(group.examples) < _EXAMPLES_OF_A_CAUSE:
            group.examples.append(_example(result))
        for side, reply in (("target", result.new), ("against", result.old)):
            if reply and reply.seconds:
                self.times["Latency"][side].add(reply.seconds)
                if result.streams:
                    self.times["Time to first token"][side].add(reply.first_seconds)

    def by_outcome(self) -> Iterator[tuple[Outcome, list[tuple[str, Group]]]]:
        for outcome in Outcome:
            groups = [
                (key.cause, one) for key, one in self._groups.items() if key.outcome is outcome
            ]
            if groups:
                yield outcome, sorted(groups, key=lambda item: -item[1].count)

    @property
    def headline(self) -> str:
        bad = (Outcome.DIFFERENT, Outcome.FAILED)
        count = sum(group.count for key, group in self._groups.items() if key.outcome in bad)
        if not (count or self._served):
            return f"None of {self.requests} requests was served"
        return f"{count or 'None'} of {self.requests} requests failed or really differed"

    def lines(self) -> Iterator[str]:
        for outcome, groups in self.by_outcome():
            yield f"{outcome.value}:"
            for cause, group in groups:
                yield printable(f"{group.count:8}  {cause}")
                for example in group.examples[:_SHOWN_PLACES]:
                    yield printable(f"{'':12}{example.where}")
        if self.skipped:
            yield f"Broken lines, skipped: {self.skipped}"
            yield from (printable(f"{'':12}{b.where}: {b.reason}") for b in self.first_skipped)
        for name, sides in self.times.items():
            yield from (f"{name}, {side}: {times}" for side, times in sides.items() if times.counts)
        yield self.headline + "."

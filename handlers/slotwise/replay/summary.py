"""What is kept of a replay: counts, a few examples of each cause, and line numbers."""

import json
import math
import os
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from slotwise.common.errors import printable
from slotwise.replay.capture import Broken, Place
from slotwise.replay.content import Tokens
from slotwise.replay.run import Judged, Result
from slotwise.replay.verdicts import Outcome

BEFORE, NOW = "Before", "Now"  # the capture or --against, and the target
_MAX_CAUSES = 40
_MAX_ADAPTERS = 1000
_EXAMPLES_OF_A_CAUSE = 20
_LONGEST_EXAMPLE = 4000  # characters
# The most that is shown before two texts part, so that their pane need not be scrolled to there.
_CONTEXT_CHARACTERS, _CONTEXT_LINES = 240, 5
_PRINTED_ROWS, _PRINTED_RANGES = 5, 20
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
        return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"

    def percentile(self, share: float) -> str:
        left = share * self.counts.total()
        for bucket in sorted(self.counts):
            left -= self.counts[bucket]
            if left <= 0:
                break
        return self.label(bucket)

    def __str__(self) -> str:
        return f"median {self.percentile(0.5)}, 99th percentile {self.percentile(0.99)}"


class Places:
    """Line numbers by file. Each run of neighbouring lines is kept as its first and last."""

    def __init__(self) -> None:
        self._bounds: dict[str, array[int]] = defaultdict(lambda: array("L"))

    def add(self, place: Place) -> None:
        bounds = self._bounds[place.file]
        if bounds and place.line - bounds[-1] <= 1:
            bounds[-1] = place.line
        else:
            bounds.extend((place.line, place.line))

    def rows(self, limit: int | None = None) -> Iterator[str]:
        """Yield a row such as `x.jsonl:1-5, 9` for each file, with at most `limit` ranges."""
        for file, bounds in self._bounds.items():
            runs = list(zip(bounds[::2], bounds[1::2], strict=True))
            ranges = [str(a) if a == b else f"{a}-{b}" for a, b in runs[:limit]]
            more = " and more, which --report lists" if len(ranges) < len(runs) else ""
            yield f"{file}:{', '.join(ranges)}{more}"

    def printed(self) -> Iterator[str]:
        for count, row in enumerate(self.rows(_PRINTED_RANGES)):
            if count == _PRINTED_ROWS:
                yield f"{'':12}and more files, which --report lists"
                return
            yield f"{'':12}{row}"


class Example(NamedTuple):
    where: str
    request: str
    old: str | None
    new: str
    field: str  # where in the reply `old` and `new` are, unless they are all of it
    omitted: int  # the number of equal characters that both begin with, and that are not shown


@dataclass
class Group:
    count: int = 0
    places: Places = field(default_factory=Places)
    examples: list[Example] = field(default_factory=list)


@dataclass
class AdapterCounts:
    requests: int = 0
    bad: int = 0


def _clipped(text: str) -> str:
    return text if len(text) <= _LONGEST_EXAMPLE else text[:_LONGEST_EXAMPLE] + " [...]"


def _as_text(value: Any) -> str:
    if isinstance(value, Tokens):
        return "\n".join(f"{token.text!r} {token.logprob}" for token in value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _example(judged: Judged) -> Example:
    exchange, difference = judged.exchange, judged.verdict.difference
    where = str(exchange.where)
    if exchange.line_of_body:
        where += f", line {exchange.line_of_body} of its body"
    request = _clipped(exchange.body.decode(errors="replace"))
    new = judged.new.body.decode(errors="replace")
    if judged.old is None:
        return Example(where, request, None, _clipped(new), "", 0)
    old, place = judged.old.body.decode(errors="replace"), ""
    if difference:
        old, new, place = _as_text(difference.was), _as_text(difference.now), difference.place
    shared = os.path.commonprefix([old, new])  # noqa: RUF071
    context = "\n".join(shared[-_CONTEXT_CHARACTERS:].split("\n")[-_CONTEXT_LINES:])
    start = len(shared) - len(context) if old != new else 0
    return Example(where, request, _clipped(old[start:]), _clipped(new[start:]), place, start)


class Summary:
    def __init__(self, keeps_answers: bool = False) -> None:
        self._keeps_answers = keeps_answers
        self._groups: dict[tuple[Outcome, str], Group] = {}
        self._compared = self._with_old = 0
        self.broken: dict[str, Group] = defaultdict(Group)  # by reason
        self.adapters: dict[str, AdapterCounts] = defaultdict(AdapterCounts)
        self.times = {
            name: {BEFORE: Times(), NOW: Times()} for name in ("Latency", "Time to first token")
        }

    def _count(self, *outcomes: Outcome) -> int:
        return sum(group.count for key, group in self._groups.items() if key[0] in outcomes)

    @property
    def requests(self) -> int:
        return self._count(*Outcome)

    @property
    def _compared_nothing(self) -> bool:
        """A run that only records answers, for a later one to compare, is not meant to compare."""
        only_records = self._keeps_answers and not self._with_old
        return not (self._compared or only_records)

    @property
    def has_failed(self) -> bool:
        return bool(self._count(Outcome.DIFFERENT, Outcome.FAILED)) or self._compared_nothing

    def skip(self, line: Broken) -> None:
        self.broken[line.reason].count += 1
        self.broken[line.reason].places.add(line.where)

    def add(self, result: Result) -> None:
        for judged in result.judged:
            self._add_verdict(judged)
        for side, reply in ((NOW, result.new), (BEFORE, result.old)):
            if reply and reply.seconds:
                self.times["Latency"][side].add(reply.seconds)
                if result.exchange.request.streams:
                    self.times["Time to first token"][side].add(reply.first_seconds)

    def _add_verdict(self, judged: Judged) -> None:
        outcome, cause, _ = judged.verdict
        if (outcome, cause) not in self._groups and len(self._groups) >= _MAX_CAUSES:
            cause = "other causes"
        group = self._groups.setdefault((outcome, cause), Group())
        group.count += 1
        if outcome is not Outcome.SAME:
            group.places.add(judged.exchange.where)
            if len(group.examples) < _EXAMPLES_OF_A_CAUSE:
                group.examples.append(_example(judged))
        self._with_old += judged.old is not None
        self._compared += outcome not in (Outcome.FAILED, Outcome.REFUSED, Outcome.NOT_COMPARED)
        adapter = judged.exchange.adapter[:200] or "(none named)"
        if adapter not in self.adapters and len(self.adapters) >= _MAX_ADAPTERS:
            adapter = "(others)"
        self.adapters[adapter].requests += 1
        self.adapters[adapter].bad += outcome.is_bad

    def by_outcome(self) -> Iterator[tuple[Outcome, list[tuple[str, Group]]]]:
        for outcome in Outcome:
            groups = [(key[1], one) for key, one in self._groups.items() if key[0] is outcome]
            if groups:
                yield outcome, sorted(groups, key=lambda item: -item[1].count)

    def by_adapter(self) -> list[tuple[str, AdapterCounts]]:
        """Return the adapters, the worst first, if there are several and something is wrong."""
        rows = sorted(self.adapters.items(), key=lambda item: -item[1].bad)
        return rows if len(rows) > 1 and rows[0][1].bad else []

    @property
    def headline(self) -> str:
        bad = self._count(Outcome.DIFFERENT, Outcome.FAILED)
        if not bad and self._compared_nothing:
            text = f"None of {self.requests} requests was compared"
            if not self._with_old:
                text += ": add --against, or --output to record their answers"
        else:
            text = f"{bad or 'None'} of {self.requests} requests failed or really differed"
            text += f"; not compared: {self._count(Outcome.REFUSED, Outcome.NOT_COMPARED)}"
        if self.broken:
            text += f"; broken lines: {sum(group.count for group in self.broken.values())}"
        return text

    def lines(self) -> Iterator[str]:
        return map(printable, self._lines())

    def _lines(self) -> Iterator[str]:
        sections = [(outcome.value, groups) for outcome, groups in self.by_outcome()]
        if self.broken:
            sections.append(("Broken lines, skipped", list(self.broken.items())))
        for title, groups in sections:
            yield f"{title}:"
            for cause, group in groups:
                yield f"{group.count:8}  {cause}"
                yield from group.places.printed()
        if adapters := self.by_adapter():
            yield "Failed or really differed, by adapter or model:"
            for name, counts in adapters[:_PRINTED_ROWS]:
                yield f"{counts.bad:8}  of {counts.requests} for {name}"
        for name, sides in self.times.items():
            for side, times in sides.items():
                if times.counts:
                    yield f"{name}, {side.lower()}: {times}"
        yield self.headline + "."

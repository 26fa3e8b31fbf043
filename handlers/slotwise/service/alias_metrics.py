"""The metrics of rollouts: each alias's targets apart, and whether its file is in force."""

from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from slotwise.adapters.splits import Alias
from slotwise.common.logs import label


class AliasSeries(Collector):
    def __init__(self, aliases: Mapping[str, Alias]) -> None:
        self._aliases = aliases
        self._requests: dict[str, Counter[tuple[str, int]]] = {}

    def count(self, alias: str, adapter: str, status: int) -> None:
        if alias in self._aliases:
            self._requests.setdefault(alias, Counter())[adapter, status] += 1

    def forget(self, alias: str) -> None:
        self._requests.pop(alias, None)

    def collect(self) -> Iterator[Metric]:
        requests = CounterMetricFamily(
            "slotwise_alias_requests", "Finished requests", labels=["alias", "adapter", "status"]
        )
        shares = GaugeMetricFamily(
            "slotwise_alias_share", "Of the split that serves", labels=["alias", "adapter"]
        )
        broken = GaugeMetricFamily(
            "slotwise_alias_broken", "Its file or a target is unusable", labels=["alias"]
        )
        for name, alias in list(self._aliases.items()):
            broken.add_metric([label(name)], alias.problem is not None)
            for (adapter, status), count in list(self._requests.get(name, Counter()).items()):
                requests.add_metric([label(name), adapter, str(status)], count)
            weights = alias.split.shares if alias.split else {}
            for target, weight in weights.items():
                shares.add_metric([label(name), label(target)], weight / sum(weights.values()))
        yield from (requests, shares, broken)

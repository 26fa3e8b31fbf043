"""The text at /metrics: Slotwise's families, and vLLM's where vLLM is the engine."""

from collections.abc import Iterator

import prometheus_client
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from slotwise.service.service import Service

_WAITING = ("vllm:num_requests_waiting", "vllm:num_requests_waiting_by_reason")


class _WithOurQueue(Collector):
    """Scaling rules read vLLM's waiting count, and most waiting is done in front of vLLM."""

    def __init__(self, waiting: int) -> None:
        self._waiting = waiting

    def collect(self) -> Iterator[Metric]:
        for family in prometheus_client.REGISTRY.collect():
            if family.name in _WAITING:
                for index, sample in enumerate(family.samples):
                    if sample.labels.get("reason", "capacity") == "capacity":
                        family.samples[index] = sample._replace(value=sample.value + self._waiting)
                        break  # there is a sample for each engine, and they are summed
            yield family


def exposition(service: Service) -> bytes:
    collectors = (service.recorder.registry, _WithOurQueue(service.waiting))
    return b"".join(map(prometheus_client.generate_latest, collectors))

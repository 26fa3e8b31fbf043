"""What is recorded when a request ends: one log line, and the same facts for Prometheus."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Protocol

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from slotwise.adapters.splits import Alias
from slotwise.common.logs import about_request, label, log
from slotwise.scheduling.tenants import Tenants
from slotwise.service.alias_metrics import AliasSeries
from slotwise.service.outcome import Outcome, tenant_label
from slotwise.settings.tenants import BASE_TENANT, UNKNOWN_TENANT

OTHERS = "(other)"
MOST_TENANTS = 100  # that have series of their own
_IDLE_SECONDS = 3600.0  # after which a tenant gives its series up to a new one
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 480)


class Listener(Protocol):
    """A host that publishes metrics in a way of its own."""

    def request_ended(self, outcome: Outcome) -> None: ...

    def count(self, event: str) -> None:
        """`event` is AdaptersRefused, EngineRestarts or SequencesResumed."""


def _milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1000, 1)


def _log(outcome: Outcome) -> None:
    facts = {
        "id": outcome.id,
        "adapter": outcome.adapter,
        "status": outcome.status,
        "finish": outcome.finish,
        "prompt_tokens": outcome.prompt_tokens,
        "output_tokens": outcome.output_tokens,
        "queue_ms": _milliseconds(outcome.queue_seconds),
        "ttft_ms": _milliseconds(outcome.first_token_seconds),
        "total_ms": _milliseconds(outcome.total_seconds),
    }
    if outcome.adapter_version:
        facts["adapter_version"] = outcome.adapter_version
    if outcome.alias:
        facts["alias"] = outcome.alias
    if outcome.status == 429 or outcome.tenant not in (
        outcome.alias or outcome.adapter,
        BASE_TENANT,
        UNKNOWN_TENANT,
    ):
        facts["tenant"] = outcome.tenant
    if outcome.error:
        facts["error"] = outcome.error
    if outcome.prompt is not None:
        facts["prompt"] = outcome.prompt
    log.info("request", extra={"facts": facts})


class _TenantSeries(Collector):
    """Callers choose tenants' names, so only so many get series. The rest share one."""

    def __init__(self, tenants: Tenants, registry: CollectorRegistry) -> None:
        self._tenants = tenants
        self._last_seen: dict[str, float] = {}  # the longest idle first
        self._tokens = Counter(
            "slotwise_tenant_tokens", "Prompt and output tokens", ["tenant"], registry=registry
        )
        registry.register(self)

    def _series_of(self, tenant: str) -> str:
        seen, now = self._last_seen, time.monotonic()
        if seen.pop(tenant, None) is not None:
            seen[tenant] = now
            return tenant
        if len(seen) >= MOST_TENANTS:
            oldest = next(iter(seen))
            if now - seen[oldest] < _IDLE_SECONDS:
                return OTHERS
            del seen[oldest]
            self._tokens.remove(oldest)
        seen[tenant] = now
        self._tokens.labels(tenant)  # so that there is a series to remove later
        return tenant

    def add_tokens(self, tenant: str, count: int) -> None:
        self._tokens.labels(self._series_of(tenant)).inc(count)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        counts = {name: [0, 0] for name in self._last_seen}
        for tenant in self._tenants.active:
            both = counts.setdefault(self._series_of(tenant_label(tenant.name)), [0, 0])
            both[0] += tenant.running
            both[1] += tenant.waiting
        kinds = (("running", "Sequences in the engine"), ("waiting", "Sequences in the queue"))
        for index, (kind, text) in enumerate(kinds):
            family = GaugeMetricFamily(f"slotwise_tenant_{kind}_sequences", text, labels=["tenant"])
            for name, both in counts.items():
                family.add_metric([name], both[index])
            yield family


class Recorder:
    def __init__(
        self, pending: Callable[[], float], tenants: Tenants, aliases: Mapping[str, Alias]
    ) -> None:
        self.registry = registry = CollectorRegistry()
        self.listeners: list[Listener] = []

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"slotwise_{name}", text, labels, registry=registry)

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(
                f"slotwise_{name}_seconds", text, ["adapter"], registry=registry, buckets=_SECONDS
            )

        self._requests = counter(
            "requests", "Finished requests", "adapter", "status", "finish_reason"
        )
        self._prompt = counter("prompt_tokens", "Prompt tokens", "adapter")
        self._output = counter("output_tokens", "Generated tokens", "adapter")
        self._refused = counter("adapters_refused", "Registrations and replacements that failed")
        self._restarts = counter(
            "engine_restarts", "Engines that died or stalled, and were replaced"
        )
        self._resumed = counter("sequences_resumed", "After a restart or a pause", "reason")
        self._queue = histogram("queue", "From arrival until the engine began")
        self._first = histogram("time_to_first_token", "From arrival until the first token")
        self._total = histogram("request", "From arrival until the end")
        gauge = Gauge("slotwise_pending_requests", "Running or waiting", registry=registry)
        gauge.set_function(pending)
        self._by_tenant = _TenantSeries(tenants, registry)
        self.aliases = AliasSeries(aliases)
        registry.register(self.aliases)
        self._endings: dict[str, set[tuple[int, str]]] = {}  # each adapter's series of `_requests`

    def record(self, outcome: Outcome) -> None:
        _log(outcome)
        adapter = outcome.adapter or ""
        if "," in adapter:  # callers can mix adapters in endless ways
            adapter = "(mixed)"
        elif outcome.adapter_is_gone:
            adapter = "(removed)"
        self._endings.setdefault(adapter, set()).add((outcome.status, outcome.finish))
        self._requests.labels(adapter, outcome.status, outcome.finish).inc()
        if outcome.usage.alias:
            self.aliases.count(outcome.usage.alias, adapter, outcome.status)
        self._total.labels(adapter).observe(outcome.total_seconds)
        if outcome.queue_seconds is not None and outcome.first_token_seconds is not None:
            self._prompt.labels(adapter).inc(outcome.prompt_tokens)
            self._output.labels(adapter).inc(outcome.output_tokens)
            self._queue.labels(adapter).observe(outcome.queue_seconds)
            self._first.labels(adapter).observe(outcome.first_token_seconds)
            self._by_tenant.add_tokens(
                outcome.tenant, outcome.prompt_tokens + outcome.output_tokens
            )
        for listener in self.listeners:
            listener.request_ended(outcome)

    def note_refused_adapter(self) -> None:
        self._refused.inc()
        for listener in self.listeners:
            listener.count("AdaptersRefused")

    def note_restart(self) -> None:
        self._restarts.inc()
        for listener in self.listeners:
            listener.count("EngineRestarts")

    def note_resumed(self, reason: str) -> None:
        self._resumed.labels(reason).inc()
        about_request(f"a sequence is to be resumed after a {reason}")
        for listener in self.listeners:
            listener.count("SequencesResumed")

    def forget_adapter(self, name: str) -> None:
        adapter = label(name)
        for ending in self._endings.pop(adapter, ()):
            self._requests.remove(adapter, *ending)
        for metric in (self._prompt, self._output, self._queue, self._first, self._total):
            with contextlib.suppress(KeyError):
                metric.remove(adapter)

"""What is recorded when a request ends: one log line, and the same facts for Prometheus."""

from collections.abc import Callable
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from slotwise.common.logs import log

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 480)


@dataclass(slots=True)
class Outcome:
    id: str
    adapter: str | None
    status: int
    finish: str
    prompt_tokens: int
    output_tokens: int
    queue_seconds: float | None
    first_token_seconds: float | None
    total_seconds: float
    error: str | None = None
    prompt: str | None = None


def _milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1000, 1)


class Recorder:
    def __init__(self, pending: Callable[[], float]) -> None:
        self.registry = registry = CollectorRegistry()
        self.listeners: list[Callable[[Outcome], None]] = []

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"slotwise_{name}", text, ("adapter", *labels), registry=registry)

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(
                f"slotwise_{name}_seconds", text, ["adapter"], registry=registry, buckets=_SECONDS
            )

        self._requests = counter("requests", "Finished requests", "status", "finish_reason")
        self._prompt = counter("prompt_tokens", "Prompt tokens")
        self._output = counter("output_tokens", "Generated tokens")
        self._queue = histogram("queue", "From arrival until the engine began")
        self._first = histogram("time_to_first_token", "From arrival until the first token")
        self._total = histogram("request", "From arrival until the end")
        Gauge("slotwise_pending_requests", "Running or waiting", registry=registry).set_function(
            pending
        )

    def record(self, outcome: Outcome) -> None:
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
        if outcome.error:
            facts["error"] = outcome.error
        if outcome.prompt is not None:
            facts["prompt"] = outcome.prompt
        log.info("request", extra={"facts": facts})

        # Callers can mix adapters in endless ways, and each label value costs memory for good.
        adapter = "(mixed)" if "," in (outcome.adapter or "") else outcome.adapter or ""
        self._requests.labels(adapter, outcome.status, outcome.finish).inc()
        self._total.labels(adapter).observe(outcome.total_seconds)
        if outcome.queue_seconds is not None and outcome.first_token_seconds is not None:
            self._prompt.labels(adapter).inc(outcome.prompt_tokens)
            self._output.labels(adapter).inc(outcome.output_tokens)
            self._queue.labels(adapter).observe(outcome.queue_seconds)
            self._first.labels(adapter).observe(outcome.first_token_seconds)
        for listener in self.listeners:
            listener(outcome)

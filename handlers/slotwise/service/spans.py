"""Exports an OpenTelemetry span for each request. Only `telemetry` imports this, on demand."""

import asyncio
import importlib
import threading
import time
from typing import Any

from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from slotwise.common.logs import log
from slotwise.service.outcome import Outcome

_CLOSE_SECONDS = 5.0


def _resource() -> Resource:
    resource = Resource.create()
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        return resource.merge(Resource({"service.name": "slotwise"}))
    return resource


def _attributes(outcome: Outcome, model: str) -> dict[str, Any]:
    """An error's message is left out, since it may quote the request."""
    attributes = {
        "gen_ai.provider.name": "slotwise",
        "gen_ai.operation.name": outcome.operation,
        "gen_ai.request.model": outcome.adapter or model,
        "gen_ai.response.finish_reasons": [outcome.finish] if outcome.finish != "none" else None,
        "gen_ai.usage.input_tokens": outcome.prompt_tokens,
        "gen_ai.usage.output_tokens": outcome.output_tokens,
        # vLLM's names for what the conventions lack.
        "gen_ai.request.id": outcome.id,
        "gen_ai.latency.time_in_queue": outcome.queue_seconds,
        "gen_ai.latency.time_to_first_token": outcome.first_token_seconds,
        "http.response.status_code": outcome.status,
        "error.type": str(outcome.status) if outcome.status >= 400 else None,
        "slotwise.tenant": outcome.tenant,
        "slotwise.adapter_version": outcome.adapter_version,
    }
    return {name: value for name, value in attributes.items() if value is not None}


class Spans:
    """Its provider is not the global one, which vLLM or a model.py may want for itself."""

    def __init__(self, model: str, transport: str) -> None:
        module = importlib.import_module(
            f"opentelemetry.exporter.otlp.proto.{transport}.trace_exporter"
        )
        self._model, self._propagator = model, TraceContextTextMapPropagator()
        self._provider = TracerProvider(resource=_resource(), shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(module.OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("slotwise")

    def request_ended(self, outcome: Outcome) -> None:
        ended = time.time_ns()
        span = self._tracer.start_span(
            f"{outcome.operation} {self._model}" if outcome.operation else "request",
            self._propagator.extract(outcome.trace_context or {}, Context()),
            SpanKind.SERVER,
            _attributes(outcome, self._model),
            start_time=ended - int(outcome.total_seconds * 1e9),
        )
        if outcome.status >= 500:
            span.set_status(StatusCode.ERROR)
        span.end(ended)

    def count(self, event: str) -> None:
        """It traces requests alone."""

    async def close(self) -> None:
        """Send what is left. A collector that is down must not hold the exit up."""
        sending = threading.Thread(target=self._provider.shutdown, daemon=True)
        sending.start()
        await asyncio.to_thread(sending.join, _CLOSE_SECONDS)
        if sending.is_alive():
            log.warning("the last spans may be lost: the collector has not taken them")

"""Starts the listeners that report to other systems, if the operator has asked for any."""

import os
from collections.abc import Callable
from typing import Protocol

from slotwise.common.logs import log
from slotwise.service.cloudwatch import EmbeddedMetrics
from slotwise.service.metrics import Listener
from slotwise.settings.findings import masked
from slotwise.settings.model import Settings

_TRANSPORTS = {"http/protobuf": "http", "grpc": "grpc"}


class Reporter(Listener, Protocol):
    async def close(self) -> None: ...


def _otlp_variable(name: str) -> str | None:
    for_traces = os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}")
    return for_traces or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")


def _spans(settings: Settings) -> Reporter | None:
    """The variables may be a whole cluster's, so ones that cannot be honoured stop nothing."""
    exporters = os.environ.get("OTEL_TRACES_EXPORTER", "").lower().replace(",", " ").split()
    if os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true" or "none" in exporters:
        return None
    if not exporters and not _otlp_variable("ENDPOINT"):
        return None
    protocol = _otlp_variable("PROTOCOL") or "http/protobuf"
    if exporters and "otlp" not in exporters:
        problem = "OTEL_TRACES_EXPORTER must be otlp"
    elif protocol not in _TRANSPORTS:
        problem = "OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf or grpc"
    else:
        try:
            from slotwise.service.spans import Spans

            return Spans(masked("model", settings.served_names[0]), _TRANSPORTS[protocol])
        except ImportError:
            problem = "install opentelemetry-sdk and opentelemetry-exporter-otlp"
        except ValueError as error:
            problem = f"OpenTelemetry refuses one of its variables: {masked('', error)}"
    log.warning("no spans will be sent: %s", problem)
    return None


def start(
    settings: Settings, waiting: Callable[[], int], running: Callable[[], int]
) -> list[Reporter]:
    reporters: list[Reporter] = []
    if settings.cloudwatch_service:
        reporters.append(EmbeddedMetrics(settings.cloudwatch_service, waiting, running))
    if spans := _spans(settings):
        reporters.append(spans)
    return reporters

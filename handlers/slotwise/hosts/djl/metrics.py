"""Hands each request's figures to DJL, which reads them from the worker's output."""

import os
import re
from collections.abc import Mapping
from typing import Any, TextIO

from slotwise.scheduling.tenants import Tenants
from slotwise.service.metrics import MOST_TENANTS, OTHERS
from slotwise.service.outcome import Outcome, tenant_label

_MOST_ADAPTERS = 1000


def wanted(properties: Mapping[str, Any]) -> bool:
    asked = (os.environ.get("SERVING_PROMETHEUS"), properties.get("log_request_metric"))
    return any(str(value).lower() == "true" for value in asked)


class _Dimension:
    """DJL never drops a series, so only the first values get their own."""

    def __init__(self, name: str, most: int) -> None:
        self._name, self._most = name, most
        self._seen: set[str] = set()

    def of(self, value: str) -> str:
        if len(self._seen) < self._most:
            self._seen.add(value)
        shown = value if value in self._seen else OTHERS
        return f"{self._name}:" + re.sub(r"[^\w.%-]", "_", shown.strip("()"))


def _lines(dimension: str, figures: list[tuple[str, str, float | None, str]]) -> str:
    return "".join(
        f"[METRICS]Slotwise{name}.{unit}:{value:.6f}|#{dimension}|{kind}\n"
        for name, unit, value, kind in figures
        if value is not None
    )


class Publisher:
    def __init__(self, tenants: Tenants, direct: TextIO) -> None:
        """`direct` is line-buffered, and leads to DJL without the filter of `output.py`."""
        self._tenants, self._direct = tenants, direct
        self._by_adapter = _Dimension("Adapter", _MOST_ADAPTERS)
        self._by_tenant = _Dimension("Tenant", MOST_TENANTS)

    def request_ended(self, outcome: Outcome) -> None:
        # DJL keeps one dimension, and its histograms have buckets for seconds but no unit for them.
        adapter = "mixed" if "," in (outcome.adapter or "") else outcome.adapter or "base"
        figures: list[tuple[str, str, float | None, str]] = [
            ("Requests", "Count", 1, "c"),
            (f"Status{outcome.status}", "Count", 1, "c"),
            (f"Finish{outcome.finish.title().replace('_', '')}", "Count", 1, "c"),
            ("PromptTokens", "Count", outcome.prompt_tokens, "c"),
            ("OutputTokens", "Count", outcome.output_tokens, "c"),
            ("QueueSeconds", "None", outcome.queue_seconds, "h"),
            ("TimeToFirstTokenSeconds", "None", outcome.first_token_seconds, "h"),
            ("RequestSeconds", "None", outcome.total_seconds, "h"),
        ]
        self._direct.write(_lines(self._by_adapter.of(adapter), figures))
        if outcome.output_tokens:
            self._write_tenant(outcome)

    def _write_tenant(self, outcome: Outcome) -> None:
        active = [t for t in self._tenants.active if tenant_label(t.name) == outcome.tenant]
        figures: list[tuple[str, str, float | None, str]] = [
            ("TenantTokens", "Count", outcome.prompt_tokens + outcome.output_tokens, "c"),
            ("TenantRunningSequences", "Count", sum(tenant.running for tenant in active), "g"),
            ("TenantWaitingSequences", "Count", sum(tenant.waiting for tenant in active), "g"),
        ]
        self._direct.write(_lines(self._by_tenant.of(outcome.tenant), figures))

    def count(self, event: str) -> None:
        self._direct.write(_lines("Adapter:any", [(event, "Count", 1, "c")]))

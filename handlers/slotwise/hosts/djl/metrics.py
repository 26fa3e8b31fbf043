"""Hands each request's figures to DJL, which reads them from the worker's output."""

import os
import re
import sys
from collections.abc import Mapping
from typing import Any

from slotwise.service.metrics import Outcome


def wanted(properties: Mapping[str, Any]) -> bool:
    asked = (os.environ.get("SERVING_PROMETHEUS"), properties.get("log_request_metric"))
    return any(str(value).lower() == "true" for value in asked)


def publish(outcome: Outcome) -> None:
    # DJL keeps one dimension, and its histograms have buckets for seconds but no unit for them.
    adapter = "mixed" if "," in (outcome.adapter or "") else outcome.adapter or "base"
    dimension = "Adapter:" + re.sub(r"[^\w.%-]", "_", adapter)
    figures = [
        ("Requests", "Count", 1, "c"),
        (f"Status{outcome.status}", "Count", 1, "c"),
        (f"Finish{outcome.finish.title().replace('_', '')}", "Count", 1, "c"),
        ("PromptTokens", "Count", outcome.prompt_tokens, "c"),
        ("OutputTokens", "Count", outcome.output_tokens, "c"),
        ("QueueSeconds", "None", outcome.queue_seconds, "h"),
        ("TimeToFirstTokenSeconds", "None", outcome.first_token_seconds, "h"),
        ("RequestSeconds", "None", outcome.total_seconds, "h"),
    ]
    sys.stdout.write(
        "".join(
            f"[METRICS]Slotwise{name}.{unit}:{value:.6f}|#{dimension}|{kind}\n"
            for name, unit, value, kind in figures
            if value is not None
        )
    )
    sys.stdout.flush()

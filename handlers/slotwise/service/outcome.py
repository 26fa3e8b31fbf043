"""How a request ended, for the log, the metrics and model.py's `on_finish`."""

import time
from dataclasses import dataclass

from slotwise.common.context import Usage
from slotwise.common.errors import CLOSED, RequestError
from slotwise.common.logs import label
from slotwise.service.exchange import Exchange
from slotwise.settings.tenants import BASE_TENANT, UNKNOWN_TENANT
from slotwise.wire.headers import trace_context


@dataclass(frozen=True, slots=True)
class Outcome:
    """Its names are safe in a log line. Those in `usage` are as they were given."""

    usage: Usage
    id: str
    adapter: str | None
    adapter_version: str | None
    alias: str | None
    tenant: str
    status: int
    finish: str
    prompt_tokens: int  # also of a prompt that the engine never began
    output_tokens: int
    queue_seconds: float | None
    first_token_seconds: float | None
    total_seconds: float
    error: str | None
    prompt: str | None
    adapter_is_gone: bool
    operation: str | None  # None if the request was not read as a job
    trace_context: dict[str, str] | None


def tenant_label(name: str) -> str:
    return name if name in (BASE_TENANT, UNKNOWN_TENANT) else label(name)


def outcome_of(exchange: Exchange, error: RequestError | None, with_prompt: bool) -> Outcome:
    outputs, arrived = exchange.outputs, exchange.arrived
    begun = [run for run in exchange.runs if run.first_token_at]
    finish = "none"
    if error:
        finish = {408: "timeout", CLOSED: "abort"}.get(error.status, "error")
    elif outputs and outputs[0].finished:
        finish = outputs[0].finished.reason.value
    prompts = {run.output.prompt.index: run.output.prompt for run in reversed(begun)}.values()
    usage = Usage(
        id=exchange.id,
        tenant=exchange.tenant,
        adapter=",".join(exchange.lease.names) or None,
        status=error.status if error else 200,
        prompt_tokens=sum(prompt.length for prompt in prompts),
        cached_tokens=sum(prompt.cached_tokens for prompt in prompts),
        output_tokens=sum(len(output.ids) for output in outputs),
        adapter_version=exchange.lease.version,
        alias=exchange.lease.alias,
    )
    return Outcome(
        usage=usage,
        id=label(usage.id),
        adapter=exchange.lease.label,
        adapter_version=exchange.lease.version_label,
        alias=label(usage.alias) if usage.alias else None,
        tenant=tenant_label(usage.tenant or UNKNOWN_TENANT),
        status=usage.status,
        finish=finish,
        prompt_tokens=sum({out.prompt.index: out.prompt.length for out in outputs}.values()),
        output_tokens=usage.output_tokens,
        queue_seconds=min((run.scheduled_at - arrived for run in begun), default=None),
        first_token_seconds=min((run.first_token_at - arrived for run in begun), default=None),
        total_seconds=time.monotonic() - arrived,
        error=error.logged if error else None,
        prompt=outputs[0].prompt_text if with_prompt and outputs else None,
        adapter_is_gone=exchange.lease.has_gone,
        operation=exchange.operation,
        trace_context=trace_context(exchange.raw.headers),
    )

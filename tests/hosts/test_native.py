"""The native host's routes, called without a server."""

import asyncio
import json

import pytest

from slotwise.common.errors import RequestError
from tests.support.client import lmi
from tests.support.local import until


async def test_the_native_host_lets_go_of_a_reply_that_is_never_read(local, monkeypatch):
    from slotwise.hosts.asgi import invoke

    monkeypatch.setattr(invoke, "IDLE_SECONDS", 0.2)
    inbox, budget = asyncio.Queue(), invoke.Budget(10)
    inbox.put_nowait({"type": "http.request", "body": json.dumps(lmi("hi")).encode()})
    scope = {"headers": [], "query_string": b""}
    async with local() as service:
        route = invoke.Invoke(service.service, None, budget)
        stuck = asyncio.create_task(route(scope, inbox.get, lambda _: asyncio.Event().wait()))
        await until(lambda: budget.held)
        with pytest.raises(RequestError, match="too many bytes"):
            await route(scope, inbox.get, None)
        await asyncio.wait([stuck])
    assert stuck.cancelled() and budget.held == 0

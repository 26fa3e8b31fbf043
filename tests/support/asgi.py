"""Calls the native host's routes without a server, as a client that may be slow or may leave."""

import asyncio
import functools
import json

import httpx

from slotwise.hosts.asgi.routes import create_app
from tests.support.client import Answer

_app_of = functools.lru_cache(maxsize=1)(create_app)


class Call:
    """One request. Its client reads nothing of the reply while `reading` is clear."""

    def __init__(self, local, body=b"", headers=None, path="/invocations", method="POST"):
        path, _, query = path.partition("?")
        pairs = [(name.lower().encode(), value.encode()) for name, value in (headers or {}).items()]
        scope = {"type": "http", "method": method, "path": path, "query_string": query.encode()}
        self.reading, self._inbox, self._sent = asyncio.Event(), asyncio.Queue(), []
        self.reading.set()
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self._inbox.put_nowait({"type": "http.request", "body": data})
        app = _app_of(local.service)
        self.task = asyncio.create_task(
            app({**scope, "headers": pairs}, self._inbox.get, self._send)
        )

    async def _send(self, message):
        self._sent.append(message)
        await self.reading.wait()

    @property
    def status(self):
        return self._sent[0]["status"] if self._sent else None

    @property
    def was_cut_off(self):
        last = self._sent[-1]
        return self.task.done() and ("body" not in last or last.get("more_body", False))

    def unread(self):
        self.reading.clear()
        return self

    def leave(self):
        self._inbox.put_nowait({"type": "http.disconnect"})
        self.reading.set()

    async def answer(self):
        self.reading.set()
        await self.task
        start, *parts = self._sent
        data = b"".join(part["body"] for part in parts)
        return Answer(httpx.Response(start["status"], headers=start["headers"], content=data))


async def call(local, *arguments, **options):
    return await Call(local, *arguments, **options).answer()


async def get(local, path, headers=None):
    return await call(local, b"", headers, path, "GET")


def held(local):
    """Name whatever is still counted or held. It is empty once every request has ended."""
    service = local.service
    counts = {name: budget.total for name, budget in service.pending.budgets.items()}
    counts.update(lobby=service.lobby.requests.total, lobby_bytes=service.lobby.bytes.total)
    counts.update(exchanges=len(service.exchanges), engine=len(local.engine.running))
    counts.update(
        slots=len(service.scheduler.places), tenants=len(service.scheduler.tenants.active)
    )
    lanes = [*service._pool._by_size, *service._intake.hooks._lanes.values()]
    counts["lanes"] = sum(map(len, lanes))
    for name, entry in local.adapters.entries.items():
        counts[f"adapter {name}"] = entry.holds or entry.running or entry.waiting
    return {name: count for name, count in counts.items() if count}

"""The service in this process and without HTTP, on the scripted engine unless told otherwise."""

import asyncio
import contextlib
import json
import os
import uuid
from unittest import mock

import httpx

from slotwise import app, engines
from slotwise.adapters.copies import Copies
from slotwise.engines.download import fetch_model
from slotwise.protocol.dialect import RawRequest
from slotwise.service.buffer import ReplyBuffer
from slotwise.settings import load
from tests.support.client import Answer
from tests.support.scripted import ScriptedEngine


class Local:
    def __init__(self, service):
        self.service, self.adapters = service, service.adapters

    @property
    def engine(self):
        return self.service.supervisor.engine

    def start(self, body, headers=None, route=None):
        """Submit a request. Returns its buffer, and a future for its answer."""
        done = asyncio.get_running_loop().create_future()

        def notify(buffer):
            if buffer.done:
                data = buffer.error_body if buffer.error else buffer.take(1 << 30)[0]
                status = buffer.error.status if buffer.error else 200
                done.set_result(
                    Answer(httpx.Response(status, headers=buffer.headers, content=data))
                )

        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        buffer = ReplyBuffer(notify)
        lowered = {name.lower(): value for name, value in (headers or {}).items()}
        self.service.submit(RawRequest(lowered, data, route), buffer)
        return buffer, done

    def metric(self, name, **labels):
        return self.service.recorder.registry.get_sample_value(name, labels)

    async def ask(self, body, headers=None, route=None):
        return await self.start(body, headers, route)[1]

    async def begun(self, body, headers=None):
        """Submit a stream and wait for its first bytes. Returns the future for its answer."""
        buffer, done = self.start(body, headers)
        await until(lambda: buffer.written or buffer.done)
        return done


async def until(probe):
    for _ in range(5000):
        if probe():
            return
        await asyncio.sleep(0.002)
    raise AssertionError("it never became true")


@contextlib.asynccontextmanager
async def serving_for_real(model_dir):
    """Serve on the engine that the model directory names."""
    engine = await engines.load(fetch_model(load.for_native_host(model_dir, {})))
    async with serving(model_dir, engine) as local:
        yield local


@contextlib.asynccontextmanager
async def serving(model_dir, engine=None, lasting=None):
    settings = load.for_native_host(model_dir, {})
    engine = engine or ScriptedEngine(settings.model)
    unused, load_engine = [engine], engines.load

    async def load_or_revive(settings):
        if isinstance(engine, ScriptedEngine):
            return engine.revived()
        return unused.pop() if unused else await load_engine(settings)

    with (
        mock.patch("slotwise.engines.load", load_or_revive),
        mock.patch("slotwise.app.gc"),
    ):
        service = await app.start(settings, Copies(os.getpid(), uuid.uuid4().hex), lasting=lasting)
    try:
        yield Local(service)
    finally:
        await service.close()

"""Puts the parts together inside vLLM's own server, in the three steps at which vLLM calls."""

import os
from typing import Any

from slotwise import app
from slotwise.adapters.copies import Copies
from slotwise.common.errors import LoadError
from slotwise.engines.download import fetch_model
from slotwise.engines.vllm import engine, server
from slotwise.hosts.vllm.gateway import Gateway, Hosted
from slotwise.protocol.engine import Engine
from slotwise.settings import load
from slotwise.settings.model import Settings


def configure(flags: Any) -> None:
    """Read the settings, and change vLLM's parsed flags before it starts its engine."""
    given = server.given_flags(flags)
    settings = load.for_vllm_server(given, os.environ)
    app.prepare_process(settings)
    settings = fetch_model(settings)
    if not settings.pools and (task := server.pooling_task(flags, settings)):
        settings = load.for_vllm_server({**given, "task": task}, os.environ)
        settings = fetch_model(settings)
    server.apply(flags, settings)
    flags.slotwise = Hosted(settings)


def attach(application: Any) -> None:
    hosted = getattr(application.state.args, "slotwise", None)
    if hosted is None:
        raise LoadError("VLLM_PLUGINS=slotwise needs a server that has an engine")
    # The first middleware is the innermost, so the operator's own see every request before it.
    application.add_middleware(Gateway, hosted=hosted)


async def start(llm: Any, state: Any, flags: Any) -> None:
    hosted: Hosted = flags.slotwise
    if hosted.service:
        return  # vLLM's own routes are being pointed at a new engine
    tasks, unused = await llm.get_supported_tasks(), [llm]

    async def load_engine(settings: Settings) -> Engine:
        if unused:
            return await engine.adopt(settings, unused.pop())
        started = await engine.start(settings, server.engine_arguments(flags))
        await server.point_routes_at(started.llm, state, flags, tasks)
        return started

    settings = hosted.settings.changed(system_fingerprint=server.fingerprint(state))
    service = await app.start(settings, Copies(os.getpid()), load_engine=load_engine)
    serves_text = "generate" in tasks or hosted.settings.pools
    hosted.open(service, serves_text, stop=lambda: server.stop(state))

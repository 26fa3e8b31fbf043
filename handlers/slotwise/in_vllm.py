"""Puts the parts together inside vLLM's own server, in the three steps at which vLLM calls."""

import os
from typing import Any

from slotwise import app
from slotwise.adapters.copies import Copies
from slotwise.common.errors import LoadError
from slotwise.engines.download import fetch_model
from slotwise.engines.vllm import engine, server
from slotwise.hosts.vllm.gateway import Hosted
from slotwise.protocol.engine import Engine
from slotwise.settings import load, vllm_flags
from slotwise.settings.model import Settings


def configure(flags: Any) -> None:
    """Read the settings, and change vLLM's parsed flags before it starts its engine."""
    given = server.given_flags(flags)
    settings = load.for_vllm_server(given, os.environ)
    if server.has_lora_resolvers():
        raise LoadError(f"VLLM_PLUGINS: {vllm_flags.NO_RESOLVERS}")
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
    hosted.attach(application)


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

    serves_text = "generate" in tasks or hosted.settings.pools
    if hosted.settings.peft_folder and not serves_text:
        raise LoadError(
            "the model is an adapter, which vLLM's own routes would not apply; "
            "merge it into its base first"
        )
    settings = hosted.settings.changed(system_fingerprint=server.fingerprint(state))
    service = await app.start(settings, Copies(os.getpid()), load_engine=load_engine)
    hosted.open(service, serves_text, stop=lambda: server.stop(state))

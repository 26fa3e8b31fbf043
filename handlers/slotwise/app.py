"""Puts the parts together. Every host starts its service here."""

import asyncio
import atexit
import dataclasses
import functools
import gc
import os
import sys
import time
from collections.abc import Awaitable, Callable

from slotwise import engines
from slotwise.adapters import startup
from slotwise.adapters.copies import Copies
from slotwise.adapters.lasting import LastingChanges
from slotwise.adapters.registry import Registry
from slotwise.admission.generation_config import checked_defaults
from slotwise.common.logs import log
from slotwise.common.processes import Reaper
from slotwise.dialects.registry import DialectRegistry
from slotwise.engines.base import is_generation_key
from slotwise.engines.download import fetch_model
from slotwise.protocol.engine import Engine, EngineInfo
from slotwise.service.service import Service
from slotwise.service.supervised import SupervisedEngine
from slotwise.service.supervisor import Supervisor
from slotwise.settings.findings import masked
from slotwise.settings.model import OUTPUT_FORMATS, Settings
from slotwise.usercode.discovery import check_roles, discover
from slotwise.usercode.loader import CodeLoader

NO_CALLS_HOME = {
    "OPT_OUT_TRACKING": "true",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


_SHORTEST_FREEZE_SECONDS = 5.0
_SHORTEST_START_SECONDS = 480.0  # as long as SageMaker gives a container by default


def _keep_beating(reaper: Reaper, supervisor: Supervisor) -> None:
    reaper.beat(supervisor.is_restarting)
    asyncio.get_running_loop().call_later(0.5, _keep_beating, reaper, supervisor)


def prepare_process(settings: Settings) -> None:
    """Set the environment and the import path that every node of an engine needs."""
    for name, value in NO_CALLS_HOME.items():
        os.environ.setdefault(name, value)
    if settings.hf_token:
        os.environ["HF_TOKEN"] = settings.hf_token.get_secret_value()
    # As in DJL, model.py may import a module beside it. option.logits_processors may name one too.
    if str(settings.model_dir) not in sys.path:
        sys.path.append(str(settings.model_dir))


def _as_served(info: EngineInfo, settings: Settings) -> EngineInfo:
    options = info.options
    if settings.fair_scheduling:  # the scheduler then orders sequences, whatever the engine can do
        options = {**options, "priority": None}
    defaults = checked_defaults(info, settings, is_generation_key)
    return dataclasses.replace(info, options=options, generation_config=defaults)


async def start(
    settings: Settings,
    files: Copies,
    is_restarted: bool = False,
    load_engine: Callable[[Settings], Awaitable[Engine]] | None = None,
    lasting: LastingChanges | None = None,
) -> Service:
    """Load the model, on the event loop that will serve it.

    `is_restarted` means that the host starts another process if this one ends, as DJL does.
    `load_engine` is for a host that has an engine of its own, and `lasting` for one that keeps
    live changes to adapters.
    """
    began = time.monotonic()
    prepare_process(settings)
    # The tokenizer's own thread pool only spins when it is given one text at a time.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    # At the default threshold, importing an engine or decoding one body of many lists starts
    # several full garbage collections.
    gc.set_threshold(50_000)

    # Before the engine, so that a mistake in model.py costs seconds, not minutes.
    named = settings.output_formatter
    functions = discover(settings.model_dir, None if named in OUTPUT_FORMATS else named)
    check_roles(functions, settings)

    model = masked("model_id", settings.model)
    log.info("loading %s on the %s engine, in %s mode", model, settings.engine, settings.mode)
    frozen_after = 0.0
    if is_restarted and settings.stall_timeout:
        frozen_after = max(settings.stall_timeout, _SHORTEST_FREEZE_SECONDS)
    reaper = Reaper(frozen_after) if frozen_after or settings.engine != "torch" else None
    if load_engine is None:
        settings = await asyncio.to_thread(fetch_model, settings, files.owner)
    loading_began = time.monotonic()
    load = functools.partial(load_engine or engines.load, settings)
    first = await load()
    start_timeout = max(_SHORTEST_START_SECONDS, 4 * (time.monotonic() - loading_began))
    supervisor = Supervisor(first, load, settings.stall_timeout, start_timeout)
    try:
        engine = SupervisedEngine(supervisor, _as_served(first.info, settings))
        dialects = DialectRegistry(settings, engine.info)
        loader = CodeLoader(settings, engine, dialects, lambda: list(adapters.entries))
        adapters: Registry = Registry(settings, engine, files, loader)
        code = loader.build(functions)
        await loader.announce_load(functions)
        await startup.fill(adapters, settings, files, lasting)
        service = Service(settings, engine, dialects, adapters, code)
        await service.start()
    except BaseException:
        await supervisor.close()
        raise
    if reaper:
        _keep_beating(reaper, supervisor)
    # Without this, each full collection walks torch's millions of objects and stalls every stream.
    gc.collect()
    gc.freeze()
    atexit.register(gc.unfreeze)  # or native libraries report their objects as leaked
    # While a thread reads a large body, the event loop waits this long for the GIL after each
    # system call, and the torch engine after each operation.
    sys.setswitchinterval(0.0002)
    log.info("ready in %.1f s", time.monotonic() - began)
    return service

"""What Slotwise needs of vLLM's own server, when it runs there as a plugin."""

import argparse
import dataclasses
import os
from collections.abc import Callable
from typing import Any

import vllm
from vllm.engine.arg_utils import AsyncEngineArgs

from slotwise.common.errors import LoadError
from slotwise.common.types import Json
from slotwise.settings.model import Settings


def before_the_engine(configure: Callable[[argparse.Namespace], None]) -> None:
    """A monkeypatch: the plugin interface offers no step between the flags and the engine."""
    # Endpoint plugins came in 0.26, and the modules of the server that are used here in 0.29.
    if vllm.__version_tuple__[:2] < (0, 29):
        raise LoadError(f"VLLM_PLUGINS=slotwise needs vLLM 0.29 or later, not {vllm.__version__}")
    usual = AsyncEngineArgs.from_cli_args.__func__

    def from_cli_args(cls: Any, args: argparse.Namespace) -> Any:
        is_a_servers = hasattr(args, "lora_modules")
        if is_a_servers and not hasattr(args, "slotwise"):
            args.slotwise = None
            try:
                configure(args)
            except LoadError as error:
                raise SystemExit(f"Slotwise cannot start:\n{error}") from None
        return usual(cls, args)

    AsyncEngineArgs.from_cli_args = classmethod(from_cli_args)


def given_flags(flags: argparse.Namespace) -> Json:
    """Return those that differ from vLLM's defaults."""
    # The module that defines it has moved between releases, but the command always imports it.
    from vllm.entrypoints.cli.serve import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    defaults = vars(make_arg_parser(FlexibleArgumentParser()).parse_args([]))
    given = {
        name: value
        for name, value in vars(flags).items()
        if name in defaults and repr(value) != repr(defaults[name])
    }
    for name in ("reasoning_parser", "reasoning_parser_plugin"):
        if value := getattr(flags.structured_outputs_config, name):
            given.setdefault(name, value)
    of_engine = {field.name for field in dataclasses.fields(AsyncEngineArgs)}
    return {**given, "engine_flags": of_engine & given.keys()}


def has_lora_resolvers() -> bool:
    """With one, vLLM's own routes load whichever adapter a request names."""
    from vllm.lora.resolver import LoRAResolverRegistry

    return bool(LoRAResolverRegistry.get_supported_resolvers())


def pooling_task(flags: argparse.Namespace, settings: Settings) -> str | None:
    """Return the value of option.task for a model that vLLM would run as a pooling one."""
    config = dataclasses.replace(
        engine_arguments(flags), model=settings.model
    ).create_model_config()
    if config.runner_type != "pooling":
        return None
    names = " ".join(config.architectures)
    if config.convert_type != "classify" and "ForSequenceClassification" not in names:
        return "text-embedding"
    return "rerank" if config.hf_config.num_labels == 1 else "classify"


def apply(flags: argparse.Namespace, settings: Settings) -> None:
    """Give vLLM the engine arguments that Slotwise would have started it with."""
    from slotwise.engines.vllm import arguments, engine

    ours = arguments.parsed(settings)
    if not settings.max_num_seqs:
        del ours["max_num_seqs"]  # vLLM chooses by the device
    vars(flags).update(ours)
    flags.lora_modules = None  # Slotwise loads them, after vetting
    if settings.api_key and settings.admin_key and (flags.api_key or os.getenv("VLLM_API_KEY")):
        # vLLM's own check comes first under /v1. Slotwise's then says which key a route needs.
        keys = (settings.api_key, *settings.other_api_keys, settings.admin_key)
        flags.api_key = [key.get_secret_value() for key in keys]
    # Otherwise the launcher ends the server while the supervisor is starting another engine.
    os.environ["VLLM_KEEP_ALIVE_ON_ENGINE_DEATH"] = "1"
    engine.prepare_process(settings, engine_arguments(flags))


def engine_arguments(flags: argparse.Namespace) -> Any:
    return AsyncEngineArgs.from_cli_args(flags)


async def point_routes_at(llm: Any, state: Any, flags: argparse.Namespace, tasks: Any) -> None:
    from vllm.entrypoints.launchers.api_server.app_state import init_app_state

    await init_app_state(llm, state, flags, tasks)


def fingerprint(state: Any) -> str | None:
    """Return the system_fingerprint of vLLM's own replies. A pooling model has none."""
    return getattr(getattr(state, "openai_serving_completion", None), "system_fingerprint", None)


def stop(state: Any) -> None:
    """Accept no more connections, and end the server once those that are open have closed."""
    state.server.should_exit = True

"""Turns settings into vLLM's engine arguments, by way of its own command-line parser."""

import argparse
import json
import os
import re
from pathlib import Path
from typing import Any, NoReturn

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser

from slotwise.common.errors import LoadError
from slotwise.common.logs import log
from slotwise.engines.base import parallel_degree
from slotwise.engines.vllm import compat, lmcache, lora, pooling
from slotwise.settings.findings import masked
from slotwise.settings.model import Settings


class _Parser(FlexibleArgumentParser):  # type: ignore[misc]
    def error(self, message: str) -> NoReturn:
        named = re.sub(
            r"argument --([\w-]+)\S*", lambda m: f"option.{m[1]}".replace("-", "_"), message
        )
        raise LoadError(f"vLLM refuses {masked('', named)}")


def _worker_extension(settings: Settings) -> dict[str, Any]:
    """Slotwise's extension includes the operator's."""
    # Ray's other machines may not have Slotwise, so they could not import it.
    on_ray = settings.engine_args.get("distributed_executor_backend") == "ray"
    takes_callers_numbers = settings.enable_lora or settings.engine_flag("enable_prompt_embeds")
    if on_ray or not (takes_callers_numbers or current_platform.is_cpu()):
        return {}
    users = settings.engine_args.get("worker_extension_cls", "")
    os.environ[compat.USERS_EXTENSION_VARIABLE] = users
    return {"worker_extension_cls": compat.WORKER_EXTENSION}


def _core_plugin(settings: Settings) -> dict[str, Any]:
    """vLLM takes only one, and the operator's comes first."""
    if "reasoning_parser_plugin" in str(settings.engine_args):
        return {}
    return {"reasoning_parser_plugin": Path(__file__).with_name("grammar_backends.py")}


def _values(settings: Settings) -> dict[str, Any]:
    values: dict[str, Any] = {
        "model": settings.model,
        "revision": settings.revision,
        "trust_remote_code": settings.trust_remote_code,
        "dtype": settings.dtype,
        "tensor_parallel_size": parallel_degree(settings),
        "pipeline_parallel_size": settings.pipeline_parallel_degree,
        "max_num_seqs": settings.batch_size,
        "served_model_name": json.dumps(settings.served_names),
        "generation_config": settings.generation_config,
        "interleave_mm_strings": True,  # or a message's pictures move to its start
        "reasoning_parser": settings.reasoning_parser if settings.enable_reasoning else None,
    }
    if settings.fair_scheduling:  # so that it honours a sequence's queue_position
        values["scheduling_policy"] = "priority"
    return {
        **values,
        **settings.engine_args,
        **(pooling.arguments(settings) if settings.pools else {}),
        **lmcache.prepare(settings, values["tensor_parallel_size"]),
        **(lora.arguments(settings) if settings.enable_lora else {}),
        **_worker_extension(settings),
        **_core_plugin(settings),
    }


def _words(action: argparse.Action, value: str) -> list[str]:
    flag = next(spelling for spelling in action.option_strings if spelling.startswith("--"))
    if action.nargs == 0:
        if value.lower() not in ("true", "false"):
            raise LoadError(f"option.{action.dest} must be true or false")
        off = [spelling for spelling in action.option_strings if spelling == f"--no-{flag[2:]}"]
        return [flag] if value.lower() == "true" else off
    if action.nargs in ("+", "*") and not value.startswith("{"):
        items = json.loads(value) if value.startswith("[") else value.replace(",", " ").split()
        return [flag, *(item if isinstance(item, str) else json.dumps(item) for item in items)]
    return [flag, value]


def _shard_adapters_if_needed(arguments: Any, settings: Settings) -> None:
    """These releases gather an adapter's ranks from every device even when each holds them all."""
    faulty = compat.version() in ((0, 23), (0, 24))
    if not (faulty and arguments.enable_lora and arguments.tensor_parallel_size > 1):
        return
    if "fully_sharded_loras" in settings.engine_args and not arguments.fully_sharded_loras:
        raise LoadError(
            "option.fully_sharded_loras=false is refused: with it, vLLM before 0.25 computes "
            "adapters wrongly under tensor parallelism; remove it, or upgrade vLLM"
        )
    arguments.fully_sharded_loras = True


def _parse(settings: Settings) -> tuple[argparse.Namespace, list[str]]:
    """Also name the arguments that the settings decide."""
    parser = AsyncEngineArgs.add_cli_args(_Parser())
    actions = {action.dest: action for action in reversed(parser._actions)}
    words, decided = [], []
    for name, value in _values(settings).items():
        if name not in actions:
            log.warning("option.%s has no effect: this vLLM does not take it as an argument", name)
        elif value is not None:
            words += _words(actions[name], str(value))
            decided.append(name)
    return parser.parse_args(words), decided


def parsed(settings: Settings) -> dict[str, Any]:
    namespace, decided = _parse(settings)
    return {name: getattr(namespace, name) for name in decided}


def engine_arguments(settings: Settings) -> Any:
    arguments = AsyncEngineArgs.from_cli_args(_parse(settings)[0])
    _shard_adapters_if_needed(arguments, settings)
    return arguments

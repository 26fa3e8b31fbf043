"""Embeddings and scores on vLLM. It returns raw vectors, which the service finishes."""

from typing import Any

import vllm

from slotwise.common.errors import LoadError
from slotwise.common.types import Json
from slotwise.engines.sentence_files import read_sentence_files
from slotwise.engines.vllm import compat
from slotwise.protocol.engine import Sequence
from slotwise.settings.model import Settings

_MODES: tuple[list[str], ...] = ([], ["cls"], ["mean"], ["lasttoken"])


def task_of(settings: Settings) -> str:
    return "embed" if settings.task == "embed" else "classify"


def arguments(settings: Settings) -> Json:
    modes = read_sentence_files(settings).modes
    if modes not in _MODES and "pooler_config" not in settings.engine_args:
        raise LoadError(
            f"vLLM lacks this model's pooling, {' with '.join(modes)}; use the torch engine"
        )
    return {"runner": "pooling", "convert": task_of(settings)}


async def check_task(settings: Settings, llm: Any) -> None:
    if task_of(settings) not in await llm.get_supported_tasks():
        raise LoadError(f"vLLM cannot use this model to {settings.task}; check option.task")


def pooling_params(sequence: Sequence, task: str) -> Any:
    """Without a task, vLLM would return a vector for each token."""
    extra = compat.pair_arguments(sequence.type_ids) if sequence.type_ids else None
    return vllm.PoolingParams(task=task, use_activation=False, extra_kwargs=extra)

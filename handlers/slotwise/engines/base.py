"""What engines share."""

import asyncio
import inspect
import json
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from slotwise.common.errors import NotFiniteError, RequestError
from slotwise.common.logs import log
from slotwise.common.tensors import Tensor
from slotwise.common.types import Json
from slotwise.protocol.engine import Sink, Step
from slotwise.protocol.events import RankedLogprobs
from slotwise.settings import parallel
from slotwise.settings.model import Settings


class Inbox:
    """Passes one request's steps to its sink, and says when they are over. Use it on the loop."""

    __slots__ = ("_sink", "ended")

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def put(self, item: Step | RequestError) -> None:
        if self.ended.done():
            return
        if isinstance(item, RequestError):
            self.ended.set_exception(item)
        elif self._sink(item) or item.finish or item.yields:
            self.ended.set_result(None)


def end_tokens(tokenizer: Any, *configs: Json) -> frozenset[int]:
    """Gather every id that ends a sequence. A generation config may list several."""
    found = {getattr(tokenizer, "eos_token_id", None)}
    for config in configs:
        listed = config.get("eos_token_id")
        found.update(listed if isinstance(listed, list) else [listed])
    return frozenset(token for token in found if token is not None)


def model_file(settings: Settings, name: str) -> Path | None:
    """Find one of the model's files, in its folder or on the hub."""
    from transformers.utils import cached_file

    try:
        file = cached_file(settings.model, name, revision=settings.revision)
    except OSError:
        return None
    return Path(file) if file else None


def read_generation_config(settings: Settings) -> Json:
    """Return generation_config.json as it was written, or what config.json implies without it."""
    from transformers import AutoConfig, GenerationConfig

    if file := model_file(settings, "generation_config.json"):
        return dict(json.loads(file.read_bytes()))
    config = AutoConfig.from_pretrained(
        settings.model, revision=settings.revision, trust_remote_code=settings.trust_remote_code
    )
    return dict(GenerationConfig.from_model_config(config).to_diff_dict())


def is_generation_key(name: str) -> bool:
    from transformers import GenerationConfig

    return hasattr(GenerationConfig(), name)


def parallel_degree(settings: Settings) -> int:
    """Return the tensor parallel degree. Unset, it is every GPU that the other degrees leave."""
    import torch

    layout, gpus = parallel.layout_of(settings), torch.cuda.device_count()
    if idle := parallel.idle_gpus(layout, gpus):
        log.warning("%s", idle)
    return layout.tensor_degree(gpus)


def to_torch(tensor: Tensor, dtype: Any) -> Any:
    """Cast embeddings to the model's type, in which they may no longer be finite."""
    import torch

    cast = torch.from_numpy(tensor.numpy()).to(dtype)
    if dtype != getattr(torch, tensor.dtype) and not cast.isfinite().all():
        raise RequestError(f"prompt_embeds has values too large for {dtype}", param="prompt_embeds")
    return cast


def accepted(function: Callable[..., Any], **offered: Any) -> Json:
    """Keep the keyword arguments that this version of an engine's function has."""
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in offered.items() if name in parameters}


def check_prompt_logprobs(positions: Iterable[RankedLogprobs | None]) -> None:
    """The logits at one of a prompt's tokens may overflow although those at its last do not."""
    if any(math.isnan(score) for at in positions if at for score, _ in at.values()):
        raise NotFiniteError

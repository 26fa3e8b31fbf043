"""What engines share."""

import asyncio
import inspect
from collections.abc import Callable, Iterable
from typing import Any

from slotwise.core.adapters.files import read_config
from slotwise.core.errors import RequestError
from slotwise.core.tensors import Tensor
from slotwise.core.types import Adapter, Json, Sink, Step
from slotwise.settings.model import Settings

# PEFT's variants whose output is not the base layer's plus B(A(x)).
_NOT_PLAIN_LORA = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "alora_invocation_tokens",
    "layer_replication",
    "arrow_config",
    "target_parameters",
)
_INITS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq")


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
        elif self._sink(item) or item.finish:
            self.ended.set_result(None)


def end_tokens(tokenizer: Any, *configs: Json) -> frozenset[int]:
    """Gather every id that ends a sequence. A generation config may list several."""
    found = {getattr(tokenizer, "eos_token_id", None)}
    for config in configs:
        listed = config.get("eos_token_id")
        found.update(listed if isinstance(listed, list) else [listed])
    return frozenset(token for token in found if token is not None)


def parallel_degree(settings: Settings) -> int:
    """Return the tensor parallel degree. Unset, it is every GPU."""
    import torch

    every = torch.cuda.device_count() // settings.pipeline_parallel_degree
    return settings.tensor_parallel_degree or max(every, 1)


def to_torch(tensor: Tensor, dtype: Any) -> Any:
    """Cast embeddings to the model's type, in which they may no longer be finite."""
    import torch

    cast = torch.from_numpy(tensor.numpy()).to(dtype)
    if dtype != getattr(torch, tensor.dtype) and not cast.isfinite().all():
        raise RequestError(f"prompt_embeds has values too large for {dtype}", param="prompt_embeds")
    return cast


def require_plain_lora(adapter: Adapter, also: Iterable[str] = ()) -> Json:
    """Return the adapter's config, unless it asks for what the engine would leave out."""
    config = read_config(adapter.path)
    for name in (*_NOT_PLAIN_LORA, *also):
        if config.get(name):
            raise ValueError(f"its {name} is not supported")
    init = str(config.get("init_lora_weights"))
    if init.lower().startswith(_INITS_THAT_CHANGE_THE_BASE):
        raise ValueError(f"init_lora_weights={init} changes the base; convert it to a plain LoRA")
    return config


def accepted(function: Callable[..., Any], **offered: Any) -> Json:
    """Keep the keyword arguments that this version of an engine's function has."""
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in offered.items() if name in parameters}

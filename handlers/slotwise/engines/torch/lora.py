"""LoRA for each row of a batch, added to the base layers' outputs by hooks."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from slotwise.adapters.files import LORA_KEY, read_config, read_tensors
from slotwise.adapters.targeting import scalings
from slotwise.common.tensors import Tensor
from slotwise.engines.torch import packing
from slotwise.engines.torch.transfer import upload
from slotwise.protocol.engine import Adapter, LayerSize


@dataclass(slots=True)
class _Delta:
    a: torch.Tensor
    b: torch.Tensor
    scale: float
    of_embedding: bool

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        if self.of_embedding:
            low = functional.embedding(inputs, self.a.T)
        else:
            low = functional.linear(inputs.to(self.a.dtype), self.a)
        return functional.linear(low, self.b) * self.scale


Weights = dict[torch.nn.Module, _Delta]


class _Selection(NamedTuple):
    rows: int
    groups: list[tuple[Weights, torch.Tensor | None]]  # each with its rows, or None for all


_NOTHING = _Selection(0, [])


def _size(module: Any) -> LayerSize | None:
    for inputs, outputs in (("in_features", "out_features"), ("nx", "nf")):  # Linear, Conv1D
        if hasattr(module, inputs):
            return LayerSize(getattr(module, inputs), getattr(module, outputs))
    if isinstance(module, torch.nn.Embedding):
        return LayerSize(module.num_embeddings, module.embedding_dim)
    return None


class Lora:
    """`sizes`, `weight` and `read` may run on any thread. The rest runs between steps."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._modules = dict(model.named_modules())
        if model.base_model is model:  # an adapter may have been trained with a head on the model
            prefix = model.base_model_prefix
            self._modules.update({f"{prefix}.{name}": part for name, part in model.named_modules()})
        self.loaded: dict[int, Weights] = {}
        self._hooked: set[torch.nn.Module] = set()
        self._head = model.get_output_embeddings()
        self._for_body = self._for_head = _NOTHING

    def sizes(self, layers: Collection[str]) -> dict[str, LayerSize]:
        sizes = {layer: _size(self._modules.get(layer)) for layer in layers}
        return {layer: size for layer, size in sizes.items() if size}

    def weight(self, name: str) -> Tensor | None:
        layer, _, parameter = name.rpartition(".")
        weight = getattr(self._modules.get(layer), parameter, None)
        if not isinstance(weight, torch.Tensor) or not weight.is_floating_point():
            return None
        if weight.is_mkldnn:
            weight = packing.dense_weight(self._modules[layer])
        return Tensor(weight.cpu().float().numpy(), "float32")

    def read(self, adapter: Adapter) -> Weights:
        """Read a vetted adapter, and put its weights beside the layers that they change."""
        pairs: dict[str, dict[str, torch.Tensor]] = {}
        for key, tensor in read_tensors(adapter.path).items():
            if match := LORA_KEY.fullmatch(key):
                pairs.setdefault(match[1], {})[match[3]] = torch.tensor(tensor.numpy())
        found = scalings(read_config(adapter.path), pairs)
        return dict(self._delta(name, pair, found[name].scale) for name, pair in pairs.items())

    def _delta(
        self, name: str, pair: dict[str, torch.Tensor], scale: float
    ) -> tuple[torch.nn.Module, _Delta]:
        module = self._modules[name]
        device = next(module.parameters(), self._model).device
        if device.type == "meta":
            raise ValueError(f"the model's {name} is offloaded, because it does not fit the GPUs")
        a, b = (pair[half].to(device, self._model.dtype) for half in "AB")
        scale *= float(getattr(module, "embed_scale", 1))
        return module, _Delta(a, b, scale, isinstance(module, torch.nn.Embedding))

    def add(self, engine_id: int, weights: Weights) -> None:
        self.loaded[engine_id] = weights
        for module in weights.keys() - self._hooked:
            module.register_forward_hook(self._apply)
            self._hooked.add(module)

    def remove(self, engine_id: int) -> None:
        self.loaded.pop(engine_id, None)
        self._for_body = self._for_head = _NOTHING

    def select(self, engine_ids: Sequence[int | None], counts: Sequence[int] = ()) -> None:
        """Name each sequence's adapter for the next forward pass.

        `counts` are for `Model.decode`, where a sequence has a row for each of its new tokens,
        but only one at the head.
        """
        self._for_body = self._for_head = self._selection(engine_ids)
        if sum(counts) > len(engine_ids):
            pairs = zip(engine_ids, counts, strict=True)
            self._for_body = self._selection([each for each, n in pairs for _ in range(n)])

    def _selection(self, engine_ids: Sequence[int | None]) -> _Selection:
        rows: dict[int, list[int]] = {}
        for row, engine_id in enumerate(engine_ids):
            if engine_id is not None:
                rows.setdefault(engine_id, []).append(row)
        total, device = len(engine_ids), self._model.device
        groups = [
            (self.loaded[engine_id], None if len(own) == total else upload(own, device))
            for engine_id, own in rows.items()
        ]
        return _Selection(total, groups)

    def _apply(self, module: torch.nn.Module, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        selection = self._for_head if module is self._head else self._for_body
        for weights, rows in selection.groups:
            if delta := weights.get(module):
                # Across GPUs, accelerate moves a layer's input only inside its forward.
                given = inputs[0].to(delta.a.device)
                if rows is None:
                    output = output + delta(given).to(output)
                    continue
                if output.shape[0] != selection.rows:
                    raise RuntimeError("a layer with an adapter does not keep the batch's rows")
                added = delta(given[rows.to(given.device)]).to(output)
                output = output.index_add(0, rows.to(output.device), added)
        return output

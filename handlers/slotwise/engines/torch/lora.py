"""LoRA for each row of a batch, added to the base layers' outputs by hooks."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from safetensors.torch import load_file
from torch.nn import functional

from slotwise.core.adapters.files import LORA_KEY, weights_file
from slotwise.core.types import Adapter, Json
from slotwise.engines.base import require_plain_lora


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


def _scale(config: Json, name: str, rank: int) -> float:
    patterns = config.get("alpha_pattern") or {}
    matches = (alpha for key, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", name))
    alpha = next(matches, config["lora_alpha"])
    return float(alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))


def _features(module: Any) -> tuple[int, int] | None:
    for inputs, outputs in (("in_features", "out_features"), ("nx", "nf")):  # Linear, Conv1D
        if hasattr(module, inputs):
            return getattr(module, inputs), getattr(module, outputs)
    is_embedding = isinstance(module, torch.nn.Embedding)
    return (module.num_embeddings, module.embedding_dim) if is_embedding else None


class Lora:
    """`read` may run on any thread; the rest runs between the engine's steps."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._modules = dict(model.named_modules())
        self.loaded: dict[int, Weights] = {}
        self._hooked: set[torch.nn.Module] = set()
        self._groups: list[tuple[Weights, torch.Tensor | None]] = []
        self._rows = 0

    def read(self, adapter: Adapter) -> Weights:
        config = require_plain_lora(adapter, also=("lora_bias", "trainable_token_indices"))
        file = weights_file(adapter.path)
        if file.suffix == ".bin":
            tensors = torch.load(file, map_location="cpu", weights_only=True)
        else:
            tensors = load_file(file)
        pairs: dict[str, dict[str, torch.Tensor]] = {}
        for key, tensor in tensors.items():
            if match := LORA_KEY.fullmatch(key):
                pairs.setdefault(match[1], {})[match[3]] = tensor
            elif not self._repeats_the_base(key, tensor):
                raise ValueError(f"its {key} replaces a base weight, which a mixed batch cannot do")
        if not pairs:
            raise ValueError("none of its tensors is a LoRA weight")
        return dict(self._delta(config, name, pair) for name, pair in pairs.items())

    def _repeats_the_base(self, key: str, tensor: torch.Tensor) -> bool:
        """PEFT saves a targeted embedding along with its LoRA, changed or not."""
        name = key.removeprefix("base_model.model.").replace(".base_layer", "")
        owner, _, attribute = name.rpartition(".")
        base = getattr(self._modules.get(owner), attribute, None)
        if not isinstance(base, torch.Tensor) or base.shape != tensor.shape:
            return False
        return torch.allclose(base.to_dense().cpu().float(), tensor.float(), rtol=1e-2, atol=1e-4)

    def _delta(
        self, config: Json, name: str, pair: dict[str, torch.Tensor]
    ) -> tuple[torch.nn.Module, _Delta]:
        module = self._modules.get(name)
        features = _features(module)
        if module is None or features is None:
            raise ValueError(f"its {name} is not a linear or embedding layer of the model")
        if re.search(r"\.experts\.", name):
            raise ValueError(f"its {name} is an expert, where a batch's rows cannot be told apart")
        a, b = pair["A"], pair["B"]
        if a.dim() != 2 or b.dim() != 2 or (a.shape[1], b.shape[0]) != features:
            raise ValueError(
                f"its {name} has the shapes {list(a.shape)} and {list(b.shape)}, "
                f"but the model's maps {features[0]} to {features[1]} features"
            )
        device = next(module.parameters(), self._model).device
        a, b = (weight.to(device, self._model.dtype, copy=True) for weight in (a, b))
        scale = _scale(config, name, a.shape[0]) * float(getattr(module, "embed_scale", 1))
        return module, _Delta(a, b, scale, isinstance(module, torch.nn.Embedding))

    def add(self, engine_id: int, weights: Weights) -> None:
        self.loaded[engine_id] = weights
        for module in weights.keys() - self._hooked:
            module.register_forward_hook(self._apply)
            self._hooked.add(module)

    def remove(self, engine_id: int) -> None:
        self.loaded.pop(engine_id, None)
        self._groups = []

    def select(self, engine_ids: Sequence[int | None]) -> None:
        """Name each row's adapter for the next forward pass."""
        rows: dict[int, list[int]] = {}
        for row, engine_id in enumerate(engine_ids):
            if engine_id is not None:
                rows.setdefault(engine_id, []).append(row)
        self._rows = len(engine_ids)
        self._groups = [
            (self.loaded[engine_id], None if len(own) == self._rows else torch.tensor(own))
            for engine_id, own in rows.items()
        ]

    def _apply(self, module: torch.nn.Module, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        for weights, rows in self._groups:
            if delta := weights.get(module):
                if rows is None:
                    output = output + delta(inputs[0]).to(output.dtype)
                    continue
                if output.shape[0] != self._rows:
                    raise RuntimeError("a layer with an adapter does not keep the batch's rows")
                rows = rows.to(output.device)
                output = output.index_add(0, rows, delta(inputs[0][rows]).to(output.dtype))
        return output

"""From a transformer's hidden states to an embedding: the pooling, and the layers after it."""

from collections import abc
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

from slotwise.common.errors import LoadError, describe
from slotwise.engines.sentence import schemas
from slotwise.engines.sentence.files import Layer, unsupported

# Those that have no weights, act on each value alone, and do not depend on training mode.
_ACTIVATIONS = "Identity Tanh ReLU LeakyReLU GELU SiLU Mish ELU Sigmoid Softplus".split()


def _pool_one_way(mode: schemas.Mode, states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    rows = torch.arange(len(states), device=states.device)
    positions = torch.arange(1, states.shape[1] + 1, device=states.device)
    if mode == "cls":
        return states[rows, mask.argmax(1)]
    if mode == "lasttoken":
        return states[rows, (mask * positions).argmax(1)]
    if mode == "max":
        return states.masked_fill(mask[..., None] == 0, float("-inf")).amax(1)
    weights = (mask * positions if mode == "weightedmean" else mask).to(states.dtype)
    total = torch.bmm(weights[:, None], states)[:, 0]
    count = weights.sum(1, keepdim=True)
    return total / (count.sqrt() if mode == "mean_sqrt_len_tokens" else count)


def pool(
    modes: abc.Sequence[schemas.Mode], states: torch.Tensor, mask: torch.Tensor
) -> torch.Tensor:
    """Reduce each row's states to one vector, over the tokens where `mask` is 1.

    Any padding must be on the right.
    """
    return torch.cat([_pool_one_way(mode, states, mask) for mode in modes], 1)


class _Dense(nn.Module):
    """Its attributes have the names that the saved weights have."""

    def __init__(self, config: schemas.DenseConfig, folder: str) -> None:
        super().__init__()
        activation = schemas.torch_class(config.activation_function)
        if activation is None or activation not in _ACTIVATIONS:
            what = f"the activation_function {config.activation_function}"
            raise unsupported(f"{folder}/config.json", what)
        sizes = config.in_features, config.out_features
        self.linear = nn.Linear(*sizes, bias=config.bias)
        self.activation: nn.Module = getattr(nn, activation)()
        self.residual: nn.Module | None = None
        if config.use_residual:
            self.residual = nn.Identity() if sizes[0] == sizes[1] else nn.Linear(*sizes, bias=False)

    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = self.activation(self.linear(vectors))
        if self.residual is not None:
            output = output + self.residual(vectors)
        return output


class _Normalize(nn.Module):
    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        return nn.functional.normalize(vectors, dim=-1)


def read_weights(file: Path) -> dict[str, torch.Tensor]:
    if file.suffix == ".safetensors":
        return dict(load_file(file))
    return dict(torch.load(file, "cpu", weights_only=True))


def _build(layer: Layer) -> nn.Module:
    module: nn.Module
    if isinstance(layer.config, schemas.DenseConfig):
        module = _Dense(layer.config, layer.folder)
    elif isinstance(layer.config, schemas.LayerNormConfig):
        module = nn.Sequential()
        module.add_module("norm", nn.LayerNorm(layer.config.dimension))
    else:
        return _Normalize()
    assert layer.weights
    try:
        module.load_state_dict(read_weights(layer.weights))
    except Exception as error:
        reason = " ".join(describe(error).split())
        raise LoadError(
            f"the weights in the model's {layer.folder} do not load: {reason}"
        ) from None
    return module


def load_layers(layers: abc.Sequence[Layer]) -> nn.Sequential:
    return nn.Sequential(*map(_build, layers)).eval().requires_grad_(False)

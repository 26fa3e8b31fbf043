"""On a CPU, lays out the linear layers' weights once for oneDNN.

torch otherwise rearranges each weight on every call, which for the few rows of a decoding step
takes longer than the multiplication. Each call of oneDNN has a fixed cost too, so layers that read
the same input are multiplied together.
"""

import functools
import platform
from typing import Any

import torch

_USUAL_ROWS = 16
_READ_ONE_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


class _Product:
    """One multiplication for one or more layers. The first that is called does it for all."""

    def __init__(self, layers: list[Any], usual_rows: int) -> None:
        weights = [layer.weight.detach() for layer in layers]
        weight = torch.cat(weights) if weights[1:] else weights[0]  # `cat` would copy a large head
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight, usual_rows)
        self.sizes = [len(layer.weight) for layer in layers]
        has_bias = layers[0].bias is not None
        self._bias = torch.cat([layer.bias.detach() for layer in layers]) if has_bias else None
        self._inputs: torch.Tensor | None = None
        self._unread: dict[int, torch.Tensor] = {}

    def whole(self, inputs: torch.Tensor) -> Any:
        return torch.ops.mkldnn._linear_pointwise(inputs, self.weight, self._bias, "none", [], "")

    def part(self, index: int, inputs: torch.Tensor) -> torch.Tensor:
        if inputs is not self._inputs or index not in self._unread:
            self._unread = dict(enumerate(self.whole(inputs).split_with_sizes(self.sizes, -1)))
        output = self._unread.pop(index)
        self._inputs = inputs if self._unread else None
        return output.contiguous()


def _is_plain(module: Any) -> bool:
    is_linear = type(module) is torch.nn.Linear
    return is_linear and module.weight.dtype == torch.float32 and not module.weight.is_mkldnn


def _pack_together(layers: list[Any], usual_rows: int) -> None:
    product = _Product(layers, usual_rows)
    for index, layer in enumerate(layers):
        del layer.weight
        # Code that computes with this weight fails, and the model's probe then unpacks it.
        layer.weight, layer.packed_as = product.weight, (product, index)
        layer.forward = functools.partial(product.part, index) if layers[1:] else product.whole


def pack(model: Any, parts: list[Any], usual_rows: int = _USUAL_ROWS) -> bool:
    """Pack the layers in these parts of the model, and return whether anything changed."""
    usable = hasattr(torch.ops.mkldnn, "_linear_pointwise") and platform.machine() == "x86_64"
    if not usable or model.device.type != "cpu" or model.dtype != torch.float32:
        return False
    for module in (module for part in parts for module in part.modules()):
        if _is_plain(module):
            _pack_together([module], usual_rows)
        for names in _READ_ONE_INPUT:
            layers: list[Any] = [getattr(module, name, None) for name in names]
            if not all(map(_is_plain, layers)):
                continue
            if len({(layer.in_features, layer.bias is None) for layer in layers}) == 1:
                _pack_together(layers, usual_rows)
    return True


def dense_weight(layer: Any) -> torch.Tensor:
    """Return a packed layer's own weight as it was."""
    product, index = layer.packed_as
    weight: torch.Tensor = product.weight.to_dense().split(product.sizes)[index]
    return weight


def unpack(model: Any) -> None:
    for layer in model.modules():
        if hasattr(layer, "packed_as"):
            layer.weight = dense_weight(layer).clone()
            del layer.forward, layer.packed_as

"""On a CPU, lays out the linear layers' weights once for oneDNN.

torch otherwise rearranges each weight on every call, which for the few rows of a decoding step
takes longer than the multiplication.
"""

import functools
import platform
from typing import Any

import torch

_USUAL_ROWS = 16


def _forward(layer: Any, inputs: torch.Tensor) -> Any:
    return torch.ops.mkldnn._linear_pointwise(inputs, layer.weight, layer.bias, "none", [], "")


def _layers(model: Any) -> list[Any]:
    return [module for module in model.modules() if type(module) is torch.nn.Linear]


def pack(model: Any, parts: list[Any], usual_rows: int = _USUAL_ROWS) -> bool:
    """Pack the layers in these parts of the model, and return whether anything changed."""
    usable = hasattr(torch.ops.mkldnn, "_linear_pointwise") and platform.machine() == "x86_64"
    if not usable or model.device.type != "cpu" or model.dtype != torch.float32:
        return False
    for layer in dict.fromkeys(layer for part in parts for layer in _layers(part)):
        if layer.weight.dtype == torch.float32:
            packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), usual_rows)
            del layer.weight
            layer.weight, layer.forward = packed, functools.partial(_forward, layer)
    return True


def unpack(model: Any) -> None:
    for layer in _layers(model):
        if layer.weight.is_mkldnn:
            layer.weight = layer.weight.to_dense()
            del layer.forward

"""Checks for what a request carries besides text: embeddings and additional information."""

import io
from typing import Any

import numpy as np

from slotwise.common import tensors, torch_file
from slotwise.common.checks import INT64_MAX, INT64_MIN, mapping, wrong
from slotwise.common.errors import RequestError
from slotwise.common.tensors import Tensor
from slotwise.common.types import Json
from slotwise.protocol.engine import EngineInfo

_NAME = "prompt_embeds"
_FLOATS = ("float16", "bfloat16", "float32")
# vLLM hands these keys of extra_args to its cache connectors, which trust them.
_RESERVED = ("kv_transfer_params", "ec_transfer_params")


def _refuse(problem: str) -> RequestError:
    return RequestError(f"{_NAME} {problem}", param=_NAME)


def _check_shape(shape: tuple[int, ...], info: EngineInfo) -> None:
    if len(shape) == 3 and shape[0] == 1:
        shape = shape[1:]
    if len(shape) != 2 or not shape[0]:
        raise _refuse(f"must have the shape [tokens, {info.hidden_size}], got {list(shape)}")
    if shape[1] != info.hidden_size:
        raise _refuse(f"is {shape[1]} wide, but the model's hidden size is {info.hidden_size}")
    if shape[0] >= info.context_length:
        raise _refuse(f"is {shape[0]} tokens long; the context holds {info.context_length}")


def read_embeds(value: Any, info: EngineInfo) -> Tensor:
    if tensors.is_wire_tensor(value):
        _check_shape(tensors.wire_shape(_NAME, value), info)
        tensor = tensors.from_wire(_NAME, value)
    elif isinstance(value, str):
        raw = tensors.decode_base64(_NAME, value)
        try:
            tensor = torch_file.load(io.BytesIO(raw), 2 * len(raw), most_script_bytes=4096)
        except ValueError as error:
            raise _refuse(f"cannot be read: {error}") from None
        if not isinstance(tensor, Tensor):
            raise _refuse("must hold one tensor")
        _check_shape(tensor.shape, info)
    else:
        raise wrong(_NAME, "an object with data, shape and dtype, or base64 of torch.save", value)
    if tensor.dtype not in _FLOATS:
        raise _refuse(f"must be one of {', '.join(_FLOATS)}, got {tensor.dtype}")
    if not tensor.is_finite():
        raise _refuse("holds NaN or infinity")
    rows = tensor.array.reshape(-1, info.hidden_size)
    return Tensor(np.require(rows, requirements=["C", "W"]), tensor.dtype)


def _decoded(name: str, value: Any) -> Any:
    if tensors.is_wire_tensor(value):
        tensor = tensors.from_wire(name, value)
        if not tensor.is_finite():
            raise RequestError(f"{name} holds NaN or infinity", param=name)
        return tensor.numpy()
    if isinstance(value, dict):
        return {key: _decoded(f"{name}.{key}", item) for key, item in value.items()}
    if isinstance(value, list):
        return [_decoded(name, item) for item in value]
    if isinstance(value, int) and not INT64_MIN <= value <= INT64_MAX:
        raise wrong(name, "within 64 bits", value)
    if value is not None and not isinstance(value, str | int | float):
        raise wrong(name, "made of JSON values and tensors", value)
    return value


def read_information(name: str, value: Any) -> tuple[Json, Json]:
    """Return the map as it was sent, and the same map with its tensors as numpy arrays."""
    sent = mapping(name, value)
    for key in _RESERVED:
        if key in sent:
            raise RequestError(f"{name}.{key} is not the caller's to set", param=name)
    return sent, {key: _decoded(f"{name}.{key}", item) for key, item in sent.items()}

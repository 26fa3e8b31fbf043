"""Reads what a request carries besides text: embeddings and additional information."""

import io
import math
from typing import Any

import numpy as np

from slotwise.common import torch_file
from slotwise.common.checks import INT64_MAX, INT64_MIN, mapping, wrong
from slotwise.common.encoding import from_base64
from slotwise.common.errors import RequestError, show
from slotwise.common.tensors import STORAGE, Tensor
from slotwise.common.types import Json

_MOST_DIMENSIONS = 8


def decode_base64(name: str, text: object) -> bytearray:
    if not isinstance(text, str):
        raise RequestError(f"{name} must be base64 text, got {show(text)}", param=name)
    try:
        return from_base64(text)
    except ValueError:
        raise RequestError(f"{name} is not valid base64", param=name) from None


def is_wire_tensor(value: object) -> bool:
    return isinstance(value, dict) and value.keys() == {"data", "shape", "dtype"}


def wire_shape(name: str, value: dict[str, Any]) -> tuple[int, ...]:
    shape = value["shape"]
    if (
        not isinstance(shape, list)
        or len(shape) > _MOST_DIMENSIONS
        or not all(type(size) is int and 0 < size < 2**31 for size in shape)
    ):
        raise RequestError(f"{name}.shape must be a list of positive integers", param=name)
    return tuple(shape)


def from_wire(name: str, value: dict[str, Any]) -> Tensor:
    """Read {"data": base64 of row-major little-endian bytes, "shape": [...], "dtype": ...}."""
    shape, dtype = wire_shape(name, value), value["dtype"]
    if not isinstance(dtype, str) or dtype not in STORAGE:
        raise RequestError(
            f"{name}.dtype must be one of {', '.join(STORAGE)}, got {show(dtype)}", param=name
        )
    raw = decode_base64(f"{name}.data", value["data"])
    expected = math.prod(shape) * np.dtype(STORAGE[dtype]).itemsize
    if len(raw) != expected:
        raise RequestError(
            f"{name}.data holds {len(raw)} bytes, but {dtype} of shape {list(shape)} "
            f"takes {expected}",
            param=name,
        )
    return Tensor(np.frombuffer(raw, STORAGE[dtype]).reshape(shape), dtype)


def read_embeds(name: str, value: Any) -> Tensor:
    if is_wire_tensor(value):
        return from_wire(name, value)
    if not isinstance(value, str):
        raise wrong(name, "an object with data, shape and dtype, or base64 of torch.save", value)
    raw = decode_base64(name, value)
    try:
        tensor = torch_file.load(io.BytesIO(raw), 2 * len(raw), most_script_bytes=4096)
    except ValueError as error:
        raise RequestError(f"{name} cannot be read: {error}", param=name) from None
    if not isinstance(tensor, Tensor):
        raise RequestError(f"{name} must hold one tensor", param=name)
    return tensor


def _decoded(path: tuple[str, ...], value: Any) -> Any:
    """`path` is joined only for an error or a tensor, since a key may be very long."""
    if is_wire_tensor(value):
        name = _name(path)
        tensor = from_wire(name, value)
        if not tensor.is_finite():
            raise RequestError(f"{name} holds NaN or infinity", param=name)
        return tensor.numpy()
    if isinstance(value, dict):
        return {key: _decoded((*path, key), item) for key, item in value.items()}
    if isinstance(value, list):
        return [_decoded(path, item) for item in value]
    if isinstance(value, int) and not INT64_MIN <= value <= INT64_MAX:
        raise wrong(_name(path), "within 64 bits", value)
    if value is not None and not isinstance(value, str | int | float):
        raise wrong(_name(path), "made of JSON values and tensors", value)
    return value


def _name(path: tuple[str, ...]) -> str:
    return ".".join(key[:64] for key in path)


def read_information(name: str, value: Any) -> tuple[Json, Json]:
    """Return the map as it was sent, and the same map with its tensors as numpy arrays."""
    sent = mapping(name, value)
    return sent, {key: _decoded((name, key), item) for key, item in sent.items()}

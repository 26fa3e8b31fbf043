"""Tensors that arrive in requests and adapter files, read without torch."""

import binascii
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slotwise.common.errors import RequestError, show

# numpy has no bfloat16, so its bits travel as unsigned integers.
STORAGE = {
    "float16": "<f2",
    "bfloat16": "<u2",
    "float32": "<f4",
    "float64": "<f8",
    "int32": "<i4",
    "int64": "<i8",
}
_EXPONENT_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80}
_MOST_DIMENSIONS = 8
_BASE64_SLICE = 1 << 20


@dataclass(frozen=True, slots=True, eq=False)
class Tensor:
    array: NDArray[Any]
    dtype: str

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    def numpy(self) -> NDArray[Any]:
        """Return the values; bfloat16 is widened to float32."""
        if self.dtype == "bfloat16":
            widened: NDArray[Any] = self.array.astype("<u4") << 16
            return widened.view("<f4")
        return self.array

    def is_finite(self) -> bool:
        if mask := _EXPONENT_BITS.get(self.dtype):
            return not ((self.array.view("<u2") & mask) == mask).any()
        return bool(np.isfinite(self.array).all())


def decode_base64(name: str, text: object) -> bytearray:
    if not isinstance(text, str):
        raise RequestError(f"{name} must be base64 text, got {show(text)}", param=name)
    if "\n" in text:
        text = "".join(text.split())
    raw = bytearray()
    try:
        # In slices, because one long call would hold the interpreter and stall every stream.
        for start in range(0, len(text), _BASE64_SLICE):
            raw += binascii.a2b_base64(text[start : start + _BASE64_SLICE])
    except ValueError:
        raise RequestError(f"{name} is not valid base64", param=name) from None
    if len(raw) != (len(text) - text[-2:].count("=")) * 3 // 4:  # binascii skips foreign characters
        raise RequestError(f"{name} is not valid base64", param=name)
    return raw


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

"""Tensors that arrive in requests and adapter files, read without torch."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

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

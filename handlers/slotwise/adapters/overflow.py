"""Refuses LoRA weights that are so large that the model's numbers could overflow.

The measure is a layer's gain: the size of what the adapter adds to its output, for inputs of size
1. A model's own layers have gains near 1, and a trained adapter's are smaller still. Whether a
smaller gain overflows depends on the prompt, so an engine must still watch for NaN.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from slotwise.adapters.checkpoint import is_embedding
from slotwise.adapters.files import BadAdapterError
from slotwise.adapters.targeting import is_stacked
from slotwise.common.tensors import Tensor

# The largest number, and the largest gain. A model multiplies layers' outputs with each other, so
# float16's gain is the square root. The other dtypes also leave room to square a product of three.
_FLOAT16_LIMITS = 65504.0, 256.0
_WIDER_LIMITS = 3e38, 1e6


def _largest(values: NDArray[Any]) -> float:
    return max(float(values.max(initial=0)), -float(values.min(initial=0)))


def _longest_row(left: NDArray[Any], right: NDArray[Any]) -> float:
    """Return the largest norm of a row of left @ right, without building that product."""
    left, right = left.astype("f8"), right.astype("f8")
    squares = np.einsum("ij,ij->i", left @ (right @ right.T), left)
    return float(np.sqrt(squares.max(initial=0)))


def _gain(layer: str, a: NDArray[Any], b: NDArray[Any]) -> float:
    if is_stacked(layer) or a.ndim != 2 or b.ndim != 2 or len(a) != b.shape[1]:
        return _largest(a) * _largest(b)  # which rows belong together is not known
    if is_embedding(layer):  # a token takes one column of A
        return _longest_row(a.T, b.T) / float(np.sqrt(len(b)))
    return _longest_row(b, a)


def check_size(layer: str, a: Tensor, b: Tensor, scale: float, dtype: str) -> None:
    largest_number, largest_gain = _FLOAT16_LIMITS if dtype == "float16" else _WIDER_LIMITS
    a_values, b_values = a.numpy(), b.numpy()
    # vLLM multiplies B by the scale when it loads it.
    largest = max(_largest(a_values), _largest(b_values) * max(abs(scale), 1))
    if largest > largest_number:
        problem = f"has weights of {largest:.3g}"
    elif (gain := abs(scale) * _gain(layer, a_values, b_values)) > largest_gain:
        problem = f"multiplies its input by {gain:.3g}"
    else:
        return
    raise BadAdapterError(
        f"its {layer} {problem} at a scale of {scale:.3g}, which could overflow {dtype}; "
        "check its lora_alpha, and whether its training diverged"
    )

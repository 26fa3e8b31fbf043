"""Moves small values to and from the model's device, without needless waits for a GPU."""

from typing import Any

import torch


def upload(values: Any, device: torch.device, dtype: torch.dtype = torch.long) -> torch.Tensor:
    """`torch.tensor(values, device=...)` would first wait for all the work that a GPU has."""
    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=True)


def download(*columns: torch.Tensor) -> list[list[float]]:
    """Return these side by side, with one wait. float32 holds any token id exactly."""
    return torch.column_stack([column.float() for column in columns]).tolist()

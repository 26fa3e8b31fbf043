"""One key-value cache for all running rows, left-padded so that every row ends at one column.

Invariants:

- Row i has its `lengths[i]` tokens in the columns just before `end`, and zeros before them.
- `start` is the first column that any row uses.
- A decode step is `prepare`, the model's forward pass, and `advance`.
"""

from typing import Any

import torch
from transformers.cache_utils import Cache, DynamicLayer

_SPARE_COLUMNS = 64


class _Layer(DynamicLayer):  # type: ignore[misc]
    """Writes each step's column in place, where transformers' own layer copies all of them."""

    def __init__(self, batch: "BatchCache") -> None:
        super().__init__()
        self._batch = batch
        self.buffers: list[torch.Tensor] = []  # keys and values: rows, heads, columns, features
        self.is_initialized = True

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        rows, start, end = len(self._batch.lengths), self._batch.start, self._batch.end
        for buffer, new in zip(self.buffers, (keys, values), strict=True):
            buffer[:rows, :, end : end + 1] = new
        return tuple(buffer[:rows, :, start : end + 1] for buffer in self.buffers)

    def get_seq_length(self, *_: Any) -> int:
        return self._batch.end - self._batch.start


class BatchCache:
    """Every layer keeps every column. A sliding window is then only a mask, which the model builds
    from distances between columns, and those are the same with or without padding on the left."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.lengths: list[int] = []
        self.start = self.end = 0
        self._layers: list[_Layer] = []
        self._row_room = self._column_room = 0
        self.cache: Any = None

    def _reshape(self, rows: int, width: int) -> None:
        """Move to buffers that hold `rows` by `width`, with a little to spare."""
        used, old = len(self.lengths), self.end - self.start
        self._row_room, self._column_room = rows, width + _SPARE_COLUMNS
        for layer in self._layers:
            for index, buffer in enumerate(layer.buffers):
                # Zeros, because NaN left in padding would survive the mask.
                new = buffer.new_zeros(rows, buffer.shape[1], self._column_room, buffer.shape[3])
                new[:used, :, width - old : width] = buffer[:used, :, self.start : self.end]
                layer.buffers[index] = new
        self.start, self.end = width - old, width

    def join(self, alone: Any) -> None:
        """Add a row from the cache in which its prompt was prefilled."""
        states = [(layer.keys, layer.values) for layer in alone.layers]
        row, length = len(self.lengths), states[0][0].shape[2]
        if not self._layers:
            self._layers = [_Layer(self) for _ in states]
            for layer, pair in zip(self._layers, states, strict=True):
                layer.buffers = [state[:0, :, :0] for state in pair]
            self.cache = Cache(layers=self._layers)
        if row == self._row_room or length > self.end:
            self._reshape(row + 1 + row // 4, max(length, self.end - self.start))
        first = self.end - length
        for layer, pair in zip(self._layers, states, strict=True):
            for buffer, state in zip(layer.buffers, pair, strict=True):
                buffer[row, :, :first] = 0
                buffer[row, :, first : self.end] = state[0]
        self.lengths.append(length)
        self.start = min(self.start, first)

    def drop(self, row: int) -> None:
        """Remove a row. The last one takes its place, and columns of padding alone fall away."""
        last = len(self.lengths) - 1
        if not last:
            return self.clear()
        if row != last:
            for layer in self._layers:
                for buffer in layer.buffers:
                    buffer[row, :, : self.end] = buffer[last, :, : self.end]
        self.lengths[row] = self.lengths[last]
        self.lengths.pop()
        self.start = self.end - max(self.lengths)

    def prepare(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """Make room for one more column, and return the step's mask and positions."""
        width = self.end - self.start
        if self.end == self._column_room:
            self._reshape(len(self.lengths), width)
        positions = torch.tensor(self.lengths, device=device)[:, None]
        return torch.arange(width + 1, device=device) >= width - positions, positions

    def advance(self) -> None:
        self.end += 1
        self.lengths = [length + 1 for length in self.lengths]

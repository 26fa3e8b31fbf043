"""The key-value cache's tensors, and the view of them that the model gets for one forward pass.

A layer's keys lie in one tensor of slots, heads and features, and `blocks.py` says which slots are
whose. For attention, rows of like length are copied out together, aligned at their last token.
Every layer keeps every token, so a sliding window is only a mask, which the model builds from
distances between columns.

In a decoding step, each token of a short prompt is a row of its own. Those rows are one group,
which has a single copy of their keys.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakTensorKeyDictionary
from transformers.cache_utils import Cache, DynamicLayer

from slotwise.engines.torch.blocks import BLOCK, Blocks, Table
from slotwise.engines.torch.transfer import upload


@dataclass(slots=True)
class _Group:
    rows: slice
    slots: torch.Tensor  # rows by columns, with slot 0 before a shorter row's first token
    # Attention keeps its part of each of the model's masks here, for the layers that follow.
    masks: WeakTensorKeyDictionary = field(default_factory=WeakTensorKeyDictionary)


def _split(lengths: Sequence[int], most_padding: float, most_tokens: int) -> Iterator[slice]:
    """Cut rows, longest first, into groups of bounded padding and bounded size.

    The size needs its own bound because a prefix is stored once but copied for each row.
    """
    first = padding = 0
    for row, length in enumerate(lengths):
        padding += lengths[first] - length
        is_large = row > first and (row + 1 - first) * lengths[first] > most_tokens
        if padding > most_padding or is_large:
            yield slice(first, row)
            first, padding = row, 0
    yield slice(first, len(lengths))


def _slots(tables: Sequence[Table], ends: Sequence[int], device: torch.device) -> torch.Tensor:
    slots = np.zeros((len(tables), ends[0]), np.int64)
    for line, table, end in zip(slots, tables, ends, strict=True):
        line[-end:] = table.slots[:end]
    return upload(slots, device)


class Ragged:
    """Stands for keys and values of several groups. Only `attention.py` can read it."""

    def __init__(self, layer: "_Layer", groups: list[_Group]) -> None:
        self._layer, self._groups = layer, groups

    def groups(self) -> Iterator[tuple[_Group, torch.Tensor, torch.Tensor]]:
        for group in self._groups:
            yield group, *self._layer.read(group.slots)


class _Layer(DynamicLayer):  # type: ignore[misc]
    def __init__(self, owner: "PagedCache") -> None:
        super().__init__()
        self._owner = owner
        self._buffers: list[torch.Tensor] = []  # keys and values
        self.is_initialized = True

    def _grow(self, states: Sequence[torch.Tensor]) -> None:
        """Memory is taken as it is needed, and not given back."""
        blocks = self._owner.blocks
        size = blocks.slots + blocks.slots // 4
        if blocks.slots <= blocks.planned_slots:  # else a lone row has overdrawn the budget
            size = min(size, blocks.planned_slots)
        old = self._buffers or [new.new_zeros(BLOCK, new.shape[1], new.shape[3]) for new in states]
        grown = [buffer.new_empty(size, *buffer.shape[1:]) for buffer in old]
        for target, source in zip(grown, old, strict=True):
            target[: len(source)] = source
        self._buffers = grown

    def read(self, slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        index = slots.view(-1).to(self._buffers[0].device)
        keys, values = (
            buffer.index_select(0, index).view(*slots.shape, *buffer.shape[1:]).transpose(1, 2)
            for buffer in self._buffers
        )
        return keys, values

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        owner = self._owner
        if not self._buffers or len(self._buffers[0]) < owner.blocks.slots:
            owner.failed_to_grow = True  # it stays so if the next line runs out of memory
            self._grow((keys, values))
            owner.failed_to_grow = False
        written = owner.written.to(keys.device)
        for buffer, new in zip(self._buffers, (keys, values), strict=True):
            buffer.index_copy_(0, written, new.transpose(1, 2).flatten(0, 1))
        if len(owner.groups[0].slots) == len(keys):
            return self.read(owner.groups[0].slots)
        ragged = Ragged(self, owner.groups)
        return ragged, ragged

    def get_seq_length(self, *_: Any) -> int:
        return self._owner.past


class PagedCache:
    def __init__(self, blocks: Blocks, layers: int, most_padding: float) -> None:
        """With no limit to the padding there is one group, which any attention code can read."""
        self.blocks, self._layers, self._most_padding = blocks, layers, most_padding
        self.clear()
        # These describe the forward pass that was prepared last.
        self.written = torch.zeros(0, dtype=torch.long)
        self.groups: list[_Group] = []
        self.past = 0

    def clear(self) -> None:
        """Give all memory back, as is needed after `failed_to_grow`. No row may hold a block."""
        self.blocks.clear()
        self.for_model = Cache(layers=[_Layer(self) for _ in range(self._layers)])
        self.failed_to_grow = False

    def can_attend(self, lengths: Sequence[int]) -> bool:
        """Say whether the copy that attention gets of such rows stays within the budget."""
        is_split = self._most_padding < math.inf
        return is_split or len(lengths) * max(lengths) <= self.blocks.planned_slots

    def prepare(
        self, tables: Sequence[Table], counts: Sequence[int], device: torch.device
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Plan a pass in which every new token is a row. Return the mask and the positions.

        The tables that get one token come first, and the longest of those is the very first.
        """
        ends = [table.length + count for table, count in zip(tables, counts, strict=True)]
        singles = counts.count(1)
        groups = [slice(0, singles)] if singles else []
        if singles and self._most_padding < math.inf:
            groups = list(_split(ends[:singles], self._most_padding, self.blocks.planned_slots))
        self.groups = [_Group(rows, _slots(tables[rows], ends[rows], device)) for rows in groups]
        written, lengths = [group.slots[:, -1] for group in self.groups], ends[:singles]
        for table, end in zip(tables[singles:], ends[singles:], strict=True):
            first, slots = len(lengths), _slots([table], [end], device)
            lengths += range(table.length + 1, end + 1)
            self.groups.append(_Group(slice(first, len(lengths)), slots))
            written.append(slots[0, table.length :])
        self.written, self.past = torch.cat(written), max(ends) - 1
        column = upload(lengths, device)[:, None]
        mask = torch.arange(max(ends), device=device) >= max(ends) - column
        return mask.long(), column - 1

    def prepare_alone(
        self, table: Table, count: int, device: torch.device
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Plan a pass with one row of `count` tokens. Return the mask and the positions."""
        self.past, end = table.length, table.length + count
        slots = _slots([table], [end], device)
        self.groups, self.written = [_Group(slice(0, 1), slots)], slots[0, self.past :]
        return torch.ones_like(slots), torch.arange(self.past, end, device=device)[None]

"""Who holds which blocks of the key-value cache, and which prefixes they hold. No tensors here.

A block is used by one or more rows, or idle (unused, but still holding a known prefix), or free.

Invariants:

- Only a full block has a key, and only a block with a key is shared. So none is written twice.
- A key covers the block's tokens, all those before it, and the root of its row.
- Block 0 belongs to nobody. Its zeros stand in for the tokens that a shorter row lacks.
"""

import hashlib
import itertools
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

BLOCK = 16  # tokens


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK)


def next_key(before: bytes, tokens: Sequence[int]) -> bytes:
    return hashlib.sha256(before + np.array(tokens, np.int64).tobytes()).digest()


@dataclass(slots=True)
class Table:
    """One row's blocks."""

    blocks: list[int] = field(default_factory=list)
    # The place in the cache of each token that the blocks have room for.
    slots: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    length: int = 0  # the tokens that have been computed
    published: int = 0  # the leading blocks that other rows may already find


class Blocks:
    def __init__(self, most_tokens: int, kept_tokens: int) -> None:
        """Rows may use `most_tokens`. Idle blocks stay while there are under `kept_tokens`."""
        self._most, self._kept = blocks_for(most_tokens), blocks_for(kept_tokens)
        self.clear()

    def clear(self) -> None:
        """Forget every block. No row may hold one."""
        self._users = [0]  # by block
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # the longest idle first
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def slots(self) -> int:
        """Return the size that the cache's tensors need."""
        return len(self._users) * BLOCK

    @property
    def planned_slots(self) -> int:
        return (self._most + 1) * BLOCK

    @property
    def room(self) -> int:
        """Return how many more blocks rows may use. A row that runs alone may overdraw it."""
        return self._most - (len(self._users) - 1 - len(self._free) - len(self._idle))

    def find(self, keys: Sequence[bytes]) -> list[int]:
        """Return the blocks of the longest known prefix."""
        known = itertools.takewhile(self._by_key.__contains__, keys)
        return [self._by_key[key] for key in known]

    def cost(self, found: list[int], tokens: int) -> int:
        """Return the room that a new row would take."""
        return blocks_for(tokens) - sum(1 for block in found if self._users[block])

    def open(self, found: list[int], tokens: int) -> Table:
        """Give a row the prefix that was just found, and blocks for the rest of its tokens."""
        table = Table(length=len(found) * BLOCK, published=len(found))
        self._hold(table, found)
        self.extend(table, tokens)
        return table

    def extend(self, table: Table, tokens: int) -> None:
        if missing := blocks_for(tokens) - len(table.blocks):
            self._hold(table, [self._take() for _ in range(missing)])

    def publish(self, table: Table, keys: Sequence[bytes]) -> None:
        """Let later rows find the blocks that this one has filled."""
        filled = min(table.length // BLOCK, len(keys))
        for index in range(table.published, filled):
            if keys[index] not in self._by_key:
                self._by_key[keys[index]] = table.blocks[index]
                self._keys[table.blocks[index]] = keys[index]
        table.published = filled

    def close(self, table: Table) -> None:
        # Backwards, so that the end of a prefix is evicted before its start.
        for block in reversed(table.blocks):
            self._users[block] -= 1
            if self._users[block]:
                continue
            if block in self._keys:
                self._idle[block] = None
            else:
                self._free.append(block)
        table.blocks = []

    def _hold(self, table: Table, blocks: list[int]) -> None:
        for block in blocks:
            self._users[block] += 1
            self._idle.pop(block, None)
        table.blocks += blocks
        slots = np.array(blocks, np.int64)[:, None] * BLOCK + np.arange(BLOCK)
        table.slots = np.concatenate([table.slots, slots.ravel()])

    def _take(self) -> int:
        if self._free:
            return self._free.pop()
        if self._idle and len(self._users) > self._kept:
            block, _ = self._idle.popitem(last=False)
            del self._by_key[self._keys.pop(block)]
            return block
        self._users.append(0)
        return len(self._users) - 1

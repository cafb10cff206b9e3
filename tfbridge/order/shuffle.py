"""The two shuffles: tf.data's buffer, and a uniform permutation."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np

from tfbridge import native
from tfbridge.order.random import epoch_pair
from tfbridge.order.refs import (
    COLUMNS,
    ROW,
    Block,
    BlockReader,
    Blocks,
    Computed,
    Integers,
    Refs,
    blanks_like,
    concatenate,
)

_BLOCK = 8192
_ONES = np.ones(_BLOCK, np.int64)
_HELD_BLOCK = 64  # a block keeps its records' objects until the last of them is read
_BOOKKEEPING_BYTES = 128  # what a buffered record costs beyond its own bytes


class _Slots:
    """The references in a shuffle buffer. It grows as needed, since sizes are often huge."""

    def __init__(self) -> None:
        self._kept = Refs(np.empty((0, COLUMNS), np.int64))

    def put(self, slots: Integers, refs: Refs, needed: int) -> None:
        if needed > len(self._kept):
            room = Refs(np.empty((needed - len(self._kept) + needed // 2, COLUMNS), np.int64))
            self._kept = concatenate([self._kept, room])
        kept = self._kept
        kept.table.view(ROW).put(slots, refs.table.view(ROW))
        for name, values in refs.carried.items():
            if name not in kept.carried:
                kept.carried[name] = blanks_like(values, len(kept))
            kept.carried[name][slots] = values

    def take(self, slots: Integers) -> Refs:
        refs = self._kept.gather(slots)
        for values in self._kept.carried.values():
            if isinstance(values, native.Records) or values.dtype.hasobject:
                values[slots] = None
        return refs

    @property
    def drain_size(self) -> int:
        return _BLOCK if self._kept.held is None else _HELD_BLOCK


def buffered(
    blocks: Iterable[Block],
    capacity: int,
    seed: int,
    epoch: int,
    watch: Callable[[float], None],
    *,
    in_bytes: bool,
) -> Blocks:
    """tf.data's `shuffle(capacity, seed)`; with `in_bytes`, `capacity` bounds the records' size."""
    buffer = native.ShuffleBuffer(min(capacity, 2**62), *epoch_pair(seed, epoch))
    kept = _Slots()
    reader = BlockReader(blocks)
    while count := min(reader.at_hand(), _BLOCK):
        refs = concatenate(reader.read(count))
        slots = buffer.push(refs.size + _BOOKKEEPING_BYTES if in_bytes else _ONES[:count])
        kept.put(slots, refs, buffer.slots)
        # One large record can push out many small ones.
        drawn = buffer.draw(buffer.slots if in_bytes else count, False)
        watch(1.0 if len(drawn) else buffer.weight / capacity)
        yield kept.take(drawn)
    while len(slots := buffer.draw(kept.drain_size, True)):
        watch(min(buffer.weight / capacity, 1.0))
        yield kept.take(slots)


def shuffled_range(count: int, seed: int, epoch: int) -> Integers:
    """The order in which `tf.data.Dataset.list_files(seed=seed)` gives `count` files."""
    buffer = native.ShuffleBuffer(count, *epoch_pair(seed, epoch))
    buffer.push(np.ones(count, np.int64))
    return buffer.draw(count, True)


def permuted(block: Block, seed: int, epoch: int) -> Computed:
    """A uniform permutation of a block, computed by position."""
    key, total = epoch_pair(seed, epoch), len(block)
    return Computed(lambda positions: block.gather(native.permute(positions, total, *key)), total)

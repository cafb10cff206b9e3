"""The two shuffles: tf.data's buffer, and a uniform permutation."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np

from tfbridge import native
from tfbridge.order.random import epoch_pair
from tfbridge.order.refs import (
    COLUMNS,
    Block,
    BlockReader,
    Blocks,
    Computed,
    Integers,
    Refs,
    blanks_like,
    concatenate,
)

_BLOCK = 16384
_ONES = np.ones(_BLOCK, np.int64)
# A block keeps what its records carry until the last of them is read.
_HELD_BLOCK, _DRAINED_BYTES = 64, 4 << 20
BOOKKEEPING_BYTES = 128  # what a buffered record costs beyond its own bytes


class _Slots:
    """The references in a shuffle buffer. It grows as needed, since sizes are often huge."""

    def __init__(self) -> None:
        self._kept = Refs(np.empty((0, COLUMNS), np.int64))

    def put(self, slots: Integers, refs: Refs, needed: int) -> None:
        if needed > len(self._kept):
            room = Refs(np.empty((needed - len(self._kept) + needed // 2, COLUMNS), np.int64))
            self._kept = concatenate([self._kept, room])
        kept = self._kept
        native.scatter([refs.table], slots, [kept.table], len(kept))
        for name, values in refs.carried.items():
            if name not in kept.carried:
                kept.carried[name] = blanks_like(values, len(kept))
            kept.carried[name][slots] = values

    def take(self, slots: Integers) -> Refs:
        refs = Refs(self._kept.table.take(slots, axis=0))
        for name, values in self._kept.carried.items():
            is_native = isinstance(values, native.Records)
            refs.carried[name] = values.pop(slots) if is_native else values.take(slots)
            if not is_native and values.dtype.hasobject:
                values[slots] = None
        return refs

    def drain_size(self, latest: Refs) -> int:
        if self._kept.held is not None:
            return _HELD_BLOCK
        size = int(latest.size.max(initial=0)) if self._kept.carried else 0
        return min(_DRAINED_BYTES // (size + 1) + 1, _BLOCK)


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
        slots = buffer.push(refs.size + BOOKKEEPING_BYTES if in_bytes else _ONES[:count])
        kept.put(slots, refs, buffer.slots)
        # One large record can push out many small ones.
        drawn = buffer.draw(buffer.slots if in_bytes else count, False)
        watch(1.0 if len(drawn) else buffer.weight / capacity)
        del refs
        yield kept.take(drawn)
    most = 1
    while len(slots := buffer.draw(most, True)):
        watch(min(buffer.weight / capacity, 1.0))
        most = kept.drain_size(refs := kept.take(slots))
        yield refs


def shuffled_range(count: int, seed: int, epoch: int) -> Integers:
    """The order in which `tf.data.Dataset.list_files(seed=seed)` gives `count` files."""
    buffer = native.ShuffleBuffer(count, *epoch_pair(seed, epoch))
    buffer.push(np.ones(count, np.int64))
    return buffer.draw(count, True)


def permuted(block: Block, seed: int, epoch: int) -> Computed:
    """A uniform permutation of a block, computed by position."""
    key, total = epoch_pair(seed, epoch), len(block)
    return Computed(lambda positions: block.gather(native.permute(positions, total, *key)), total)

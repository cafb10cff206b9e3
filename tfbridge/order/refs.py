"""References to records, and the blocks in which they travel."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Integers: TypeAlias = NDArray[np.int64]

FILE, RECORD, EPOCH, OFFSET, SIZE = range(5)
COLUMNS = 5


@dataclass(slots=True)
class Refs:
    """Some records, one in each row of `table`.

    Data that must be read in sequence cannot be fetched again by number, so its references also
    carry what was read (`held`), with its `size` in bytes and its `offset` in the stream.
    """

    table: Integers
    held: NDArray[np.object_] | None = None

    @staticmethod
    def of(
        file: ArrayLike,
        record: Integers,
        *,
        epoch: ArrayLike = 0,
        offset: ArrayLike = 0,
        size: ArrayLike = 0,
        held: Sequence[Any] | None = None,
    ) -> Refs:
        """Build references from columns; a single number fills its column."""
        table = np.empty((len(record), COLUMNS), np.int64)
        for column, values in enumerate((file, record, epoch, offset, size)):
            table[:, column] = values
        return Refs(table, None if held is None else np.fromiter(held, object, len(record)))

    @property
    def file(self) -> Integers:
        """Each record's file, as an index into the source's `files`."""
        return self.table[:, FILE]

    @property
    def record(self) -> Integers:
        """Each record's number in its file."""
        return self.table[:, RECORD]

    @property
    def epoch(self) -> Integers:
        return self.table[:, EPOCH]

    @property
    def offset(self) -> Integers:
        return self.table[:, OFFSET]

    @property
    def size(self) -> Integers:
        return self.table[:, SIZE]

    def __len__(self) -> int:
        return len(self.table)

    def slice(self, start: int, stop: int) -> Refs:
        return Refs(self.table[start:stop], None if self.held is None else self.held[start:stop])

    def gather(self, rows: Integers) -> Refs:
        held = None if self.held is None else self.held.take(rows)
        return Refs(self.table.take(rows, axis=0), held)

    def resolve(self) -> Refs:
        return self


@dataclass(slots=True)
class Computed:
    """A stretch of an order that is computed by position, so passing over it costs nothing."""

    at: Callable[[Integers], Refs]
    stop: int
    start: int = 0

    def __len__(self) -> int:
        return self.stop - self.start

    def slice(self, start: int, stop: int) -> Computed:
        return Computed(self.at, min(self.start + stop, self.stop), self.start + start)

    def gather(self, rows: Integers) -> Refs:
        return self.at(rows + self.start)

    def resolve(self) -> Refs:
        return self.at(np.arange(self.start, self.stop))


Block: TypeAlias = Refs | Computed
Blocks: TypeAlias = Iterator[Block]


def concatenate(blocks: Sequence[Block]) -> Refs:
    """All the references of one or more blocks."""
    parts = [block.resolve() for block in blocks]
    if len(parts) == 1:
        return parts[0]
    table = np.concatenate([part.table for part in parts])
    if all(part.held is None for part in parts):
        return Refs(table)
    held = [np.empty(len(part), object) if part.held is None else part.held for part in parts]
    return Refs(table, np.concatenate(held))


def gather(blocks: Sequence[Block], positions: Integers) -> Refs:
    """The references at some positions of blocks laid end to end."""
    if len(blocks) == 1:
        return blocks[0].gather(positions)
    starts = np.cumsum([0, *map(len, blocks)])
    owners = np.searchsorted(starts, positions, side="right") - 1
    parts = [blocks[k].gather(positions[owners == k] - starts[k]) for k in np.unique(owners)]
    return concatenate(parts).gather(np.argsort(np.argsort(owners, kind="stable")))


class Cursor:
    """Reads a stream of blocks by count, never further ahead than it is asked to look."""

    def __init__(self, blocks: Iterable[Block]) -> None:
        self._blocks = iter(blocks)
        self._ahead: deque[Block] = deque()
        self._count = 0

    def available(self, limit: int) -> int:
        """How many of the next `limit` references exist."""
        while self._count < limit and (block := next(self._blocks, None)) is not None:
            if len(block):
                self._ahead.append(block)
                self._count += len(block)
        return min(self._count, limit)

    def at_hand(self) -> int:
        """How many references can be had without reading more than one block."""
        self.available(1)
        return self._count

    def stream(self, count: int) -> Blocks:
        """Yield the next `count` references, or all that are left."""
        while count and self.available(1):
            block = self._ahead.popleft()
            if len(block) > count:
                self._ahead.appendleft(block.slice(count, len(block)))
                block = block.slice(0, count)
            self._count -= len(block)
            count -= len(block)
            yield block

    def read(self, count: int) -> list[Block]:
        return list(self.stream(count))

    def skip(self, count: int) -> int:
        """Pass over references, and return how many there were."""
        return sum(map(len, self.stream(count))) if count else 0

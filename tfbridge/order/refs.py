"""References to records, and the blocks in which they travel."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tfbridge import native

Integers: TypeAlias = NDArray[np.int64]

FILE, RECORD, EPOCH, OFFSET, SIZE = range(5)
COLUMNS = 5


@dataclass(slots=True)
class Refs:
    """Some records, one in each row of `table`.

    Data that must be read in sequence cannot be fetched again by number, so its references also
    carry what was read, with its `size` in bytes and its `offset` in the stream. Each value of
    `carried` is a flat array, or `native.Records`, that moves with the rows.
    """

    table: Integers
    carried: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(
        file: ArrayLike,
        record: Integers,
        *,
        epoch: ArrayLike = 0,
        offset: ArrayLike = 0,
        size: ArrayLike = 0,
        held: Sequence[Any] | None = None,
        data: native.Records | None = None,
    ) -> Refs:
        """Build references from columns; a single number fills its column."""
        refs = Refs(np.zeros((len(record), COLUMNS), np.int64))
        for column, values in enumerate((file, record, epoch, offset, size)):
            if not isinstance(values, int) or values:
                refs.table[:, column] = values
        if held is not None:
            refs.carried["held"] = np.fromiter(held, object, len(record))
        if data is not None:
            refs.carried["data"] = data
        return refs

    @property
    def held(self) -> NDArray[np.object_] | None:
        """The object that `Source.scan` gave each record."""
        return self.carried.get("held")

    @property
    def data(self) -> native.Records | None:
        """Each record's bytes, if they are carried with no Python object for each."""
        return self.carried.get("data")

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
        carried = {name: values[start:stop] for name, values in self.carried.items()}
        return Refs(self.table[start:stop], carried)

    def gather(self, rows: Integers) -> Refs:
        carried = {name: values.take(rows) for name, values in self.carried.items()}
        return Refs(self.table.take(rows, axis=0), carried)

    def moved(self, files: int | Integers) -> Refs:
        """A copy whose file numbers are greater by `files`."""
        table = self.table.copy()
        table[:, FILE] += files
        return Refs(table, self.carried)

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

    def slice(self, start: int, stop: int) -> Self:
        return type(self)(self.at, min(self.start + stop, self.stop), self.start + start)

    def gather(self, rows: Integers) -> Refs:
        return self.at(rows + self.start)

    def resolve(self) -> Refs:
        return self.at(np.arange(self.start, self.stop))


Block: TypeAlias = Refs | Computed
Blocks: TypeAlias = Iterator[Block]


def unread(positions: Integers) -> Refs:
    """Stands for records that are only counted."""
    return Refs.of(0, positions)


class Skipped(Computed):
    """Stands for records that a resumed pass is about to skip, and that were never worked out."""


def blanks_like(values: Any, count: int) -> Any:
    """Room for `count` rows of something carried."""
    if isinstance(values, native.Records):
        return native.Records.blanks(count)
    return (np.empty if values.dtype.hasobject else np.zeros)(count, values.dtype)


def concatenate(blocks: Sequence[Block]) -> Refs:
    """All the references of one or more blocks."""
    if len(blocks) == 1:
        return blocks[0].resolve()
    parts: list[Refs] = []
    listed: Sequence[Any] = blocks
    for at, run in groupby(listed, lambda block: getattr(block, "at", None)):
        if at is None:
            parts += run
        else:
            parts.append(at(_positions([*run])))
    if len(parts) == 1:
        return parts[0]
    whole = Refs(np.concatenate([part.table for part in parts]))
    for name, model in {name: one for part in parts for name, one in part.carried.items()}.items():
        each = [
            part.carried[name] if name in part.carried else blanks_like(model, len(part))
            for part in parts
        ]
        is_native = isinstance(model, native.Records)
        whole.carried[name] = native.Records.joined(each) if is_native else np.concatenate(each)
    return whole


def _positions(blocks: Sequence[Computed]) -> Integers:
    starts, stops = [one.start for one in blocks], [one.stop for one in blocks]
    if starts[1:] == stops[:-1]:
        return np.arange(starts[0], stops[-1])
    return np.concatenate([*map(np.arange, starts, stops)])


def items_of(offsets: Integers, rows: Integers) -> tuple[Integers, Integers]:
    """The items that some rows hold, and those rows' offsets among them."""
    starts, own = offsets[rows], np.zeros(len(rows) + 1, np.int64)
    lengths = offsets[rows + 1] - starts
    np.cumsum(lengths, out=own[1:])
    return np.arange(own[-1]) + np.repeat(starts - own[:-1], lengths), own


def numbered_within(counts: Integers) -> tuple[Integers, Integers]:
    """For so many items in each row: each item's row, and its number within that."""
    rows = np.arange(len(counts)).repeat(counts)
    return rows, np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]


def ascending(numbers: Integers) -> Integers:
    """A stable `argsort` of numbers that are not negative. NumPy sorts 16 bits in linear time."""
    are_small = numbers.max(initial=0) < 2**16
    return np.argsort(numbers.astype(np.uint16) if are_small else numbers, kind="stable")


def grouped_rows(owners: Integers) -> Iterator[tuple[int, Integers]]:
    """Each number in `owners`, with the rows that have it."""
    if not len(owners):
        return
    rows = ascending(owners)
    ordered = owners[rows]
    edges = [0, *(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist(), len(rows)]
    for start, stop in pairwise(edges):
        yield int(ordered[start]), rows[start:stop]


def inverse(rows: Integers) -> Integers:
    """Where each number stands in a permutation."""
    places = np.empty_like(rows)
    places[rows] = np.arange(len(rows))
    return places


def gather(block_of: Callable[[int], Block], owners: Integers, positions: Integers) -> Refs:
    """For each row, the reference at that position of its owner's block."""
    groups = [*grouped_rows(owners)]
    parts = [block_of(owner).gather(positions[rows]) for owner, rows in groups]
    if len(parts) < 2:
        return parts[0] if parts else unread(positions)
    return concatenate(parts).gather(inverse(np.concatenate([rows for _, rows in groups])))


def joined(blocks: Iterable[Block]) -> Block:
    """Blocks laid end to end, as one. Those that are computed stay so."""
    parts: list[Block] = []
    for computed, run in groupby(filter(len, blocks), lambda block: isinstance(block, Computed)):
        neighbours = [*run]
        parts += neighbours if computed else [concatenate(neighbours)]
    if len(parts) == 1:
        return parts[0]
    return end_to_end(parts.__getitem__, np.cumsum([0, *map(len, parts)]))


def end_to_end(block_of: Callable[[int], Block], starts: Integers) -> Computed:
    """`starts` has where each block begins, and then where the last ends."""

    def at(positions: Integers) -> Refs:
        owners = np.searchsorted(starts, positions, side="right") - 1
        return gather(block_of, owners, positions - starts[owners])

    return Computed(at, int(starts[-1]))


class BlockReader:
    """Reads a stream of blocks by count, never further ahead than it is asked to look."""

    def __init__(self, blocks: Iterable[Block]) -> None:
        self._blocks = iter(blocks)
        self._ahead: deque[Block] = deque()
        self._used = 0  # of the first of those
        self.ready = 0
        """How many references can be had without reading another block."""

    def available(self, limit: int) -> int:
        """How many of the next `limit` references exist."""
        while self.ready < limit:
            if (block := next(self._blocks, None)) is None:
                return self.ready
            if size := len(block):
                self._ahead.append(block)
                self.ready += size
        return limit

    def at_hand(self, wanted: int = 1, most_bytes: int = 0) -> int:
        """How many can be had once `wanted` are read, or more than `most_bytes` are carried by the
        new ones; or all that come before an error."""
        try:
            while (ready := self.ready) < wanted and most_bytes >= 0:
                if self.available(ready + 1) == ready:
                    break
                if isinstance(block := self._ahead[-1], Refs) and block.carried:
                    most_bytes -= int(block.size.sum())
        except Exception as error:
            if not self.ready:
                raise
            self._blocks = map(_raise, [error])
        return self.ready

    def read(self, count: int) -> list[Block]:
        """The next `count` references, or all that are left."""
        blocks = []
        while count and (self.ready or self.available(1)):
            block, size = self._next(count)
            blocks.append(block)
            count -= size
        return blocks

    def stream(self, count: int) -> Blocks:
        """As `read`, a block at a time."""
        while count and self.available(1):
            blocks = [self._next(count)]
            count -= blocks[0][1]
            yield blocks.pop()[0]

    def skip(self, count: int) -> int:
        """Pass over references, and return how many there were."""
        return sum(map(len, self.stream(count)))

    def _next(self, most: int) -> tuple[Block, int]:
        block, start = self._ahead[0], self._used
        length = len(block)
        self._used = stop = min(start + most, length)
        self.ready -= stop - start
        if stop == length:
            self._ahead.popleft()
            self._used = 0
        return block if stop - start == length else block.slice(start, stop), stop - start


def _raise(error: Exception) -> Block:
    raise error

"""The order that every other starts from: runs of records in files."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from tfbridge.forks import cached_property
from tfbridge.order.interleave import interleave
from tfbridge.order.random import epoch_pair
from tfbridge.order.refs import BlockReader, Blocks, Computed, Integers, Refs
from tfbridge.order.shares import WHOLE, Part, Reader, Share, even_part
from tfbridge.order.shuffle import shuffled_range

# Runs are rows of (file, start, stop). A stop of TO_END spares counting the file beforehand.
TO_END = -1


class Catalog(Protocol):
    """What ordering needs to know of a source."""

    @property
    def file_count(self) -> int: ...

    @property
    def free_to_list(self) -> bool:
        """Whether all references are known without touching a file."""

    def count(self, file: int) -> int: ...

    def counts(self, files: Integers) -> Integers: ...

    def pieces(self, runs: Integers) -> Integers:
        """The runs, cut wherever reading can start cheaply."""

    def read(self, runs: Integers, epoch: int, at_a_time: int) -> Iterator[Blocks]:
        """The references of each run, for a caller that keeps `at_a_time` runs open."""


class FileShuffle(NamedTuple):
    """`mixing` replaces the interleaving, and with `at_once` the order is one block that can be
    read at any position."""

    seed: int | None
    mixing: int = 1
    at_once: bool = False


def numbered(catalog: Catalog, file: int, start: int, stop: int, epoch: int) -> Blocks:
    """A run's references, as bare numbers."""
    stop = catalog.count(file) if stop == TO_END else stop
    yield Computed(lambda records: Refs.of(file, records, epoch=epoch), stop, start)


@dataclass(frozen=True)
class Files:
    """A source's records, interleaved.

    `part` chooses records by their place in the unshuffled order, so shuffling the files never
    changes the choice.
    """

    catalog: Catalog
    cycle_length: int = 1
    block_length: int = 1
    part: Part = WHOLE
    shuffle: FileShuffle | None = None
    whole_files_for: Reader | None = None  # where files cannot be counted, and so cannot be cut

    def length(self) -> int:
        return int(_sizes(self._counted(self._runs)).sum())

    def blocks(self, epoch: int, share: Share | None) -> Blocks:
        seed, mixing, at_once = self.shuffle or FileShuffle(None)
        runs = self.catalog.pieces(self._runs) if mixing > 1 else self._runs
        if seed is not None:
            runs = runs[shuffled_range(len(runs), seed, epoch)]
        if reader := self.whole_files_for:
            for index, parts in ((reader.rank, reader.world_size), (reader.worker, reader.workers)):
                start, size = even_part(len(runs), parts, index)
                runs = runs[start : start + size]
        if share:
            runs, length = self._counted(runs), self.length()
            start, size = share.among(length)
            if seed is not None and 0 < len(runs) < share.reader.count:
                # Too few files to shuffle, so the runs start at another record in each epoch.
                start += epoch_pair(seed, epoch)[0] * length >> 32
                runs = np.tile(runs, (2, 1))
            runs = _cut(runs, start, size)
        if at_once or self._in_one_piece:
            yield _as_one_block(self._counted(runs), epoch)
            return
        cycle_length = max(1, min(max(self.cycle_length, mixing), len(runs)))
        inputs = self.catalog.read(runs, epoch, cycle_length)
        yield from interleave(inputs, cycle_length, self.block_length)

    @property
    def _in_one_piece(self) -> bool:
        # A million one-image files must not each cost a turn of a Python loop.
        return self.catalog.free_to_list and self.cycle_length == 1

    @cached_property
    def _runs(self) -> Integers:
        starts = self._taken(self.part.start)
        bounded = self.part.stop < 2**63
        stops = self._taken(self.part.stop) if bounded else np.full_like(starts, TO_END)
        runs = np.stack([np.arange(len(starts)), starts, stops], axis=1)
        return runs.compress(starts != stops, axis=0)

    def _taken(self, count: int) -> Integers:
        """How many of the first `count` records each file supplies."""
        files = self.catalog.file_count
        if self._in_one_piece:
            counts = self.catalog.counts(np.arange(files))
            return np.clip(count - (np.cumsum(counts) - counts), 0, counts)
        inputs = (numbered(self.catalog, file, 0, TO_END, 0) for file in range(files))
        reader = BlockReader(interleave(inputs, min(self.cycle_length, files), self.block_length))
        taken = np.zeros(files, np.int64)
        for block in reader.stream(count):
            if isinstance(block, Computed):  # a stretch of one file
                taken[block.slice(0, 1).resolve().file] += len(block)
            else:
                np.add.at(taken, block.file, 1)
        return taken

    def _counted(self, runs: Integers) -> Integers:
        counted, unknown = runs.copy(), runs[:, 2] == TO_END
        counted[unknown, 2] = self.catalog.counts(runs[unknown, 0])
        return counted


def _sizes(runs: Integers) -> Integers:
    return runs[:, 2] - runs[:, 1]


def _cut(runs: Integers, start: int, size: int) -> Integers:
    """The runs that hold `size` records from position `start` on."""
    sizes = _sizes(runs)
    before = np.cumsum(sizes) - sizes
    first, last = np.clip(start - before, 0, sizes), np.clip(start + size - before, 0, sizes)
    return np.stack([runs[:, 0], runs[:, 1] + first, runs[:, 1] + last], axis=1)[first < last]


def _as_one_block(runs: Integers, epoch: int) -> Computed:
    ends = np.cumsum(_sizes(runs))
    files, shifts = runs[:, 0].copy(), runs[:, 2] - ends

    def at(positions: Integers) -> Refs:
        run = np.searchsorted(ends, positions, side="right")
        return Refs.of(files[run], positions + shifts[run], epoch=epoch)

    return Computed(at, int(ends[-1]) if len(ends) else 0)

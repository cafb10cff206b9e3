"""A view of some of any source's records."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from tfbridge.source import Columns, Integers, Memory, Refs, Source


class Ranges:
    """Of each file, the records from a start up to a stop."""

    def __init__(self, starts: Sequence[int], stops: Sequence[int]) -> None:
        self._starts, self._stops = np.array(starts, np.int64), np.array(stops, np.int64)
        self.counts: Integers = self._stops - self._starts

    def stored(self, files: Integers | int, records: Integers) -> Integers:
        """The stored numbers of chosen records."""
        numbers: Integers = self._starts[files] + records
        return numbers

    def fingerprint(self, file: int) -> tuple[object, ...]:
        return int(self._starts[file]), int(self._stops[file])


class Selection(Source):
    """It has its source's files, and numbers the chosen records of each from 0."""

    def __init__(self, source: Source, chosen: Ranges) -> None:
        self._source, self._chosen = source, chosen
        self.files, self.features = source.files, source.features
        for name in ("seekable", "random", "rowwise", "cycle_length", "block_length", "by"):
            setattr(self, name, getattr(source, name))

    def open(self) -> None:
        self._source = copy.copy(self._source)
        self._source.reader = self.reader
        self._source.open()

    def close(self) -> None:
        self._source.close()

    def after_pass(self) -> None:
        self._source.after_pass()

    def count(self, file: int) -> int:
        return int(self._chosen.counts[file])

    def known_counts(self) -> Integers:
        return self._chosen.counts.copy()

    def scan(self, file: int, start: int, stop: int | None) -> Iterator[Refs]:
        wanted = self._chosen.stored(
            file, np.arange(start, self.count(file) if stop is None else stop)
        )
        if not len(wanted):
            return
        self._source.scan_bytes = self.scan_bytes
        for refs in self._source.scan(file, int(wanted[0]), int(wanted[-1]) + 1):
            if not len(refs):
                continue
            first, last = np.searchsorted(wanted, [refs.record[0], refs.record[-1] + 1]).tolist()
            if last - first < len(refs):
                refs = refs.gather(wanted[first:last] - refs.record[0])
            refs.record[:] = np.arange(start + first, start + last)
            yield refs

    def load(self, refs: Refs, memory: Memory) -> Columns:
        return self._source.load(self._stored(refs), memory)

    def load_fields(self, refs: Refs, fields: Collection[str], memory: Memory) -> Columns:
        return self._source.load_fields(self._stored(refs), fields, memory)

    def bytes_read(self, refs: Refs) -> int:
        return self._source.bytes_read(self._stored(refs))

    def sizes(self, file: int) -> Integers:
        return self._source.sizes(file)[self._chosen.stored(file, np.arange(self.count(file)))]

    def piece_length(self, file: int) -> int:
        return self._source.piece_length(file)

    def offers(self, method: str) -> bool:
        return self._source.offers(method)

    def describe(self) -> str:
        return self._source.describe()

    def fingerprint(self, file: int) -> object:
        return self._source.fingerprint(file), *self._chosen.fingerprint(file)

    def file_sizes(self, files: Sequence[int]) -> list[int | None]:
        return self._source.file_sizes(files)

    def stored_number(self, file: int, record: int) -> int:
        return self._source.stored_number(
            file, int(self._chosen.stored(file, np.array([record]))[0])
        )

    def version(self, file: int) -> tuple[int, int] | None:
        return self._source.version(file)

    def offsets(self, refs: Refs) -> list[int] | None:
        return self._source.offsets(self._stored(refs))

    def keys(self, refs: Refs) -> list[str]:
        return self._source.keys(self._stored(refs))

    def _stored(self, refs: Refs) -> Refs:
        stored = refs.moved(0)
        stored.record[:] = self._chosen.stored(refs.file, refs.record)
        return stored

"""A view of some of any source's records."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tfbridge.columns.memory import Array
from tfbridge.errors import Error, FileChangedError
from tfbridge.ipc.shared import SharedArray
from tfbridge.source import Columns, Integers, Memory, Refs, Source
from tfbridge.storage.disk_cache import DiskCache
from tfbridge.storage.remote import is_remote


class Ranges:
    """Of each file, the records from a start up to a stop."""

    totals, name = None, ""

    def __init__(self, starts: Sequence[int], stops: Sequence[int]) -> None:
        self._starts, self._stops = np.array(starts, np.int64), np.array(stops, np.int64)
        self.counts: Integers = self._stops - self._starts

    def stored(self, files: Integers | int, records: Integers) -> Integers:
        """The stored numbers of chosen records."""
        numbers: Integers = self._starts[files] + records
        return numbers

    def fingerprint(self, file: int) -> tuple[object, ...]:
        return int(self._starts[file]), int(self._stops[file])


class Listed:
    """Records by their rising places among all, in files that have `totals` records."""

    def __init__(self, places: Integers, totals: Integers) -> None:
        self.totals, self._places = totals, SharedArray(places)
        self._starts = np.cumsum(totals) - totals
        self._firsts = np.searchsorted(places, self._starts)
        self.counts: Integers = np.diff(self._firsts, append=len(places))
        self.name = f", {len(places):,} records chosen as {self._places.digest}"

    def stored(self, files: Integers | int, records: Integers) -> Integers:
        numbers: Integers = self._places.values[self._firsts[files] + records] - self._starts[files]
        return numbers

    def fingerprint(self, file: int) -> tuple[object, ...]:
        return ()


class Selection(Source):
    """It has its source's files, and numbers the chosen records of each from 0."""

    def __init__(self, source: Source, chosen: Ranges | Listed) -> None:
        self.source, self._chosen = source, chosen
        self.is_listed = isinstance(chosen, Listed)
        self.files, self.features = source.files, source.features
        for name in (
            "seekable",
            "random",
            "rowwise",
            "cycle_length",
            "block_length",
            "by",
            "overlaps",
            "whole",
            "class_names",
        ):
            setattr(self, name, getattr(source, name))

    def open(self) -> None:
        self.source = copy.copy(self.source)
        self.source.reader = self.reader
        self.source.open()
        # Counting prepares a file to be read, and shows whether it is still what was chosen from.
        is_free = self._chosen.totals is None or self.source.known_counts() is not None
        self._must_count = not is_free and (self.seekable or not is_remote(self.files[0]))

    def close(self) -> None:
        self.source.close()

    def after_pass(self) -> None:
        self.source.after_pass()

    def count(self, file: int) -> int:
        if self._must_count:
            try:
                self._check_total(file, self.source.count(file))
            except Error as error:  # damage that was passed over when the records were chosen
                if not error.skippable or error.record != self._total(file):
                    error.skippable = False
                    error.drop_skip_advice()
                    raise
        return int(self._chosen.counts[file])

    def known_counts(self) -> Integers | None:
        return None if self._must_count else self._chosen.counts.copy()

    def chosen_of(self, file: int, values: Array) -> Array:
        """From a value for each of a file's stored records."""
        self._check_total(file, len(values))
        return values[self._chosen.stored(file, np.arange(self._chosen.counts[file]))]

    def signature(self) -> object:
        own = self.source.signature()
        files = range(len(self.files))
        chosen = [(self._total(file), *self._chosen.fingerprint(file)) for file in files]
        return own and (own, self._chosen.name, chosen)

    @property
    def caches_facts(self) -> bool:
        return self.source.caches_facts

    def stamp(self, file: int) -> tuple[str, object] | None:
        stamp = self.source.stamp(file)
        return stamp and (f"{stamp[0]} as file {file}", stamp[1])  # it may be listed twice

    def records_name(self, file: int) -> object:
        return self.source.records_name(file)

    def may_vary(self, field: str) -> bool:
        return self.source.may_vary(field)

    def through(self, disk: DiskCache) -> Source:
        return self.changed(source=self.source.through(disk))

    def sounds(self) -> dict[str, Any]:
        return self.source.sounds()

    def is_drawn(self, field: str) -> bool:
        return self.source.is_drawn(field)

    def scan(self, file: int, start: int, stop: int | None) -> Iterator[Refs]:
        wanted = self._chosen.stored(
            file, np.arange(start, self._chosen.counts[file] if stop is None else stop)
        )
        if not len(wanted):
            return
        self.source.scan_bytes = self.scan_bytes
        for refs in self.source.scan(file, int(wanted[0]), int(wanted[-1]) + 1):
            if not len(refs):
                continue
            first, last = np.searchsorted(wanted, [refs.record[0], refs.record[-1] + 1]).tolist()
            if last - first < len(refs):
                refs = refs.gather(wanted[first:last] - refs.record[0])
            refs.record[:] = np.arange(start + first, start + last)
            yield refs

    def load(self, refs: Refs, memory: Memory) -> Columns:
        return self.source.load(self._stored(refs), memory)

    def load_fields(self, refs: Refs, fields: Collection[str], memory: Memory) -> Columns:
        return self.source.load_fields(self._stored(refs), fields, memory)

    def stepwise(self, named: Collection[str], repeated: Collection[str]) -> Source:
        own = Selection(self.source.stepwise(named, repeated), self._chosen)
        return own.changed(by=self.by, cycle_length=self.cycle_length)

    def load_steps(
        self, refs: Refs, steps: Mapping[str, Integers], repeated: Collection[str], memory: Memory
    ) -> Columns | None:
        return self.source.load_steps(self._stored(refs), steps, repeated, memory)

    def lengths(self, file: int, field: str) -> Integers | None:
        whole = self.source.lengths(file, field)
        return None if whole is None else self.chosen_of(file, whole)

    def has_steps(self, field: str, lead: str) -> bool | None:
        return self.source.has_steps(field, lead)

    def record_name(self, file: int, record: int) -> str:
        return self.source.record_name(
            file, int(self._stored(Refs.of(file, np.array([record]))).record[0])
        )

    def unlisted(self, refs: Refs) -> tuple[Integers, Refs]:
        """For one that `is_listed`: its files' counts before any choosing, and these among them."""
        inner, stored = self.source, self._stored(refs)
        if isinstance(inner, Selection) and inner.is_listed:
            return inner.unlisted(stored)
        assert self._chosen.totals is not None
        return self._chosen.totals, stored

    def bytes_read(self, refs: Refs) -> int:
        return self.source.bytes_read(self._stored(refs))

    def sizes(self, file: int) -> Integers:
        return self.source.sizes(file)[
            self._chosen.stored(file, np.arange(self._chosen.counts[file]))
        ]

    def piece_length(self, file: int) -> int:
        return self.source.piece_length(file)

    def offers(self, method: str) -> bool:
        return self.source.offers(method)

    def describe(self) -> str:
        return self.source.describe() + self._chosen.name

    def fingerprint(self, file: int) -> object:
        return self.source.fingerprint(file), *self._chosen.fingerprint(file)

    def file_sizes(self, files: Sequence[int]) -> list[int | None]:
        return self.source.file_sizes(files)

    def stored_number(self, file: int, record: int) -> int:
        return self.source.stored_number(
            file, int(self._chosen.stored(file, np.array([record]))[0])
        )

    def version(self, file: int) -> tuple[int, int] | None:
        return self.source.version(file)

    def offsets(self, refs: Refs) -> list[int] | None:
        return self.source.offsets(self._stored(refs))

    def keys(self, refs: Refs) -> list[str]:
        return self.source.keys(self._stored(refs))

    def _total(self, file: int) -> int | None:
        return None if self._chosen.totals is None else int(self._chosen.totals[file])

    def _check_total(self, file: int, count: int) -> None:
        if self._total(file) not in (None, count):
            raise FileChangedError.at(
                self.files[file],
                f"it had {self._total(file):,} records when some were chosen, and now has "
                f"{count:,}; make the dataset again",
            )

    def _stored(self, refs: Refs) -> Refs:
        stored = refs.moved(0)
        stored.record[:] = self._chosen.stored(refs.file, refs.record)
        return stored

"""Reads single steps of Examples and SequenceExamples, without the rest of their records.

An index says where each step's bytes lie, with their checksum. The steps that a batch needs are
read behind a header that makes one record of them, so the usual parser serves every type.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from tfbridge import native
from tfbridge.columns.kinds import Column, Columns, Grouped
from tfbridge.columns.memory import Memory
from tfbridge.columns.moving import taken
from tfbridge.errors import RowError
from tfbridge.features import (
    FLOAT_LIST,
    INT_LIST,
    Audio,
    Feature,
    FeatureList,
    Image,
    ListFeature,
    Raw,
)
from tfbridge.order.refs import Integers, Refs
from tfbridge.ragged import Ragged
from tfbridge.sources.example.parser import ExampleParser
from tfbridge.storage import cache, framing
from tfbridge.storage.files import DataFile, RangeReader
from tfbridge.storage.record_index import Index

_KIND = "steps 1"
_BYTES_AT_ONCE = 16 << 20
_FEATURES, _FEATURE_LISTS = 1, 2  # fields of a SequenceExample
_NOT_CUT = -1


class Unit(IntEnum):
    """`Unit` in native/steps.h."""

    FEATURE = 0
    LISTED = 1
    STRINGS = 2
    FLOATS = 3
    VARINTS = 4
    BYTES = 5


# The fields that lead from a Feature to its steps' bytes, from the innermost out.
_WRAPPERS = {Unit.STRINGS: (1,), Unit.FLOATS: (1, 2), Unit.VARINTS: (1, 3), Unit.BYTES: (1, 1)}


class Cut(NamedTuple):
    key: str
    unit: Unit = Unit.FEATURE
    size: int = 1
    steps: int | None = None  # if their number is declared

    @staticmethod
    def of(key: str, feature: Feature) -> Cut | None:
        """None if the steps do not lie one after another."""
        if isinstance(feature, FeatureList):
            return Cut(key, Unit.LISTED)
        if not (feature.shape and isinstance(feature, ListFeature | Image | Audio | Raw)):
            return None
        if None in feature.shape[1:]:
            return None
        steps, size = feature.shape[0], math.prod(one or 1 for one in feature.shape[1:])
        if isinstance(feature, Raw):
            return Cut(key, Unit.BYTES, size * feature.dtype.itemsize, steps)
        if feature.kind == FLOAT_LIST:
            return Cut(key, Unit.FLOATS, 4 * size, steps)
        return Cut(key, Unit.VARINTS if feature.kind == INT_LIST else Unit.STRINGS, size, steps)

    def header(self, size: int) -> bytes:
        """Makes a record of so many bytes of steps."""
        key, head = self.key.encode(), b""
        for field in _WRAPPERS.get(self.unit, ()):
            head = _tag(field, len(head) + size) + head
        head = _tag(1, len(key)) + key + _tag(2, len(head) + size) + head
        for field in (1, _FEATURE_LISTS if self.unit == Unit.LISTED else _FEATURES):
            head = _tag(field, len(head) + size) + head
        return head


def _tag(field: int, size: int) -> bytes:
    return bytes([field << 3 | 2]) + native.encode_varints(np.array([size]))


def of_any_length(feature: Feature) -> Feature:
    """The same declaration, for any number of steps."""
    return feature.with_shape((None, *feature.shape[1:]))


class Reading(NamedTuple):
    """How one field is made of some keys of a record."""

    cuts: list[Cut]
    stored: Mapping[str, Feature]
    column: Callable[[Columns, Memory], Column]


class StepReader:
    """For one pass over plain local files. `index` gives a file's, once it can be read."""

    def __init__(
        self,
        readings: Mapping[str, Reading],
        files: Sequence[DataFile],
        ranges: RangeReader,
        offsets: native.OffsetTable,
        index: Callable[[int], Index],
    ) -> None:
        self._readings, self._files, self._ranges = readings, files, ranges
        self._offsets, self._index = offsets, index
        self._parsers = {
            name: ExampleParser(one.stored, declarable=False) for name, one in readings.items()
        }
        cuts = dict.fromkeys(cut for one in readings.values() for cut in one.cuts)
        self._tables = {cut: native.OffsetTable(len(files)) for cut in cuts}
        self._counts = np.full(len(files), -1)  # of each file's records, once it is indexed
        self._locks = [threading.Lock() for _ in files]

    def lengths(self, file: int, field: str) -> Integers | None:
        if (
            field not in self._readings
            or (cut := self._readings[field].cuts[0]).unit == Unit.FEATURE
        ):
            return None
        records = np.arange(self._indexed(file))
        lengths = self._tables[cut].values(np.full_like(records, file), 2 * records + 1)
        return None if (lengths == _NOT_CUT).any() else lengths

    def load(
        self, refs: Refs, steps: Mapping[str, Integers], repeated: Collection[str], memory: Memory
    ) -> Columns | None:
        """None at any fault, which reading the whole record then explains."""
        for file in np.unique(refs.file[self._counts[refs.file] < 0]).tolist():
            self._indexed(file)
        if (refs.record >= self._counts[refs.file]).any():
            return None
        try:
            return {
                name: self._steps(name, refs, steps[name], memory)
                if name in steps
                else self._whole(name, refs, memory)
                for name in self._readings
                if name in steps or name in repeated
            }
        except (RowError, _Unreadable):
            return None

    def _steps(self, name: str, refs: Refs, steps: Integers, memory: Memory) -> Column:
        (cut,), _, finish = self._readings[name]
        content, _, places = self._read(cut, refs, steps, memory)
        column: Any = finish(self._parsers[name].parse(native.Spans.of([content]), memory), memory)
        items = (
            column.values
            if isinstance(column, Ragged)
            else column.items
            if isinstance(column, Grouped)
            else column[0]
        )
        return taken(items, places)

    def _whole(self, name: str, refs: Refs, memory: Memory) -> Column:
        cuts, _, finish = self._readings[name]
        keys = refs.file * (refs.record.max() + 1) + refs.record
        _, firsts, rows = np.unique(keys, return_index=True, return_inverse=True)
        records, once = [b""] * len(firsts), refs.gather(firsts)
        for cut in cuts:
            content, bounds, places = self._read(
                cut, once, np.zeros((len(once), 1), np.int64), memory
            )
            features = native.Spans.cut(content, bounds).take(places).copies()
            records = [
                so_far + cut.header(len(one)) + one
                for so_far, one in zip(records, features, strict=True)
            ]
        return taken(
            finish(self._parsers[name].parse(native.Spans.of(records), memory), memory), rows
        )

    def _read(
        self, cut: Cut, refs: Refs, steps: Integers, memory: Memory
    ) -> tuple[Any, Integers, Integers]:
        """A record of the different steps, their bounds in it, and which each wanted one is."""
        table = self._tables[cut]
        if (table.values(refs.file, 2 * refs.record + 1) <= steps.max(axis=1)).any():
            raise _Unreadable
        lines = table.values(refs.file, 2 * refs.record)[:, None] + 3 * steps
        names, places = np.unique(refs.file[:, None] << 40 | lines, return_inverse=True)
        files, lines = np.divmod(names, 1 << 40)
        starts, sizes, sums = (table.values(files, lines + column) for column in range(3))
        header = cut.header(int(sizes.sum()))
        bounds = np.cumsum(np.concatenate([[len(header)], sizes]))
        content = memory.scratch([int(bounds[-1])], np.uint8)
        content[: len(header)] = np.frombuffer(header, np.uint8)
        self._ranges.read(files, starts, bounds, content)
        if (native.crc32c_of_each(native.Spans.cut(content, bounds)) != sums).any():
            raise _Unreadable
        return content, bounds, places.ravel()

    def _indexed(self, file: int) -> int:
        """A key's index has each record's first line and its number of steps, and then a line for
        each step: its start in the file, its size and its checksum."""
        with self._locks[file]:
            if self._counts[file] < 0:
                index, data = self._index(file), self._files[file]
                entries = {
                    cut: cache.Entry(f"{_KIND} {tuple(cut)!r}", data.location, tuple(index.stamp))
                    for cut in self._tables
                }
                found = {cut: entry.load() for cut, entry in entries.items()}
                if missing := [cut for cut in entries if found[cut] is None]:
                    with entries[missing[0]].claimed(waits=True):
                        found |= {cut: entries[cut].load() for cut in missing}
                        missing = [cut for cut in missing if found[cut] is None]
                        for cut, built in self._built(file, index.offsets, missing).items():
                            found[cut] = entries[cut].save(built)
                for cut, numbers in found.items():
                    assert numbers is not None
                    self._tables[cut].set(file, numbers)
                self._counts[file] = len(index.offsets) - 1
            return int(self._counts[file])

    def _built(self, file: int, offsets: Integers, cuts: list[Cut]) -> dict[Cut, Integers]:
        counts = {cut: np.full(len(offsets) - 1, _NOT_CUT) for cut in cuts}
        lines: dict[Cut, list[Integers]] = {cut: [] for cut in cuts}
        for records, payloads in self._intact(file, offsets) if cuts else ():
            for cut in cuts:
                own, found = native.find_steps(payloads, cut.key.encode(), cut.unit, cut.size)
                found[::3] += (offsets[records] + framing.HEADER_BYTES).repeat(own.clip(0))
                counts[cut][records] = own
                lines[cut].append(found)
        built = {}
        for cut, own in counts.items():
            firsts = 2 * len(own) + 3 * (np.cumsum(own.clip(0)) - own.clip(0))
            own = own if cut.steps is None else np.where(own == cut.steps, own, _NOT_CUT)
            built[cut] = np.concatenate([np.stack([firsts, own], axis=1).ravel(), *lines[cut]])
        return built

    def _intact(self, file: int, offsets: Integers) -> Iterator[tuple[Integers, native.Spans]]:
        """Records whose checksums hold, some at a time."""
        start = 0
        while start < len(offsets) - 1:
            stop = max(
                int(np.searchsorted(offsets, offsets[start] + _BYTES_AT_ONCE)) - 1, start + 1
            )
            waiting, start = [np.arange(start, min(stop, len(offsets) - 1))], stop
            while waiting:
                records = waiting.pop()
                try:
                    yield (
                        records,
                        self._ranges.payloads(self._offsets, np.full_like(records, file), records),
                    )
                except native.Fault:
                    waiting += np.array_split(records, 2)[::-1] if len(records) > 1 else []


class _Unreadable(Exception):
    """A step is not in the index, or fails its checksum."""

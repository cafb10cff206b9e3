"""Loads rows and windows of HDF5 datasets."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import repeat
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from tfbridge import native
from tfbridge.columns.kinds import Blaming, Columns, joined
from tfbridge.columns.memory import Array, Memory
from tfbridge.errors import ArgumentError, CorruptDataError, Error, RowError
from tfbridge.features import Shape
from tfbridge.order.refs import Integers, Refs, numbered_within
from tfbridge.source import Source
from tfbridge.sources.hdf5 import schema, slabs
from tfbridge.sources.hdf5.field import HDF5Field
from tfbridge.sources.hdf5.grid import Grid
from tfbridge.sources.hdf5.grouped import GroupedSource
from tfbridge.sources.hdf5.handles import H5PY_ERRORS, Handles, inspecting, is_io_error
from tfbridge.sources.hdf5.layout import Access, Layout, layout_of
from tfbridge.sources.hdf5.links import find
from tfbridge.sources.hdf5.live import is_live
from tfbridge.sources.stored import StoredSource
from tfbridge.storage.files import RangeReader, StorageOptions

_FILES_SAMPLED = 16
_LAST_FILES_THAT_MAY_GROW = 256
_SLABS_IN_A_PIECE = 4
_LEAST_PIECE_BYTES = 1 << 20
_RECORDS_IN_A_BLOCK = 4096


class HDF5Source(StoredSource):
    """The first file decides the fields, and a sample whether compression rules out seeking.

    Where it does, a reference holds the slabs that its rows lie in. So a chunk is inflated once,
    however far a shuffle buffer parts its rows.
    """

    rowwise = True

    def __init__(
        self,
        files: tuple[str, ...],
        options: StorageOptions,
        keys: Mapping[str, str] | None,
        window: int | None,
        stride: int,
        skip_errors: bool,
        skip_short: bool,
    ) -> None:
        super().__init__(files, options)
        self._window, self._stride, self._skip_errors = window, stride, skip_errors
        self._span, self._skip_short = window or 1, skip_short
        self.overlaps = self._span > stride
        self._data = self.all_files()
        last = range(len(files))[-_LAST_FILES_THAT_MAY_GROW:]
        # Files that a writer is adding to. Every reader must count alike, so their rows are
        # counted here, once.
        self._growing: dict[int, int | None] = {n: None for n in last if is_live(self._data[n])}
        for number, file in enumerate(self._data):
            try:
                with inspecting(file) as root:
                    self._fields = schema.select(file.name, root, keys)
                self._tables = list({f.table.path: f.table for f in self._fields.values()}.values())
                self._fresh_layout(number)
                break
            except Error as error:
                if not (skip_errors and error.skippable) or file is self._data[-1]:
                    raise
        for number in self._growing:
            if (layout := self._layout_if_sound(number)) is not None:
                self._growing[number] = layout.rows
        self._growing = {n: rows for n, rows in self._growing.items() if rows is not None}
        self.features = {name: field.feature(window) for name, field in self._fields.items()}
        sample = range(0, len(files), len(files) // _FILES_SAMPLED + 1)
        layouts = {} if self.remote else {file: self._layout_if_sound(file) for file in sample}
        self._unsound = [file for file, layout in layouts.items() if layout is None]
        storages = (one for layout in filter(None, layouts.values()) for one in layout.storages)
        self.seekable = not self.remote and not any(storage.filtered for storage in storages)

    def stepwise(self, named: Collection[str], repeated: Collection[str]) -> Source:
        can_cut = not (self._window or self._growing or self.remote)
        return self._as_grouped({}).stepwise(named, repeated) if can_cut else self

    def of_any_size(self) -> Source:
        """With free axes where a sample of the files differ, for a function to make them alike."""
        shapes: dict[str, Shape] = {}
        for file in () if self._skip_errors else self._unsound:
            with suppress(Error), inspecting(self._data[file]) as root:  # reading reports it
                for name, field in self._fields.items():
                    own = getattr(find(root, field.table.path), "shape", None) or ()
                    if not field.members and len(own) == len(field.shape) + 1:
                        pairs = zip(shapes.get(name, field.shape), own[1:], strict=True)
                        shapes[name] = tuple(
                            size if size == other else None for size, other in pairs
                        )
        free = {name: (None,) * len(own) for name, own in shapes.items() if None in own}
        return self._as_grouped(free) if free else self

    def _as_grouped(self, shapes: Mapping[str, Shape]) -> Source:
        keys = {
            name: HDF5Field("/".join([field.table.path, *field.members]), shape=shapes.get(name))
            for name, field in self._fields.items()
        }
        cut = Grid((self._span,), (self._stride,)), "window" if self._window else "row"
        skips = self._skip_errors, self._skip_short
        return GroupedSource(self, keys, "/", *cut, *skips)

    def _layout_if_sound(self, file: int) -> Layout | None:
        try:
            return self._fresh_layout(file)
        except ArgumentError:
            raise
        except Error:
            return None  # reading reports it

    def _fresh_layout(self, file: int) -> Layout:
        layout = layout_of(self._data[file], self._tables, growing=file in self._growing)
        if (rows := self._growing.get(file)) is not None:
            if layout.rows < rows:
                raise self._data[file].changed()
            layout = replace(layout, rows=rows)
        if 0 < layout.rows < self._span and not self._skip_short:
            raise ArgumentError.at(
                self._data[file].name,
                f"it has {layout.rows:,} rows, too few for a window of {self._span:,}; use a "
                'smaller window, or pass short="skip" to leave such files out',
            )
        return layout

    def open(self) -> None:
        self._ranges, self._handles = RangeReader(self._data), Handles()
        self._layouts: dict[int, Layout] = {}
        # Where each table starts in each file, if it is contiguous there.
        self._starts = np.full((len(self._tables), len(self.files)), -1)
        self._scattered: set[int] = set()  # the tables for which that is not always so
        # The rows in each of its chunks, if those can be inflated together.
        self._chunk_rows = np.zeros_like(self._starts)
        self._slabs: WeakValueDictionary[tuple[int, ...], slabs.Slab] = WeakValueDictionary()
        self._spares = slabs.keeping_spares()
        # References that can seek hold no slabs, and the sample may have missed a compressed file.
        self._recent: deque[slabs.Slab] = deque(maxlen=4 * len(self._tables) * self.seekable)

    def close(self) -> None:
        self._ranges.close()
        self._handles.close()
        self._spares = native.Records.blanks(0)

    def count(self, file: int) -> int:
        return max((self._layout(file).rows - self._span) // self._stride + 1, 0)

    def describe(self) -> str:
        return f"hdf5({self._span}, {self._stride})"

    def fingerprint(self, file: int) -> object:
        return self._growing[file] if file in self._growing else super().fingerprint(file)

    def signature(self) -> object:
        paths = [(field.table.path, field.members) for field in self._fields.values()]
        return super().signature(), paths, self._window

    def records_name(self, file: int) -> object:
        return super().records_name(file), *(table.path for table in self._tables)

    def stamp(self, file: int) -> tuple[str, object] | None:
        data, layout = self._data[file].pinned(), self._layout_if_sound(file)
        others = [
            tuple(one.stamp)
            for own in (layout.storages if layout else ())
            for one in own.companions
        ]
        return data.location, (tuple(data.stamp()), self._growing.get(file), others)

    def version(self, file: int) -> tuple[int, int] | None:
        return None if file in self._growing else super().version(file)

    def piece_length(self, file: int) -> int:
        storages = self._layout(file).storages
        pairs = [
            (t.row_bytes, s.chunk_rows if s.filtered else 1)
            for t, s in zip(self._tables, storages, strict=True)
        ]
        # Pieces end where the largest table's chunks do, and are long enough that the chunks of
        # other tables, and windows, which straddle two pieces add little.
        slab_bytes = max(size * rows for size, rows in pairs)
        rows = max(_SLABS_IN_A_PIECE * slab_bytes, _LEAST_PIECE_BYTES) // sum(s for s, _ in pairs)
        rows, unit = max(rows, _SLABS_IN_A_PIECE * self._span), max(pairs)[1]
        return max(-(-rows // unit) * unit // self._stride, 1)

    def scan(self, file: int, start: int, stop: int | None) -> Iterator[Refs]:
        storages = self._layout(file).storages
        chunked = {place: one.chunk_rows for place, one in enumerate(storages) if one.filtered}
        # A slab stays until its last row leaves the buffer: about ln(rows) times one row's stay.
        weight = sum(
            table.row_bytes * max(self._stride, self._span) * (1 + math.log(chunked.get(place, 1)))
            for place, table in enumerate(self._tables)
        )
        stop = self.count(file) if stop is None else stop
        for first in range(start, stop, _RECORDS_IN_A_BLOCK):
            records = np.arange(first, min(first + _RECORDS_IN_A_BLOCK, stop))
            yield Refs.of(file, records, size=int(weight), held=self._held(file, records, chunked))

    def load(self, refs: Refs, memory: Memory) -> Columns:
        return self.load_fields(refs, self._fields, memory)

    def load_fields(self, refs: Refs, fields: Collection[str], memory: Memory) -> Columns:
        wanted = {name: field for name, field in self._fields.items() if name in fields}
        paths, tables = {field.table.path for field in wanted.values()}, {}
        for place, table in enumerate(self._tables):
            if table.path not in paths:
                continue
            with Blaming(table.path):
                rows = self._read(place, refs, memory)
            tables[table.path] = rows if self._window else rows[:, 0]
        columns = {}
        for name, field in wanted.items():
            with Blaming(name):
                columns[name] = field.column(tables[field.table.path], memory)
        return columns

    def bytes_read(self, refs: Refs) -> int:
        """A reference's size also counts what its slab's other rows keep in a buffer."""
        if not refs.carried:
            return 0
        return len(refs) * self._span * sum(table.row_bytes for table in self._tables)

    def _layout(self, file: int) -> Layout:
        if file not in self._layouts:
            layout = self._fresh_layout(file)
            if file not in self._growing:
                self._ranges.attach(file, layout.stamp)
            for place, storage in enumerate(layout.storages):
                if storage.access == Access.RANGES and len(storage.chunks) == 1:
                    self._starts[place, file] = storage.chunks[0, 0]
                else:
                    self._scattered.add(place)
                if not self.remote and slabs.is_one_small_chunk(storage, self._tables[place]):
                    self._chunk_rows[place, file] = storage.chunk_rows
            self._layouts[file] = layout
        return self._layouts[file]

    def _slab(self, file: int, place: int, number: int) -> slabs.Slab:
        if (slab := self._slabs.get((file, place, number))) is None:
            slab = self._slabs.setdefault((file, place, number), slabs.Slab())
            self._recent.append(slab)
        return slab

    def _held(self, file: int, records: Integers, chunked: Mapping[int, int]) -> list[Any]:
        """For each record, the slabs that it keeps alive. Neighbours share one list."""
        first, sizes = records[:, None] * self._stride, np.array([*chunked.values()], np.int64)
        spans = np.stack([first // sizes, (first + self._span - 1) // sizes + 1], axis=2)
        changes = np.flatnonzero(np.append(True, (spans[1:] != spans[:-1]).any(axis=(1, 2))))
        held: list[Any] = []
        for row, length in zip(
            changes, np.diff(changes, append=len(records)).tolist(), strict=True
        ):
            needed = zip(chunked, spans[row].tolist(), strict=True)
            kept = [
                self._slab(file, place, number) for place, span in needed for number in range(*span)
            ]
            held += [kept] * length
        return held

    def _read(self, place: int, refs: Refs, memory: Memory) -> Array:
        """[record, row in window, ...] of one table."""
        table, bases = self._tables[place], self._starts[place]
        shape = (len(refs), self._span, *table.row_shape)
        if place not in self._scattered or bases[refs.file].min() >= 0:
            out = memory.empty(shape, table.dtype)
            step = self._stride * table.row_bytes
            self._ranges.read_rows(refs.file, refs.record, bases, step, out)
            return out
        firsts = refs.record * self._stride
        if (chunk_rows := self._chunk_rows[place, refs.file]).all():
            with suppress(ValueError):  # a record at a time, below, finds whose chunk is damaged
                rows = self._inflated_rows(place, refs.file, firsts, chunk_rows)
                return joined(rows, shape, table.dtype, memory)
        storages = [self._layouts[file].storages[place] for file in refs.file.tolist()]
        if all(storage.access == Access.RANGES for storage in storages):
            numbers = firsts[:, None] + np.arange(self._span)
            starts = [
                storage.chunks[own // storage.chunk_rows, 0]
                + own % storage.chunk_rows * table.row_bytes
                for storage, own in zip(storages, numbers, strict=True)
            ]
            out, offsets = (
                memory.empty(shape, table.dtype),
                np.arange(numbers.size + 1) * table.row_bytes,
            )
            self._ranges.read(refs.file.repeat(self._span), np.concatenate(starts), offsets, out)
            return out
        parts: list[Array] = []
        for row, (file, first) in enumerate(zip(refs.file.tolist(), firsts.tolist(), strict=True)):
            try:
                parts += self._parts(file, place, first)
            except H5PY_ERRORS as error:
                if is_io_error(error):
                    raise
                if file not in self._growing:
                    self._data[file].check_unchanged(self._layouts[file].stamp)
                problem = f'a chunk is damaged ({error}); restore the file, or pass on_error="skip"'
                damage = RowError(CorruptDataError, row, problem)
                damage.fault = place, (first + self._span - 1) // storages[row].chunk_rows
                raise damage from None
        if table.dtype.hasobject or any(part.dtype != table.dtype for part in parts):
            return np.concatenate(parts).reshape(shape)  # which also widens strings as needed
        return joined(native.Spans.of(parts), shape, table.dtype, memory)

    def _inflated_rows(
        self, place: int, files: Integers, firsts: Integers, chunk_rows: Integers
    ) -> native.Spans:
        """Each record's rows, in one part for each slab."""
        table, stops = self._tables[place], firsts + self._span
        lowest, highest = firsts // chunk_rows, (stops - 1) // chunk_rows
        owners, turns = numbered_within(highest - lowest + 1)
        numbers, sizes = lowest[owners] + turns, chunk_rows[owners]
        starts = np.maximum(firsts[owners] - numbers * sizes, 0)
        ends = np.minimum(stops[owners] - numbers * sizes, sizes)
        keys, which = np.unique(numbers * len(self.files) + files[owners], return_inverse=True)
        wanted = [
            (self._slab(file, place, number), file, self._layouts[file].storages[place], number)
            for number, file in map(divmod, keys.tolist(), repeat(len(self.files)))
        ]
        slabs.inflate_together(self._ranges, table, wanted)
        each = [slab.rows(self._read_slab, file, place, number) for slab, file, _, number in wanted]
        own = native.Spans.of(each).take(which)
        return own.parts(starts * table.row_bytes, ends * table.row_bytes)

    def _parts(self, file: int, place: int, first: int) -> list[Array]:
        """One record's rows, in one part for each slab."""
        storage, stop = self._layouts[file].storages[place], first + self._span
        if not storage.filtered:
            return [self._from_h5py(file, place, first, stop)]
        parts, size = [], storage.chunk_rows
        for number in range(first // size, (stop - 1) // size + 1):
            start = number * size
            rows = self._slab(file, place, number).rows(self._read_slab, file, place, number)
            parts.append(rows[max(first - start, 0) : stop - start])
        return parts

    def _read_slab(self, file: int, place: int, number: int) -> Array:
        storage = self._layouts[file].storages[place]
        if storage.access != Access.H5PY_CHUNKS:
            return slabs.inflated(self._ranges, file, self._tables[place], storage, number)
        start = number * storage.chunk_rows
        return self._from_h5py(file, place, start, start + storage.chunk_rows)

    def _from_h5py(self, file: int, place: int, start: int, stop: int) -> Array:
        data, layout = self._data[file], self._layouts[file]
        # HDF5 reads zeros from a file that has gone, and from beyond the end of one that was cut.
        watched = [
            (one.file, one.stamp)
            for one in layout.storages[place].companions
            if one.rows.start < stop and start < one.rows.stop
        ]
        if file not in self._growing:
            watched.append((data, layout.stamp))
        elif data.stamp().size < layout.stamp.size:
            raise data.changed()
        box = (slice(start, stop),)
        return self._handles.read(
            data.held_to(layout.stamp), self._tables[place].path, box, watched
        )

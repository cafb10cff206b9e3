"""Reads boxes of the arrays in any groups of any files."""

from __future__ import annotations

import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from tfbridge import native
from tfbridge.columns.memory import Array, Memory
from tfbridge.columns.tree import size_of
from tfbridge.errors import CorruptDataError, RowError
from tfbridge.order.refs import Integers, grouped_rows, items_of
from tfbridge.sources.hdf5 import slabs
from tfbridge.sources.hdf5.handles import H5PY_ERRORS, Handles, is_io_error
from tfbridge.sources.hdf5.layout import Access
from tfbridge.sources.hdf5.links import find
from tfbridge.sources.hdf5.located import FIRST_CHUNK, ITEM_BYTES, SHAPE, Located, Wanted
from tfbridge.storage.files import DataFile, RangeReader

CACHED_BYTES = 256 << 20
_ENTRY_BYTES = 512


class Boxes(NamedTuple):
    """`starts` and `sizes` have a line for each box, over some or all of the leading axes."""

    file: Integers
    group: Integers
    starts: Integers
    sizes: Integers

    def take(self, rows: Any) -> Boxes:
        return Boxes(*(one[rows] for one in self))


def each_box(load: Callable[[Boxes], Any], boxes: Boxes) -> Iterator[Any]:
    for row in range(len(boxes.file)):
        try:
            yield load(boxes.take(slice(row, row + 1)))
        except RowError as error:
            error.row = row
            raise


class _Recent:
    """The values last asked for, up to a size. Threads that want the same one make it once."""

    def __init__(self) -> None:
        self._slabs: OrderedDict[Hashable, tuple[slabs.Slab, int]] = OrderedDict()
        self._lock, self._bytes = threading.Lock(), 0

    def get(self, key: Hashable, make: Callable[[], Any]) -> Any:
        with self._lock:
            slab, size = self._slabs.get(key) or self._slabs.setdefault(key, (slabs.Slab(), 0))
            self._slabs.move_to_end(key)
        (value,) = slab.rows(lambda: (make(),))  # type: ignore[arg-type, return-value]
        if not size:
            self._weigh(key, slab, size_of(value) + _ENTRY_BYTES)
        return value

    def _weigh(self, key: Hashable, slab: slabs.Slab, size: int) -> None:
        with self._lock:
            if self._slabs.get(key) == (slab, 0):
                self._slabs[key], self._bytes = (slab, size), self._bytes + size
            while self._bytes > CACHED_BYTES and len(self._slabs) > 1:
                self._bytes -= self._slabs.popitem(last=False)[1][1]


class BoxReader:
    """For one pass. A RowError's row is a box."""

    def __init__(self, files: tuple[DataFile, ...], wanted: Sequence[Wanted]) -> None:
        self._files, self._wanted = files, wanted
        self._ranges, self._handles, self._recent = RangeReader(files), Handles(), _Recent()
        self._tables = [native.OffsetTable(len(files)) for _ in wanted]
        self.located: dict[int, Located] = {}

    def attach(self, file: int, located: Located) -> None:
        self._ranges.attach(file, located.stamp)
        for table, numbers in zip(self._tables, located.tables, strict=True):
            table.set(file, numbers)
        self.located[file] = located

    def close(self) -> None:
        self._ranges.close()
        self._handles.close()

    def shapes(self, place: int, files: Integers, groups: Integers) -> Integers:
        """Of the array at that place among the wanted ones, in each group."""
        axes = range(SHAPE, SHAPE + self._wanted[place].rank)
        return np.stack([self._numbers(place, files, groups, column) for column in axes], axis=1)

    def value(self, file: int, group: int, name: Hashable, read: Callable[[Any], Any]) -> Any:
        """What `read` gives for an h5py group, which is remembered under that name."""

        def made() -> Any:
            data, located = self._files[file], self.located[file]
            with (
                data.unchanged(located.stamp),
                self._handles.root(data.held_to(located.stamp)) as root,
            ):
                return read(find(root, located.groups[group] or "/"))

        return self._recent.get((file, group, name), made)

    def read(self, place: int, boxes: Boxes, memory: Memory) -> Array:
        """Their items, end to end."""
        wanted, counts = self._wanted[place], boxes.sizes.prod(axis=1)
        if not wanted.any_width:
            return self._read(place, wanted.dtype, boxes, counts, memory)
        widths = self._numbers(place, boxes.file, boxes.group, ITEM_BYTES)
        offsets = np.concatenate([[0], np.cumsum(counts)])
        out = np.empty(offsets[-1], f"{wanted.dtype.kind}{widths.max()}")
        for width, rows in grouped_rows(widths):
            try:
                dtype = np.dtype(f"{wanted.dtype.kind}{width}")
                own = self._read(place, dtype, boxes.take(rows), counts[rows], memory)
            except RowError as error:
                error.row = int(rows[error.row])
                raise
            out[items_of(offsets, rows)[0]] = own
        return out

    def _numbers(self, place: int, files: Integers, groups: Integers, column: int) -> Integers:
        return self._tables[place].values(files, groups * self._wanted[place].line_length + column)

    def _read(
        self, place: int, dtype: np.dtype[Any], boxes: Boxes, counts: Integers, memory: Memory
    ) -> Array:
        total = int(counts.sum())
        if dtype.hasobject:
            out, others = np.empty(total, dtype), np.arange(len(counts))
        else:
            out = memory.empty([total], dtype)
            others = self._ranges.read_boxes(
                self._tables[place], *boxes, dtype.itemsize, out.view(np.uint8)
            )
        if not len(others):
            return out
        places = (np.cumsum(counts) - counts)[others].tolist()
        each = zip(
            others.tolist(), places, *(one.tolist() for one in boxes.take(others)), strict=True
        )
        for row, at, file, group, start, size in each:
            try:
                if count := math.prod(size):
                    self._fill(out[at : at + count].reshape(size), place, file, group, start)
            except H5PY_ERRORS as error:
                if is_io_error(error):
                    raise
                self._files[file].check_unchanged(self.located[file].stamp)
                problem = f'a chunk is damaged ({error}); restore the file, or pass on_error="skip"'
                damage = RowError(CorruptDataError, row, problem)
                damage.fault = place, group, getattr(error, "chunk", start[0])
                raise damage from None
        return out

    def _fill(self, out: Array, place: int, file: int, group: int, start: list[int]) -> None:
        numbers, length = self.located[file].tables[place], self._wanted[place].line_length
        line = numbers[group * length : (group + 1) * length].tolist()
        if (access := Access(line[0])) >= Access.H5PY_CHUNKS:
            out[...] = self._from_h5py(place, file, group, start, out.shape)
            return
        shape, sides = line[SHAPE : SHAPE + out.ndim], line[SHAPE + out.ndim :]
        axes, chunks = [], 1
        for first, size, whole, side in reversed(
            [*zip(start, out.shape, shape, sides, strict=True)]
        ):
            axes.append(_crossings(first, size, side, chunks))
            chunks *= -(-whole // side)
        for crossing in product(*reversed(axes)):
            steps, inside, outside = zip(*crossing, strict=True)
            at = line[FIRST_CHUNK] + 2 * sum(steps)
            make = partial(self._chunk, file, numbers[at : at + 2], out.dtype, sides, access)
            try:
                out[outside] = self._recent.get((place, file, at, None), make)[inside]
            except ValueError as error:
                error.chunk = at  # type: ignore[attr-defined]
                raise

    def _chunk(
        self, file: int, extent: Integers, dtype: np.dtype[Any], sides: list[int], access: Access
    ) -> Array:
        return slabs.chunk_of(self._ranges.read_one(file, *extent.tolist()), dtype, sides, access)

    def _from_h5py(
        self, place: int, file: int, group: int, start: list[int], size: tuple[int, ...]
    ) -> Array:
        data, located = self._files[file], self.located[file]
        watched = [(one.file, one.stamp) for one in located.companions.get((place, group), ())]
        path = f"{located.groups[group]}/{self._wanted[place].path}"
        box = tuple(slice(first, first + count) for first, count in zip(start, size, strict=True))
        return self._handles.read(
            data.held_to(located.stamp), path, box, [*watched, (data, located.stamp)]
        )


def _crossings(first: int, size: int, side: int, chunks: int) -> list[tuple[int, slice, slice]]:
    """For each chunk along an axis: how far on it is listed, its part, and where that goes."""
    found = []
    for number in range(first // side, (first + size - 1) // side + 1):
        corner = number * side
        low, high = max(first, corner), min(first + size, corner + side)
        found.append(
            (number * chunks, slice(low - corner, high - corner), slice(low - first, high - first))
        )
    return found

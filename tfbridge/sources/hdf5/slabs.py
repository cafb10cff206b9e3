"""A slab is the rows that one chunk, or one row of chunks, holds."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from tfbridge import native
from tfbridge.columns.memory import Array
from tfbridge.order.refs import Integers
from tfbridge.sources.hdf5.filters import inflated_each, inflated_to
from tfbridge.sources.hdf5.layout import Access, Storage
from tfbridge.sources.hdf5.schema import Table
from tfbridge.storage.files import RangeReader

_SMALL_CHUNK_BYTES = 4 << 20
_CLAIMED_BYTES = 6 << 20  # at a time, as other threads may be waiting for some of them


class Slab:
    """Read when first needed, and freed with the last reference to one of its rows."""

    __slots__ = ("__weakref__", "_lock", "_rows")

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._rows: Array | str | None = None

    def rows(self, read: Callable[..., Array], *arguments: object) -> Array:
        with self._lock:
            if self._rows is None:
                try:
                    self._rows = read(*arguments)
                except ValueError as damage:  # remembered, since each of its rows will ask
                    self._rows = str(damage)
            if isinstance(self._rows, str):
                raise ValueError(self._rows)
            return self._rows

    def claim(self) -> bool:
        """Whether it is now for the caller to `fill`, as nobody has read it or is doing so."""
        if self._rows is not None or not self._lock.acquire(blocking=False):
            return False
        if self._rows is not None:
            self._lock.release()
        return self._rows is None

    def fill(self, rows: Array | None) -> None:
        """None leaves it unread."""
        self._rows = rows
        self._lock.release()


def keeping_spares() -> native.Records:
    """The memory of freed slabs is given back once no record is left, as between two epochs.
    Holding this one prevents that."""
    return native.Records.copies(native.Spans.of([b""]))


def is_one_small_chunk(storage: Storage, table: Table) -> bool:
    """Whether its slabs are gzip chunks, of a size at which Python's work for each would tell."""
    is_whole = storage.chunk_shape[1:] == table.row_shape
    is_small = storage.chunk_rows * table.row_bytes <= _SMALL_CHUNK_BYTES
    return storage.access in (Access.GZIP, Access.SHUFFLED_GZIP) and is_whole and is_small


def inflate_together(
    ranges: RangeReader, table: Table, wanted: Iterable[tuple[Slab, int, Storage, int]]
) -> None:
    """Each is a slab that `is_one_small_chunk`, with its file, storage and number. Those that are
    damaged, or that another thread is reading, are left."""
    waiting = iter(wanted)
    while True:
        claimed, made, size = [], dict[Slab, Array](), 0
        try:
            for one in waiting:
                if one[0].claim():
                    claimed.append(one)
                    if (size := size + one[2].chunk_rows * table.row_bytes) >= _CLAIMED_BYTES:
                        break
            if not claimed:
                return
            made = _sound_ones(ranges, table, claimed)
        finally:
            for slab, *_ in claimed:
                slab.fill(made.get(slab))


def _sound_ones(
    ranges: RangeReader, table: Table, wanted: list[tuple[Slab, int, Storage, int]]
) -> dict[Slab, Array]:
    own, files, storages, _ = zip(*wanted, strict=True)
    extents = np.array([storage.chunks[number] for _, _, storage, number in wanted])
    streams = native.Spans.cut(*_stored(ranges, np.array(files), extents))
    sizes = np.array([storage.chunk_rows for storage in storages]) * table.row_bytes
    return {
        slab: _items(content, table.dtype, storage.chunk_shape, storage.access)
        for slab, storage, content in zip(own, storages, inflated_each(streams, sizes), strict=True)
        if content is not None
    }


def _stored(ranges: RangeReader, files: Integers, extents: Integers) -> tuple[Array, Integers]:
    """Some chunks end to end, and where each starts."""
    offsets = np.concatenate([[0], np.cumsum(extents[:, 1])])
    stored = np.empty(offsets[-1], np.uint8)
    ranges.read(files, extents[:, 0], offsets, stored)
    return stored, offsets


def inflated(ranges: RangeReader, file: int, table: Table, storage: Storage, slab: int) -> Array:
    """One slab, read without h5py. Raises ValueError if one is damaged."""
    shape = storage.chunk_shape
    chunk = partial(chunk_of, dtype=table.dtype, shape=shape, access=storage.access)
    if shape[1:] == table.row_shape:
        return chunk(ranges.read_one(file, *storage.chunks[slab].tolist()))
    corners = list(product(*map(range, [0] * len(shape), table.row_shape, shape[1:])))
    chunks = storage.chunks[slab * len(corners) : (slab + 1) * len(corners)]
    stored, offsets = _stored(ranges, np.full(len(chunks), file), chunks)
    rows = np.empty((shape[0], *table.row_shape), table.dtype)
    for corner, start, stop in zip(corners, offsets, offsets[1:], strict=False):
        part = rows[:, *(slice(at, at + size) for at, size in zip(corner, shape[1:], strict=True))]
        # Chunks at an edge are stored whole.
        part[...] = chunk(stored[start:stop].data)[tuple(map(slice, part.shape))]
    return rows


def chunk_of(
    stored: memoryview, dtype: np.dtype[Any], shape: Sequence[int], access: Access
) -> Array:
    if access == Access.SLABS:
        return np.frombuffer(stored, dtype).reshape(-1, *shape[1:])
    return _items(inflated_to(math.prod(shape) * dtype.itemsize, stored), dtype, shape, access)


def _items(content: Array, dtype: np.dtype[Any], shape: Sequence[int], access: Access) -> Array:
    if access == Access.SHUFFLED_GZIP and (itemsize := dtype.itemsize) > 1:
        planes, content = content.reshape(itemsize, -1), np.empty_like(content)
        for place, plane in enumerate(planes):
            content[place::itemsize] = plane
    return np.ndarray(shape, dtype, content)

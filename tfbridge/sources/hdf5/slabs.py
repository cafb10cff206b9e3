"""A slab is the rows that one chunk, or one row of chunks, holds."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from tfbridge.columns.memory import Array
from tfbridge.sources.hdf5.filters import inflated_to
from tfbridge.sources.hdf5.layout import Access, Storage
from tfbridge.sources.hdf5.schema import Table
from tfbridge.storage.files import RangeReader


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


def inflated(ranges: RangeReader, file: int, table: Table, storage: Storage, slab: int) -> Array:
    """One slab, read without h5py. Raises ValueError if one is damaged."""
    shape = storage.chunk_shape
    chunk = partial(chunk_of, dtype=table.dtype, shape=shape, access=storage.access)
    if shape[1:] == table.row_shape:
        return chunk(ranges.read_one(file, *storage.chunks[slab].tolist()))
    corners = list(product(*map(range, [0] * len(shape), table.row_shape, shape[1:])))
    chunks = storage.chunks[slab * len(corners) : (slab + 1) * len(corners)]
    offsets = np.concatenate([[0], np.cumsum(chunks[:, 1])])
    stored = np.empty(offsets[-1], np.uint8)
    ranges.read(np.full(len(chunks), file), chunks[:, 0], offsets, stored)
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
    itemsize = dtype.itemsize
    size = math.prod(shape) * itemsize
    content: Any = inflated_to(size, stored)
    if access == Access.SHUFFLED_GZIP and itemsize > 1:
        planes, content = (
            np.ndarray((itemsize, size // itemsize), np.uint8, content),
            np.empty(size, np.uint8),
        )
        for place, plane in enumerate(planes):
            content[place::itemsize] = plane
    return np.ndarray(shape, dtype, content)

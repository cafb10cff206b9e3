"""Holds gzip chunks to their size.

HDF5 itself inflates without limit, and fills out a short chunk with whatever is in memory.
"""

from __future__ import annotations

import math
from itertools import product

import h5py
import numpy as np

from tfbridge.errors import extra
from tfbridge.runtime.memory import Array

with extra("deflate", "hdf5"):
    import deflate

SHUFFLE, GZIP = h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_DEFLATE
_CHECKSUM, _CHECKSUM_BYTES = h5py.h5z.FILTER_FLETCHER32, 4


def filters_of(dataset: h5py.Dataset) -> list[int]:
    plist = dataset.id.get_create_plist()
    return [plist.get_filter(number)[0] for number in range(plist.get_nfilters())]


def inflated_to(size: int, stored: memoryview) -> bytearray:
    try:
        content = deflate.zlib_decompress(stored, size)
    except deflate.DeflateError:
        content = bytearray()
    if len(content) != size:
        raise ValueError(f"it does not inflate to {size:,} bytes")
    return content


class CheckedDataset:
    """Reads rows through h5py, but raises ValueError first if a chunk is of the wrong size."""

    def __init__(self, dataset: h5py.Dataset) -> None:
        self._dataset = dataset
        self._chunk_bytes = 0  # where there is nothing to check, or no telling the size
        filters = filters_of(dataset)
        # With no chunk written, asking for one has h5py allocate an undefined amount.
        if GZIP not in filters or not dataset.id.get_storage_size():
            return
        before, after = filters[: filters.index(GZIP)], filters[filters.index(GZIP) + 1 :]
        self._inside, self._outside = (
            _CHECKSUM_BYTES * one.count(_CHECKSUM) for one in (before, after)
        )
        if {*before} <= {SHUFFLE, _CHECKSUM} and {*after} <= {_CHECKSUM}:
            self._chunk_bytes = math.prod(dataset.chunks) * _stored_itemsize(dataset)

    def rows(self, start: int, stop: int) -> Array:
        if self._chunk_bytes:
            (length, *row_shape), chunk = self._dataset.shape, self._dataset.chunks
            firsts = [start - start % chunk[0]] + [0] * len(row_shape)
            for corner in product(*map(range, firsts, [min(stop, length), *row_shape], chunk)):
                self._check(corner)
        return np.asarray(self._dataset[start:stop])

    def _check(self, corner: tuple[int, ...]) -> None:
        try:
            skipped_filters, stored = self._dataset.id.read_direct_chunk(corner)
        except (OSError, RuntimeError):
            return  # never written, or damaged in a way that reading reports
        # A file may keep the chunks at its edges unfiltered.
        if not skipped_filters and len(stored) != self._chunk_bytes:
            stream = memoryview(stored)[: len(stored) - self._outside]
            inflated_to(self._chunk_bytes + self._inside, stream)


def _stored_itemsize(dataset: h5py.Dataset) -> int:
    if h5py.check_vlen_dtype(dataset.dtype):  # a length, and a place in the heap
        return int(8 + dataset.file.id.get_create_plist().get_sizes()[0])
    return 0 if dataset.dtype.hasobject else int(dataset.id.get_type().get_size())

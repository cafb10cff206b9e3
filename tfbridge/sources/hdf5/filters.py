"""Names the filters that we lack, and holds gzip chunks to their size.

HDF5 itself inflates without limit, and fills out a short chunk with whatever is in memory.
"""

from __future__ import annotations

import math
import operator
import sys
from functools import cache
from itertools import product, zip_longest

import h5py
import numpy as np

from tfbridge import native
from tfbridge.columns.memory import Array
from tfbridge.errors import UnsupportedError, extra
from tfbridge.order.refs import Integers
from tfbridge.sources.hdf5.values import EscapedTable, relabel, swapped_lists, visit_chunks

with extra("deflate", "hdf5"):
    from tfbridge.compat.deflate import LIBDEFLATE

SHUFFLE, GZIP = h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_DEFLATE
_CHECKSUM, _CHECKSUM_BYTES = h5py.h5z.FILTER_FLETCHER32, 4
# A file need not store a filter's name.
_IN_HDF5PLUGIN = {
    307: "bzip2",
    32001: "Blosc",
    32004: "LZ4",
    32008: "Bitshuffle",
    32013: "ZFP",
    32015: "Zstandard",
    32026: "Blosc2",
}
_NAMES = {4: "SZIP", 305: "LZO", 32003: "Snappy", 32020: "VBZ", **_IN_HDF5PLUGIN}


def filters_of(dataset: h5py.Dataset) -> list[int]:
    plist = dataset.id.get_create_plist()
    return [plist.get_filter(number)[0] for number in range(plist.get_nfilters())]


def require_filters(name: str, path: str, dataset: h5py.Dataset) -> None:
    for place, code in enumerate(filters_of(dataset)):
        # A writer passes over an optional filter that it lacks, and marks each chunk so.
        if h5py.h5z.filter_avail(code) or not _was_applied(dataset, place):
            continue
        stored = dataset.id.get_create_plist().get_filter(place)[3].decode(errors="replace")
        called = _NAMES.get(code, stored[:60])
        remedy = (
            "run `pip install hdf5plugin`"
            if code in _IN_HDF5PLUGIN and not sys.modules.get("hdf5plugin")
            else "set HDF5_PLUGIN_PATH to the folder of its plug-in, or store the data with gzip"
        )
        filter = f"HDF5 filter {code}" + (f" ({called!r})" if called else "")
        raise UnsupportedError.at(name, f"it needs {filter}; {remedy}", field=path)


def _was_applied(dataset: h5py.Dataset, place: int) -> bool:
    # The walk ends at the first answer that is not None.
    return bool(visit_chunks(dataset, lambda chunk: not chunk.filter_mask >> place & 1 or None))


@cache
def _inflater() -> native.Inflater:
    try:
        return native.Inflater(LIBDEFLATE)
    except RuntimeError as error:
        raise ImportError(
            f"this build of the deflate package hides libdeflate ({error}): "
            "run `pip install deflate==0.9.0`"
        ) from None


def inflated_each(streams: native.Spans, sizes: Integers) -> list[Array | None]:
    """None for one that does not hold exactly its size."""
    return _inflater().inflate(streams, sizes)


def inflated_to(size: int, stored: memoryview) -> Array:
    (content,) = inflated_each(native.Spans.of([stored]), np.array([size]))
    if content is None:
        raise ValueError(f"it does not inflate to {size:,} bytes")
    return content


class CheckedDataset:
    """Reads rows through h5py, but raises ValueError first if a chunk is of the wrong size."""

    def __init__(self, dataset: h5py.Dataset) -> None:
        self._dataset, self._swapped = dataset, swapped_lists(dataset.dtype)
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

    def read(self, box: tuple[slice, ...]) -> Array:
        """`box` has a start and a stop for some of the leading axes."""
        dataset = self._dataset
        if self._chunk_bytes:
            own = zip_longest(dataset.shape, box[: dataset.ndim], fillvalue=slice(None))
            spans = (range(size)[part] for size, part in own)  # type: ignore[arg-type]
            sides = zip(spans, dataset.chunks, strict=True)
            for corner in product(
                *(range(one.start // side * side, one.stop, side) for one, side in sides)
            ):
                self._check(corner)
        # It can only cut rows of an EscapedTable, and no axes of an item that is itself an array.
        cut = 1 if isinstance(dataset, EscapedTable) else dataset.ndim
        rows = np.asarray(dataset[box[:cut] if cut > 1 else box[0]])
        rows = rows[(slice(None),) * cut + box[cut:]]
        for members, item in self._swapped:
            relabel(rows, members, item)
        return rows

    def _check(self, corner: tuple[int, ...]) -> None:
        try:
            skipped_filters, stored = self._dataset.id.read_direct_chunk(corner)
        except (OSError, RuntimeError):
            return  # never written, or damaged in a way that reading reports
        # A file may keep the chunks at its edges unfiltered.
        ends = map(operator.add, corner, self._dataset.chunks)
        plain = len(stored) == self._chunk_bytes and any(
            map(operator.gt, ends, self._dataset.shape)
        )
        if not skipped_filters and not plain:
            stream = memoryview(stored)[: len(stored) - self._outside]
            inflated_to(self._chunk_bytes + self._inside, stream)


def _stored_itemsize(dataset: h5py.Dataset) -> int:
    if h5py.check_vlen_dtype(dataset.dtype):  # a length, and a place in the heap
        return int(8 + dataset.file.id.get_create_plist().get_sizes()[0])
    return 0 if dataset.dtype.hasobject else int(dataset.id.get_type().get_size())

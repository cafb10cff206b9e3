"""Asks h5py where a file's bytes are, so that they can be read without it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any

import h5py
import numpy as np

from tfbridge.errors import CorruptDataError, SchemaError, UnsupportedError
from tfbridge.forks import cached_property
from tfbridge.order.refs import Integers
from tfbridge.sources.hdf5.companions import Companion, companions_of
from tfbridge.sources.hdf5.filters import GZIP, SHUFFLE, filters_of, inflated_to, require_filters
from tfbridge.sources.hdf5.handles import inspecting
from tfbridge.sources.hdf5.limits import MAX_CHUNK_BYTES, require_sane_size
from tfbridge.sources.hdf5.netcdf import require_not_packed
from tfbridge.sources.hdf5.schema import Table, contents, dataset_at, other_rows
from tfbridge.sources.hdf5.values import EscapedTable, visit_chunks
from tfbridge.storage import cache
from tfbridge.storage.files import DataFile, Stamp

_REMOTE_SLAB_BYTES = 1 << 20


class Access(IntEnum):
    RANGES = 0  # rows lie in the file as they lie in memory
    GZIP = 1
    SHUFFLED_GZIP = 2
    SLABS = 3  # as RANGES, but remote, so fetched many rows at a time
    H5PY_CHUNKS = 4  # h5py reads a chunk's rows at a time
    H5PY_ROWS = 5


@dataclass(frozen=True)
class Storage:
    """How one table lies in one file. Contiguous data is a single chunk."""

    access: Access
    chunk_shape: tuple[int, ...] = (1,)
    # (offset, size) of each chunk, in row-major order.
    chunks: Integers = field(default_factory=lambda: np.empty((0, 2), np.int64))
    companions: Sequence[Companion] = ()

    @cached_property
    def chunk_rows(self) -> int:
        return self.chunk_shape[0]

    @cached_property
    def filtered(self) -> bool:
        return self.access not in (Access.RANGES, Access.H5PY_ROWS)


@dataclass(frozen=True)
class Layout:
    stamp: Stamp
    rows: int
    storages: list[Storage]


def layout_of(file: DataFile, tables: Sequence[Table], *, growing: bool = False) -> Layout:
    """A `growing` file's chunks may move, so h5py reads them all."""
    file = file.pinned()
    stamp = file.stamp()
    cached = cache.Entry(f"hdf5 layout 3 {tables!r}", file.location, tuple(stamp))
    if not growing and (numbers := cached.load()) is not None:
        return _unpacked(numbers, stamp, len(tables))
    with nullcontext() if growing else file.unchanged(stamp), inspecting(file) as root:
        datasets = [_checked(file, root, table) for table in tables]
        if not _agree_in_length(datasets, growing):
            problem = "the datasets differ in length; choose some that agree with keys="
            raise SchemaError.at(file.name, f"{problem}. {contents(root)}")
        storages = []
        for dataset, table in zip(datasets, tables, strict=True):
            companions = companions_of(file.name, table.path, root, dataset)
            storage = _through_h5py(dataset, table) if growing else storage_of(root, dataset, table)
            # HDF5 checks the length of any other file on opening it.
            if root.swmr_mode and dataset.file == root and _end_of(dataset) > file.stamp().size:
                raise CorruptDataError.at(file.name, "the file is cut short", field=table.path)
            if (storage.chunks < 0).any() or (storage.chunks.sum(axis=1) > stamp.size).any():
                raise CorruptDataError.at(file.name, "data lies outside the file", field=table.path)
            storage = replace(storage, companions=companions)
            storages.append(in_slabs(storage, table) if file.remote else storage)
        layout = Layout(stamp, min(map(len, datasets)), storages)
    # What h5py reads locally may lie in other files, which this one's stamp does not cover.
    if file.remote or all(storage.access < Access.H5PY_CHUNKS for storage in layout.storages):
        cached.save(_packed(layout))
    return layout


def _agree_in_length(datasets: Sequence[h5py.Dataset], growing: bool) -> bool:
    """A writer adds to one dataset at a time, so one that has room to catch up may lag."""
    longest = max(map(len, datasets))
    reaches = (one.maxshape[0] if growing else len(one) for one in datasets)
    return all(reach is None or reach >= longest for reach in reaches)


def _end_of(dataset: h5py.Dataset) -> int:
    if not dataset.chunks:
        start = dataset.id.get_offset()
        return 0 if start is None else int(start + dataset.id.get_storage_size())
    ends = [0]
    visit_chunks(dataset, lambda chunk: ends.append(chunk.byte_offset + chunk.size))
    return max(ends)


def in_slabs(storage: Storage, table: Table) -> Storage:
    """A request for each row would be far too slow."""
    rows = max(_REMOTE_SLAB_BYTES // table.row_bytes, 1)
    if storage.access == Access.H5PY_ROWS:
        return Storage(Access.H5PY_CHUNKS, (rows,))
    if storage.access != Access.RANGES or len(storage.chunks) > 1:
        return replace(storage, access=Access.SLABS) if storage.access == Access.RANGES else storage
    start, size = storage.chunks[0].tolist()
    rows = min(rows, storage.chunk_rows)
    edges = np.append(np.arange(start, start + size, rows * table.row_bytes), start + size)
    return Storage(
        Access.SLABS, (rows, *table.row_shape), np.stack([edges[:-1], np.diff(edges)], 1)
    )


def _packed(layout: Layout) -> Integers:
    parts: list[Any] = [[layout.rows]]
    for storage in layout.storages:
        counts = [storage.access, len(storage.chunk_shape), storage.chunks.size]
        parts += [counts, storage.chunk_shape, storage.chunks.ravel()]
    return np.concatenate(parts, dtype=np.int64)


def _unpacked(numbers: Integers, stamp: Stamp, tables: int) -> Layout:
    storages, rest = [], numbers[1:]
    for _ in range(tables):
        access, rank, size = rest[:3].tolist()
        shape, chunks, rest = np.split(rest[3:], [rank, rank + size])
        storages.append(Storage(Access(access), tuple(shape.tolist()), chunks.reshape(-1, 2)))
    return Layout(stamp, int(numbers[0]), storages)


def values_of(dtype: np.dtype[Any]) -> Any:
    """What a type holds, whatever its byte order, padding or string width."""
    if dtype.names:
        return [(name, dtype[name].shape, values_of(dtype[name].base)) for name in dtype.names]
    if h5py.check_string_dtype(dtype):
        return "string"
    item = h5py.check_vlen_dtype(dtype)
    return dtype.name, None if item is None else values_of(np.dtype(item))


def _checked(file: DataFile, root: h5py.File, table: Table) -> h5py.Dataset:
    dataset, problem = dataset_at(file.name, root, table.path), None
    if dataset is None:
        problem = f"there is no such dataset. {contents(root)}"
    elif (dataset.shape[1:] + dataset.dtype.shape, values_of(dataset.dtype.base)) != (
        table.row_shape,
        values_of(table.dtype),
    ):
        problem = other_rows(table, dataset)
    if dataset is None or problem:
        raise SchemaError.at(file.name, str(problem), field=table.path)
    require_readable(file, table.path, root, dataset)
    require_not_packed(file.name, table.path, dataset)
    return dataset


def require_readable(file: DataFile, path: str, root: h5py.File, dataset: h5py.Dataset) -> None:
    if file.remote and (dataset.is_virtual or dataset.external or dataset.file != root):
        problem = "it refers to other files, which only works for local ones; download them all"
        raise UnsupportedError.at(file.name, problem, field=path)
    require_filters(file.name, path, dataset)
    require_sane_size(file.name, path, dataset)


def _through_h5py(dataset: h5py.Dataset, table: Table) -> Storage:
    if not filters_of(dataset):
        return Storage(Access.H5PY_ROWS)
    return Storage(Access.H5PY_CHUNKS, (_slab_rows(dataset, table),))


def _slab_rows(dataset: h5py.Dataset, table: Table) -> int:
    return int(min(dataset.chunks[0], max(MAX_CHUNK_BYTES // table.row_bytes, 1)))


def storage_of(
    root: h5py.File, dataset: h5py.Dataset, table: Table, *, whole_rows: bool = True
) -> Storage:
    filters, shape = filters_of(dataset), dataset.chunks
    as_in_memory = (
        dataset.dtype == table.dtype
        and not table.dtype.hasobject
        and not isinstance(dataset, EscapedTable)
        and dataset.id.get_type() == h5py.h5t.py_create(table.dtype, logical=True)
        and dataset.file == root
        and not dataset.is_virtual
        and not dataset.external
    )
    if not shape:
        offset = dataset.id.get_offset() if as_in_memory else None
        if offset is None or dataset.id.get_storage_size() != dataset.nbytes or not dataset.size:
            return Storage(Access.H5PY_ROWS)
        return Storage(Access.RANGES, dataset.shape, np.array([[offset, dataset.nbytes]]))
    known = {(): Access.RANGES, (GZIP,): Access.GZIP, (SHUFFLE, GZIP): Access.SHUFFLED_GZIP}
    access = known.get(tuple(filters))
    usable = _slab_rows(dataset, table) == shape[0] if filters else shape[1:] == dataset.shape[1:]
    usable |= not whole_rows
    # HDF5 versions disagree on whether chunk addresses count a user block.
    if access is not None and as_in_memory and usable and not root.userblock_size:
        chunks = _chunks(dataset)
        if chunks is not None:
            return Storage(access, shape, chunks)
    return _through_h5py(dataset, table)


def _chunks(dataset: h5py.Dataset) -> Integers | None:
    """None unless every chunk is written, and went through every filter."""
    grid = -(-np.array(dataset.shape) // dataset.chunks)
    if not dataset.size or dataset.id.get_num_chunks() != math.prod(grid.tolist()):
        return None
    found: list[tuple[int, ...]] = []
    visit_chunks(
        dataset,
        lambda chunk: found.append(
            (chunk.byte_offset, chunk.size, chunk.filter_mask, *chunk.chunk_offset)
        ),
    )
    listed = np.array(found)
    places = np.ravel_multi_index(tuple((listed[:, 3:] // dataset.chunks).T), grid)
    chunks = np.full((len(listed), 2), -1)
    chunks[places] = listed[:, :2]
    return None if listed[:, 2].any() or _has_plain_edges(dataset, listed) else chunks


def _has_plain_edges(dataset: h5py.Dataset, listed: Integers) -> bool:
    """HDF5 can leave the chunks that overhang unfiltered, and h5py does not say if it did."""
    size = math.prod(dataset.chunks) * dataset.dtype.itemsize
    edges = listed[(listed[:, 3:] + dataset.chunks > dataset.shape).any(axis=1)]
    if not filters_of(dataset) or not len(edges) or (edges[:, 1] != size).any():
        return False
    try:  # it may have deflated to that very size
        inflated_to(size, dataset.id.read_direct_chunk(tuple(edges[0, 3:].tolist()))[1])
    except ValueError:
        return True
    return False

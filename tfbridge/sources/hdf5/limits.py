"""A few bytes of metadata can declare any size, so sizes are checked before they cost anything."""

from __future__ import annotations

import math

import h5py

from tfbridge.errors import UnsupportedError

MAX_CHUNK_BYTES = 1 << 30  # also the limit for one row
MAX_ROWS = 10**12
MAX_UNWRITTEN_BYTES = 1 << 40
MAX_UNWRITTEN_CHUNKS_IN_A_ROW = 1 << 16


def require_sane_size(name: str, path: str, dataset: h5py.Dataset) -> None:
    if problem := _excess(dataset):
        raise UnsupportedError.at(name, problem, field=path)


def _excess(dataset: h5py.Dataset) -> str | None:
    (rows, *row_shape), chunk, itemsize = dataset.shape, dataset.chunks, dataset.dtype.itemsize
    row_bytes, chunk_bytes = math.prod(row_shape) * itemsize, math.prod(chunk or ()) * itemsize
    if (largest := max(row_bytes, chunk_bytes)) > MAX_CHUNK_BYTES:
        return (
            f"a chunk or row has {largest:,} bytes, above the limit of {MAX_CHUNK_BYTES:,}; "
            "write it again in smaller ones"
        )
    remedy = "resize it to the part that was written"
    if rows > MAX_ROWS:
        return f"it declares {rows:,} rows, above the limit of {MAX_ROWS:,}; {remedy}"
    across = (
        math.prod(-(-a // b) for a, b in zip(row_shape, chunk[1:], strict=True)) if chunk else 1
    )
    if dataset.is_virtual or not chunk:
        return None  # read a row at a time, with nothing kept for the others
    if rows * row_bytes <= MAX_UNWRITTEN_BYTES and across <= MAX_UNWRITTEN_CHUNKS_IN_A_ROW:
        return None  # counting the chunks takes a while
    written = dataset.id.get_num_chunks()
    if (unwritten := rows * row_bytes - written * chunk_bytes) > MAX_UNWRITTEN_BYTES:
        return (
            f"it declares {unwritten:,} bytes that were never written, above the limit of "
            f"{MAX_UNWRITTEN_BYTES:,}; {remedy}"
        )
    if rows and across - written > MAX_UNWRITTEN_CHUNKS_IN_A_ROW:
        return (
            f"a row has {across - written:,} chunks that were never written, above the limit of "
            f"{MAX_UNWRITTEN_CHUNKS_IN_A_ROW:,}; write it again in larger ones"
        )
    return None

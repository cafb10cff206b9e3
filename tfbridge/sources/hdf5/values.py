"""Reads the types that h5py gets wrong, and names those that it cannot read."""

from __future__ import annotations

import io
from collections.abc import Callable
from functools import cache
from typing import Any

import h5py
import numpy as np

from tfbridge.columns.memory import Array

_CLASS_NAMES = {
    h5py.h5t.INTEGER: "integers",
    h5py.h5t.FLOAT: "floats",
    h5py.h5t.TIME: "times",
    h5py.h5t.COMPOUND: "compound values",
}


class EscapedTable(h5py.Dataset):  # type: ignore[misc]
    """A compound dataset with a column name that is not UTF-8, which h5py cannot decode."""

    @property
    def dtype(self) -> np.dtype[Any]:
        return _dtype_of(self.id.get_type())

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(len(self))
        out, space = np.zeros((stop - start, *self.shape[1:]), self.dtype), self.id.get_space()
        space.select_hyperslab((start,) + (0,) * (out.ndim - 1), out.shape)
        self.id.read(h5py.h5s.create_simple(out.shape), space, out, _type_in_memory(out.dtype))
        return out


def _dtype_of(stored: Any) -> np.dtype[Any]:
    if stored.get_class() != h5py.h5t.COMPOUND:
        plain: np.dtype[Any] = stored.dtype
        return plain
    members = range(stored.get_nmembers())
    names = [stored.get_member_name(one).decode(errors="surrogateescape") for one in members]
    return np.dtype(
        [*zip(names, map(_dtype_of, map(stored.get_member_type, members)), strict=True)]
    )


def _type_in_memory(dtype: np.dtype[Any]) -> Any:
    if not dtype.fields:
        return h5py.h5t.py_create(dtype)
    compound = h5py.h5t.create(h5py.h5t.COMPOUND, dtype.itemsize)
    for name, (member, offset, *_) in dtype.fields.items():
        compound.insert(name.encode(errors="surrogateescape"), offset, _type_in_memory(member))
    return compound


def visit_chunks(dataset: h5py.Dataset, visit: Callable[[Any], Any]) -> Any:
    """Until `visit` gives something other than None. Before HDF5 1.12.3 that is much slower."""
    if hasattr(dataset.id, "chunk_iter"):
        return dataset.id.chunk_iter(visit)
    chunks = map(dataset.id.get_chunk_info, range(dataset.id.get_num_chunks()))
    return next((answer for answer in map(visit, chunks) if answer is not None), None)


def opened(dataset: h5py.Dataset) -> h5py.Dataset:
    """The dataset, in a class that can read it."""
    try:
        _ = dataset.dtype
    except UnicodeDecodeError:
        return EscapedTable(dataset.id, readonly=True)
    except (TypeError, ValueError):
        pass  # `foreign_type` names these
    return dataset


def foreign_type(dataset: h5py.Dataset) -> str | None:
    """Words for the dataset's type, if NumPy has nothing like it."""
    try:
        _ = dataset.dtype
    except (TypeError, ValueError):
        stored = dataset.id.get_type()
        return f"{8 * stored.get_size()}-bit {_CLASS_NAMES.get(stored.get_class(), 'values')}"
    return None


def swapped_lists(dtype: np.dtype[Any]) -> list[tuple[tuple[str, ...], np.dtype[Any]]]:
    """The columns of variable-length numbers whose byte order h5py mistakes, and their types."""
    dtype = dtype.base
    if dtype.names:
        return [
            ((name, *members), item)
            for name in dtype.names
            for members, item in swapped_lists(dtype[name])
        ]
    item = h5py.check_vlen_dtype(dtype)
    wrong = isinstance(item, np.dtype) and not item.isnative and _h5py_mistakes_byte_order()
    return [((), item)] if wrong else []


def relabel(rows: Array, members: tuple[str, ...], item: np.dtype[Any]) -> None:
    """Give each list in a column the type that its bytes really have."""
    for member in members:
        rows = rows[member]
    for place in np.ndindex(rows.shape):
        rows[place] = rows[place].view(item)


@cache
def _h5py_mistakes_byte_order() -> bool:
    """It calls the stored bytes native. Asking keeps us right once a release converts them."""
    one = np.ones(1, np.dtype("i4").newbyteorder())
    with h5py.File(io.BytesIO(), "w") as root:
        lists = root.create_dataset("lists", (2,), h5py.vlen_dtype(one.dtype))
        lists[0] = one
        return bool(lists[0][0] != 1)

"""Which datasets and columns to read, and what their values become."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np

from tfbridge.columns.kinds import Column
from tfbridge.columns.memory import Array, Memory
from tfbridge.errors import RowError, SchemaError, UnsupportedError
from tfbridge.features import TENSOR_CODES, Bytes, Feature, Raw, Text, dtype_name
from tfbridge.forks import cached_property
from tfbridge.ragged import Ragged
from tfbridge.sources.hdf5.field import HDF5Field
from tfbridge.sources.hdf5.links import as_text, find, listing, why_broken
from tfbridge.sources.hdf5.values import foreign_type

_MOST_LISTED = 40
_TENSOR_TYPES = frozenset(map(dtype_name, TENSOR_CODES))

CSR, CATEGORICAL = "csr_matrix", "categorical"


class NotADatasetError(Exception):
    """A key names an attribute, or a group that stands for a column."""


@dataclass(frozen=True)
class Table:
    """One HDF5 dataset, as the first file has it."""

    path: str
    row_shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @cached_property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Field:
    """A dataset, or by way of `members` one column of it."""

    table: Table
    members: tuple[str, ...]
    shape: tuple[int, ...]  # of one row
    dtype: np.dtype[Any]

    @cached_property
    def is_text(self) -> bool:
        string = h5py.check_string_dtype(self.dtype)
        return bool(string and string.encoding == "utf-8")

    @cached_property
    def is_string(self) -> bool:
        return bool(h5py.check_string_dtype(self.dtype)) or self.dtype.kind == "V"

    @cached_property
    def ragged_dtype(self) -> np.dtype[Any] | None:
        base = None if self.is_string else h5py.check_vlen_dtype(self.dtype)
        return None if base is None else np.dtype(base).newbyteorder("=")

    def feature(self, window: int | None) -> Feature | None:
        """What one example holds; None if torch has no such type."""
        shape = (window, *self.shape) if window else self.shape
        if 0 in shape:
            return None
        if self.is_string:
            return (Text if self.is_text else Bytes)(shape)
        ragged = self.ragged_dtype
        name = (self.dtype if ragged is None else ragged).name
        return Raw(name, shape if ragged is None else (None,)) if name in _TENSOR_TYPES else None

    def column(self, rows: Array, memory: Memory) -> Column:
        """This field of some rows of its table."""
        for member in self.members:
            rows = rows[member]
        if self.is_string:
            return (
                [texts(item, row) for row, item in enumerate(rows.tolist())]
                if self.is_text
                else rows.tolist()
            )
        if (dtype := self.ragged_dtype) is not None:
            return _ragged(rows, dtype)
        if rows.dtype.isnative and not self.members:
            return rows
        out = memory.empty(rows.shape, self.dtype.name)
        out[...] = rows
        return out


def texts(item: Any, row: int) -> Any:
    if isinstance(item, list):
        return [texts(inner, row) for inner in item]
    try:
        return item.decode()
    except UnicodeDecodeError:
        raise RowError(
            SchemaError, row, f"the text {item[:40]!r} is marked UTF-8 but is not"
        ) from None


def _ragged(rows: Array, dtype: np.dtype[Any]) -> Ragged:
    items = rows.ravel().tolist()
    column = Ragged(np.concatenate(items).astype(dtype), np.cumsum([0, *map(len, items)]))
    for axis in range(rows.ndim - 1, 0, -1):
        column = Ragged(column, np.arange(math.prod(rows.shape[:axis]) + 1) * rows.shape[axis])
    return column


def contents(root: h5py.File) -> str:
    """What a file holds, for an error message."""
    lines = []
    for path, dataset in listing(root).datasets.items():
        kind = foreign_type(dataset) or (
            f"columns {list(dataset.dtype.names)}" if dataset.dtype.names else dataset.dtype
        )
        lines.append(f"\n  {path!r}: {list(dataset.shape or ())} {kind}")
    more = f"\n  and {len(lines) - _MOST_LISTED} more" if len(lines) > _MOST_LISTED else ""
    return (
        f"The file holds:{''.join(lines[:_MOST_LISTED])}{more}" if lines else "It has no datasets"
    )


def all_keys(name: str, root: h5py.Group, *, scalars: bool) -> list[str]:
    datasets, broken = listing(root)
    for path, (problem, kind) in broken.items():
        advice = f"or leave it out with keys=. {contents(root)}"
        raise kind.at(name, f"{problem}, {advice}", field=path)
    if not any(dataset.shape for dataset in datasets.values()):
        raise SchemaError.at(name, f"no dataset has rows. {contents(root)}")
    return [path for path, one in datasets.items() if one.shape or (scalars and one.shape == ())]


def encoding_of(item: Any) -> str | None:
    """What AnnData calls a group."""
    kind = item.attrs.get("encoding-type") if isinstance(item, h5py.Group) else None
    return as_text(kind) if isinstance(kind, str | bytes) else None


def other_rows(table: Table, dataset: h5py.Dataset, given: HDF5Field | None = None) -> str:
    """What to say of a dataset that is unlike the first file's."""
    own, first = dataset.shape[1:], table.row_shape
    problem = (
        f"rows are {dataset.dtype} {[*own]} here, but {table.dtype} {[*first]} in the first file"
    )
    if given and given.shape is not None:
        return f"{problem}, and {given!r} does not allow that"
    if len(own) != len(first) or dataset.dtype != table.dtype or (given and given.index):
        return problem
    shape = tuple(size if size == other else None for size, other in zip(first, own, strict=True))
    padded = ", or with feature=tb.Image() if they are images" * (
        shape == (None,) and table.dtype == "u1"
    )
    key = f"tb.HDF5Field({table.path!r}, shape={shape})"
    return f"{problem}. To allow that, give the key as {key}{padded}"


def select(name: str, root: h5py.File, keys: Mapping[str, str] | None) -> dict[str, Field]:
    """The fields that `keys` name. A compound dataset gives one for each column."""
    keys = keys or {path: path for path in all_keys(name, root, scalars=False)}
    fields: dict[str, Field] = {}
    for label, key in keys.items():
        for column, field in _columns(label, _field_at(name, root, key)):
            if fields.setdefault(column, field) != field:
                problem = "two columns would have this name; choose or rename them with keys="
                raise SchemaError.at(name, problem, field=column)
            if field.feature(None) is None:
                raise _no_form(name, root, column, f"{field.dtype} {list(field.shape)}")
    return fields


def has_tensor_form(dataset: h5py.Dataset) -> bool:
    """Whether a dataset has rows, all of whose columns have a tensor or string form."""
    if not dataset.shape or foreign_type(dataset):
        return False
    return all(one.feature(None) for _, one in _columns("", _whole("", dataset)))


def dataset_at(name: str, root: h5py.File, path: str) -> h5py.Dataset | None:
    """None if the path names no dataset with rows. One that cannot be read raises."""
    dataset = find(root, path)
    if dataset is None and (why := why_broken(root, path)):
        raise why.kind.at(name, why.problem, field=path)
    if not isinstance(dataset, h5py.Dataset) or not dataset.shape:
        return None
    if kind := foreign_type(dataset):
        raise _no_form(name, root, path, kind)
    return dataset


def _no_form(name: str, root: h5py.File, label: str, kind: str) -> UnsupportedError:
    problem = f"rows of {kind} have no tensor form; leave it out with keys=. {contents(root)}"
    return UnsupportedError.at(name, problem, field=label)


def _field_at(name: str, root: h5py.File, key: str) -> Field:
    parts = key.lstrip("/").split("/")
    for depth in range(1, len(parts) + 1):
        path = "/".join(parts[:depth])
        if (dataset := dataset_at(name, root, path)) is not None:
            if field := _column_at(_whole(path, dataset), "/".join(parts[depth:])):
                return field
            break
    if key.startswith("@") or encoding_of(find(root, key)) in (CSR, "csc_matrix", CATEGORICAL):
        raise NotADatasetError(key)
    problem = f"there is no dataset with rows at {key!r}; choose with keys=. {contents(root)}"
    raise SchemaError.at(name, problem)


def _whole(path: str, dataset: h5py.Dataset) -> Field:
    table = Table(path, dataset.shape[1:] + dataset.dtype.shape, dataset.dtype.base)
    return Field(table, (), table.row_shape, table.dtype)


def _column_at(field: Field, path: str) -> Field | None:
    """A column's own name may hold a slash, as "speed m/s" does."""
    if not path:
        return field
    for name in sorted(field.dtype.names or (), key=len, reverse=True):
        inside = f"{path}/".startswith(f"{name}/")
        if inside and (found := _column_at(_member(field, name), path[len(name) + 1 :])):
            return found
    return None


def _member(field: Field, name: str) -> Field:
    dtype = field.dtype[name]
    return Field(field.table, (*field.members, name), field.shape + dtype.shape, dtype.base)


def _columns(label: str, field: Field) -> Iterator[tuple[str, Field]]:
    if not field.dtype.names:
        yield label, field
    for name in field.dtype.names or ():
        yield from _columns(f"{label}/{name}", _member(field, name))

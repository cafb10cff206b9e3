"""What a source loads, and how that becomes a batch or single examples.

A column has one row for each record. It is a NumPy array, a list of Python values, `Rows`, or
`Deferred`. Columns are flat; one whose name is `Nested` is delivered inside nested dicts.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, pairwise
from typing import Any, TypeAlias

import numpy as np
import torch

from tfbridge import native
from tfbridge.errors import RowError, SchemaError
from tfbridge.order.refs import Integers
from tfbridge.ragged import Ragged, mark_variable, unequal_shapes
from tfbridge.runtime.memory import Array, Memory


class Nested(str):
    """A column's name, `a/b`, with the keys that lead to it. A key may itself hold a slash."""

    parts: tuple[str, ...]

    @staticmethod
    def of(keys: tuple[str, ...]) -> Nested:
        name = Nested("/".join(keys))
        name.parts = keys
        return name


def _nest(flat: dict[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for name, value in flat.items():
        *parents, last = name.parts if isinstance(name, Nested) else (name,)
        branch = tree
        for key in parents:
            branch = branch.setdefault(key, {})
        branch[last] = value
    return tree


def leaves(item: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The fields inside nested dicts, named `a/b`."""
    for key, value in item.items():
        path = f"{prefix}{key}"
        yield from leaves(value, f"{path}/") if isinstance(value, Mapping) else [(path, value)]


@dataclass(slots=True)
class Rows:
    """Rows of different lengths: row i is `values[offsets[i]:offsets[i + 1]]`."""

    values: Array | Rows
    offsets: Integers

    @property
    def nbytes(self) -> int:
        return self.values.nbytes


class Unequal(list[Any]):
    """Arrays of different shapes, which can be single examples but not a batch."""


class Deferred(ABC):
    """Values that are not yet in their final memory, so that a transform can read them first."""

    @abstractmethod
    def resolve(self, memory: Memory) -> Column: ...


@dataclass(slots=True)
class Scattered(Deferred):
    """Arrays of one shape, each still inside its record."""

    spans: native.Spans
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def resolve(self, memory: Memory) -> Array:
        return joined(self.spans, (len(self.spans), *self.shape), self.dtype, memory)


def joined(
    spans: native.Spans, shape: Sequence[int], dtype: np.dtype[Any], memory: Memory
) -> Array:
    """Byte strings laid end to end, as one array."""
    out = memory.empty(shape, dtype)
    spans.join_into(out)
    if dtype == np.bool_:  # torch takes a bool's byte to be 0 or 1
        np.minimum(out.view(np.uint8), 1, out=out.view(np.uint8))
    return out


@dataclass(slots=True)
class Grouped(Deferred):
    """Several deferred items in each row. If `fixed`, every row has equally many."""

    items: Deferred
    offsets: Integers
    fixed: bool = False

    def resolve(self, memory: Memory) -> Column:
        try:
            items = self.items.resolve(memory)
        except RowError as error:
            error.row = row_of(self.offsets, error.row)
            raise
        return self.around(items)

    def around(self, items: Column) -> Column:
        """These rows, of items that are no longer deferred."""
        return grouped(items, self.offsets, self.fixed)


def grouped(items: Column, offsets: Integers, fixed: bool = False) -> Column:
    """Rows of several items each. If `fixed`, every row has equally many."""
    if isinstance(items, Deferred):
        return Grouped(items, offsets, fixed)
    if isinstance(items, Unequal):
        return Unequal(map(_stacked, count(), split_list(items, offsets)))
    if isinstance(items, list):
        return split_list(items, offsets)
    if fixed and isinstance(items, np.ndarray):
        size = int(offsets[1]) if len(offsets) > 1 else 0
        return items.reshape(len(offsets) - 1, size, *items.shape[1:])
    return Rows(items, offsets)


def _stacked(row: int, arrays: list[Array]) -> Array:
    for array in arrays:
        if array.shape != arrays[0].shape:
            raise RowError(SchemaError, row, unequal_shapes(None, arrays[0].shape, array.shape))
    return np.stack(arrays) if arrays else np.empty((0, 0, 0, 0), np.uint8)


Column: TypeAlias = Array | list[Any] | Rows | Deferred
Columns: TypeAlias = dict[str, Column]


def resolved(column: Column, memory: Memory) -> Column:
    return column.resolve(memory) if isinstance(column, Deferred) else column


class Blaming:
    """Names the field in an error about one of its rows. A generator would cost more."""

    def __init__(self, field: str) -> None:
        self._field = field

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, RowError):
            error.field = self._field


def row_of(offsets: Integers, item: int) -> int:
    """The row that holds an item."""
    return int(np.searchsorted(offsets, item, side="right")) - 1


def split_list(items: list[Any], offsets: Integers) -> list[list[Any]]:
    return [items[start:stop] for start, stop in pairwise(offsets.tolist())]


def as_batch(columns: Columns, memory: Memory) -> dict[str, Any]:
    tensor = memory.tensor
    batch = {
        name: tensor(column) if type(column) is np.ndarray else _whole(name, column, memory)
        for name, column in columns.items()
    }
    return _nest(batch) if Nested in map(type, columns) else batch


def _whole(name: str, column: Column, memory: Memory) -> Any:
    if isinstance(column, np.ndarray):
        return memory.tensor(column)
    if isinstance(column, Deferred):
        return _whole(name, column.resolve(memory), memory)
    if isinstance(column, Rows):
        return Ragged(_whole(name, column.values, memory), torch.from_numpy(column.offsets))
    if isinstance(column, Unequal):
        shapes = [array.shape for array in column]
        row = next(row for row, shape in enumerate(shapes) if shape != shapes[0])
        raise RowError(SchemaError, row, unequal_shapes(name, shapes[0], shapes[row]), name)
    return column


def as_examples(columns: Columns, rows: int, memory: Memory) -> list[dict[str, Any]]:
    if not columns:
        return [{} for _ in range(rows)]
    values = [_each_row(resolved(column, memory), memory) for column in columns.values()]
    examples = [dict(zip(columns, row, strict=True)) for row in zip(*values, strict=True)]
    return list(map(_nest, examples)) if Nested in map(type, columns) else examples


def _each_row(column: Any, memory: Memory) -> list[Any]:
    if isinstance(column, np.ndarray):
        return [memory.tensor(column[row, ...]) for row in range(len(column))]
    if isinstance(column, Rows):
        bounds = pairwise(column.offsets.tolist())
        rows = [_whole("", _slice(column.values, start, stop), memory) for start, stop in bounds]
        return rows if isinstance(column.values, Rows) else list(map(mark_variable, rows))
    if isinstance(column, Unequal):
        return [memory.tensor(array) for array in column]
    return list(column)


def _slice(column: Array | Rows, start: int, stop: int) -> Array | Rows:
    if isinstance(column, np.ndarray):
        return column[start:stop]
    offsets = column.offsets[start : stop + 1]
    return Rows(_slice(column.values, offsets[0], offsets[-1]), offsets - offsets[0])

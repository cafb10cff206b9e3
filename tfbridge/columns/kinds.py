"""What a stage loads, and how that becomes a batch or single examples.

A column has one row for each record. It is a NumPy array, a list of Python values, a `Ragged` of
arrays, or `Deferred`. Columns are flat; one whose name is `Nested` is delivered in nested dicts.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count, pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from tfbridge import native
from tfbridge.columns.collate import collated, unequal_shapes
from tfbridge.columns.memory import Array, Memory
from tfbridge.columns.names import ROOT, Nested, nested
from tfbridge.errors import RowError, SchemaError
from tfbridge.order.refs import Integers, items_of
from tfbridge.ragged import Ragged, mark_variable


class Objects(list[Any]):
    """A user's values, which are collated to make a batch."""


class Given(NamedTuple):
    """A user's numbers or arrays, stacked. It is turned into a column at once."""

    values: Array
    kind: type

    def column(self, *, for_batch: bool) -> Array | Objects:
        if for_batch and self.kind is not float:  # collate gives those the default dtype
            return self.values
        if self.kind is np.ndarray:
            return Objects(self.values[row, ...].copy() for row in range(len(self.values)))
        return Objects(self.values if issubclass(self.kind, np.generic) else self.values.tolist())


def for_examples(columns: Columns, *, for_batch: bool = False) -> Columns:
    """With nothing `Given`."""
    return {
        name: one.column(for_batch=for_batch) if isinstance(one, Given) else one
        for name, one in columns.items()
    }


@dataclass(slots=True)
class Collated:
    """A batch that is whole already. It is only ever the `ROOT` column."""

    batch: Any


class Unequal(list[Any]):
    """Arrays of different shapes, which can be single examples but not a batch."""


class Deferred(ABC):
    """Values that are not yet in their final memory, so that a transform can read them first."""

    @abstractmethod
    def resolve(self, memory: Memory) -> Column: ...

    @abstractmethod
    def take(self, rows: Integers) -> Deferred: ...


@dataclass(frozen=True, slots=True)
class FileBytes(Deferred):
    """An encoded image or sound in each row. It stays so while it waits in a buffer."""

    files: native.Spans | Sequence[bytes]

    def spans(self) -> native.Spans:
        files = self.files
        return files if isinstance(files, native.Spans) else native.Spans.of([*files])

    def take(self, rows: Integers) -> Deferred:
        return replace(self, files=self.spans().take(rows))


@dataclass(slots=True)
class Scattered(Deferred):
    """Arrays of one shape, each still inside its record."""

    spans: native.Spans
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def resolve(self, memory: Memory) -> Array:
        return joined(self.spans, (len(self.spans), *self.shape), self.dtype, memory)

    def take(self, rows: Integers) -> Deferred:
        return replace(self, spans=self.spans.take(rows))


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

    def take(self, rows: Integers) -> Deferred:
        items, offsets = items_of(self.offsets, rows)
        return Grouped(self.items.take(items), offsets, self.fixed)

    def around(self, items: Column) -> Column:
        """These rows, of items that are no longer deferred."""
        return grouped(items, self.offsets, self.fixed)


def is_encoded(column: Column) -> bool:
    """Whether each row is an encoded file, or a list of them."""
    return isinstance(column.items if isinstance(column, Grouped) else column, FileBytes)


def grouped(items: Any, offsets: Integers, fixed: bool = False) -> Column:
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
    return Ragged(items, offsets)


def _stacked(row: int, arrays: list[Array]) -> Array:
    for array in arrays:
        if array.shape != arrays[0].shape:
            raise RowError(SchemaError, row, unequal_shapes(None, arrays[0].shape, array.shape))
    return np.stack(arrays) if arrays else np.empty((0, 0, 0, 0), np.uint8)


Column: TypeAlias = Array | list[Any] | Ragged | Deferred | Collated
Columns: TypeAlias = dict[str, Column]


def resolved(column: Column, memory: Memory) -> Column:
    return column.resolve(memory) if isinstance(column, Deferred) else column


class Blaming:
    """Names the field in an error about one of its rows. A generator would cost more.

    Where the error is about an item, `rows` has the row of each.
    """

    def __init__(self, field: str, rows: Integers | None = None) -> None:
        self._field, self._rows = field, rows

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, RowError):
            error.field = self._field
            if self._rows is not None:
                error.row = int(self._rows[error.row]) if len(self._rows) else 0


def row_of(offsets: Integers, item: int) -> int:
    """The row that holds an item."""
    return int(np.searchsorted(offsets, item, side="right")) - 1


def split_list(items: list[Any], offsets: Integers) -> list[list[Any]]:
    return [items[start:stop] for start, stop in pairwise(offsets.tolist())]


def as_batch(columns: Columns, memory: Memory) -> Any:
    tensor = memory.tensor
    batch = {
        name: tensor(column) if type(column) is np.ndarray else _whole(name, column, memory)
        for name, column in columns.items()
    }
    return nested(batch) if is_nested(columns) else batch


def is_nested(columns: Columns) -> bool:
    return ROOT in columns or Nested in map(type, columns)


def _whole(name: str, column: Column, memory: Memory) -> Any:
    if isinstance(column, np.ndarray):
        return memory.tensor(column)
    if isinstance(column, Deferred):
        return _whole(name, column.resolve(memory), memory)
    if isinstance(column, Ragged):
        return Ragged(_whole(name, column.values, memory), torch.from_numpy(column.offsets))
    if isinstance(column, Collated):
        return column.batch
    if isinstance(column, Objects):
        return collated(column, "example" if name == ROOT else name, memory)
    if isinstance(column, Unequal):
        shapes = [array.shape for array in column]
        if row := next((row for row, shape in enumerate(shapes) if shape != shapes[0]), 0):
            raise RowError(SchemaError, row, unequal_shapes(name, shapes[0], shapes[row]), name)
        return memory.tensor(np.stack(column))
    return column


def as_examples(
    columns: Columns, rows: int, memory: Memory, *, own_rows: bool = False
) -> list[Any]:
    """With `own_rows`, an example keeps no other's memory alive."""
    if not columns:
        return [{} for _ in range(rows)]
    own_rows &= rows > 1
    values = [each_row(resolved(one, memory), memory, own_rows) for one in columns.values()]
    if [*columns] == [ROOT]:
        return values[0]
    examples = [dict(zip(columns, row, strict=True)) for row in zip(*values, strict=True)]
    return [*map(nested, examples)] if is_nested(columns) else examples


def each_row(column: Any, memory: Memory, own_rows: bool = False) -> list[Any]:
    if isinstance(column, Ragged):
        bounds = pairwise(column.offsets.tolist())
        rows = [_whole("", sliced(column.values, *edges, own_rows), memory) for edges in bounds]
        return rows if isinstance(column.values, Ragged) else [*map(mark_variable, rows)]
    if isinstance(column, np.ndarray):
        column = Unequal(column[row, ...] for row in range(len(column)))
    if isinstance(column, Unequal):
        return [*map(memory.tensor, map(np.array, column) if own_rows else column)]
    return list(column)


def sliced(column: Any, start: int, stop: int, copy: bool = False) -> Column:
    if isinstance(column, list):
        return type(column)(column[start:stop])
    if isinstance(column, np.ndarray):
        return column[start:stop].copy() if copy else column[start:stop]
    offsets = column.offsets[start : stop + 1]
    return Ragged(sliced(column.values, offsets[0], offsets[-1], copy), offsets - offsets[0])

"""Columns whose rows are sequences, whether they were stored or a user's function made them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from tfbridge import native
from tfbridge.columns.collate import unequal_shapes
from tfbridge.columns.kinds import Columns, Grouped, Objects, Unequal, as_examples
from tfbridge.columns.memory import BFLOAT16, Array, Memory, numpy_dtype
from tfbridge.columns.names import ROOT, Nested, field_of, keys_to, leaves
from tfbridge.columns.sounds import Sounds
from tfbridge.errors import RowError, SchemaError
from tfbridge.features import dtype_name
from tfbridge.order.refs import Integers
from tfbridge.ragged import Ragged

_NUMBERS = bool | int | float | np.number | np.bool_


def column_named(columns: Columns, count: int, field: str, asker: str, memory: Memory) -> Any:
    """One field's column, taken out of a user's values if it lies in them."""
    if field in columns:
        return columns[field]
    examples = as_examples(columns, count if ROOT in columns else 1, memory)
    for row, one in enumerate(examples):
        if ROOT not in columns or not keys_to(one, field):
            has = [*dict(leaves(one))] if isinstance(one, Mapping) else type(one).__name__
            problem = f"{asker} needs this field, but the example is {has}; add it in a map"
            raise RowError(SchemaError, row, problem, field)
    return Objects(field_of(one, field, asker) for one in examples)


def by_field(columns: Columns, count: int, memory: Memory) -> Columns:
    """With a column for each field of a user's dicts."""
    if ROOT not in columns:
        return columns
    return dict(_fields_of(as_examples(columns, count, memory), ()))


def _fields_of(values: list[Any], keys: tuple[str, ...]) -> Iterator[tuple[str, Objects]]:
    first = values[0]
    if not (isinstance(first, Mapping) and first and all(isinstance(key, str) for key in first)):
        yield (Nested.of(keys) if len(keys) > 1 else keys[0] if keys else ROOT), Objects(values)
        return
    for row, one in enumerate(values):
        if not isinstance(one, Mapping) or one.keys() != first.keys():
            has = [*one] if isinstance(one, Mapping) else type(one).__name__
            problem = f"cannot batch examples with different fields: {[*first]} and {has}"
            raise RowError(SchemaError, row, problem)
    for key in first:
        yield from _fields_of([one[key] for one in values], (*keys, key))


def lengths_of(column: Any) -> Integers:
    """Of each row's first axis. Raises TypeError for single numbers."""
    if isinstance(column, Sounds):
        return column.lengths()
    if isinstance(column, Ragged | Grouped):
        return np.diff(column.offsets)
    if isinstance(column, np.ndarray):
        return np.full(len(column), len(column[0]), np.int64)
    return np.fromiter(map(len, column), np.int64, len(column))


def name_beside(name: str, suffix: str) -> str:
    """For a field that describes another, in the same nested dict."""
    if isinstance(name, Nested):
        return Nested.of((*name.parts[:-1], name.parts[-1] + suffix))
    return name + suffix


def holds_sequences(column: Any) -> bool:
    """Whether its rows are arrays or lists of numbers."""
    if isinstance(column, Ragged | np.ndarray):
        return isinstance(column, Ragged) or column.ndim > 1
    if not isinstance(column, Objects | Unequal) or all(one is None for one in column):
        return False
    rows = (one for one in column if one is not None)
    row = next((one for one in rows if not isinstance(one, list | tuple) or one), [0])
    if not isinstance(row, list | tuple):
        return _is_array(row) and row.ndim > 0
    while isinstance(row, list | tuple) and row:
        row = row[0]
    return isinstance(row, _NUMBERS) or _is_array(row)


def _is_array(value: Any) -> bool:
    return torch.is_tensor(value) or (isinstance(value, np.ndarray) and value.dtype.kind in "biufc")


def as_ragged(column: Any, field: str, *, one_dtype: bool = False) -> Ragged:
    """Rows of numbers, as one array with offsets."""
    if isinstance(column, Ragged) and isinstance(column.values, np.ndarray):
        return column
    if isinstance(column, np.ndarray) and column.ndim > 1:
        count, length, *rest = column.shape
        return Ragged(column.reshape(count * length, *rest), np.arange(count + 1) * length)
    if not isinstance(column, list):
        raise _no_sequence(0, field)
    arrays = [as_array(value, row, field) for row, value in enumerate(column)]
    # An empty list has no type or shape of its own.
    filled = [(row, array) for row, array in enumerate(arrays) if len(array)]
    for row, array in filled:
        check_alike(filled[0][1], array, row, field, one_dtype=one_dtype)
    parts = [array for _, array in filled] or arrays[:1]
    floats = {part.dtype for part in parts if part.dtype.kind in "fc"}  # integers take their type
    values = np.concatenate(parts, dtype=np.result_type(*floats) if floats else None)
    return Ragged(values, np.cumsum([0, *map(len, arrays)]))


def check_alike(model: Array, array: Array, row: int, field: str, *, one_dtype: bool) -> None:
    if array.shape[1:] != model.shape[1:]:
        raise RowError(SchemaError, row, unequal_shapes(field, model.shape, array.shape), field)
    if one_dtype and array.dtype != model.dtype:
        problem = (
            f"this is {dtype_name(array.dtype)}, and another example's is "
            f"{dtype_name(model.dtype)}; declare one dtype, or convert them with map"
        )
        raise RowError(SchemaError, row, problem, field)


def as_array(value: Any, row: int, field: str) -> Array:
    if isinstance(value, torch.Tensor):
        is_half = value.dtype == torch.bfloat16
        array = (
            value.view(torch.int16).numpy().view(BFLOAT16) if is_half else value.numpy(force=True)
        )
    else:
        try:
            array = np.asarray(value if isinstance(value, list | tuple | np.ndarray) else None)
        except ValueError:  # lists of different lengths
            raise _no_sequence(row, field) from None
        if array.dtype.kind not in "biufc" and array.dtype != BFLOAT16:
            raise _no_sequence(row, field)
        if array.dtype == np.float64 and array is not value:  # Python's floats, as collate has them
            array = array.astype(numpy_dtype(torch.get_default_dtype()) if array.size else np.int64)
    if not array.ndim:
        raise _no_sequence(row, field)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _no_sequence(row: int, field: str) -> RowError:
    problem = "this is no list or array of numbers with one varying axis; make it one in a map"
    return RowError(SchemaError, row, problem, field)


def in_rows(
    values: Array,
    pieces: tuple[Integers, Integers, Integers],
    shape: tuple[int, int],
    pad: float,
    field: str,
    memory: Memory,
) -> Array:
    """Dense rows. `pieces` are where each starts in `values` and in the rows, and its length."""
    rows = memory.empty((*shape, *values.shape[1:]), values.dtype)
    if rows.size:
        item = pad_bytes(pad, values.dtype, field) * math.prod(values.shape[1:])
        native.place_pieces(np.ascontiguousarray(values), *pieces, item, rows)
    return rows


@lru_cache(256)
def pad_bytes(pad: float, dtype: np.dtype[Any], field: str) -> bytes:
    if dtype == BFLOAT16:
        return torch.tensor(pad, dtype=torch.bfloat16).view(torch.int16).numpy().tobytes()
    with np.errstate(all="ignore"):
        value = np.array(pad).astype(dtype)
    is_rounded = dtype.kind in "fc" and np.isfinite(value) == math.isfinite(pad)
    if not (is_rounded or value.item() == pad):
        raise ValueError(
            f"{field!r} is {dtype_name(dtype)}, which cannot hold the pad value {pad!r}; give pad "
            "a value for each field, or the field a wider dtype"
        )
    return value.tobytes()

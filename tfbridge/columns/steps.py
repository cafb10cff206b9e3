"""Takes steps out of columns whose rows have a time axis."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from tfbridge.columns.images import KeptEncoded
from tfbridge.columns.kinds import Column, FileBytes, Grouped, Unequal, resolved
from tfbridge.columns.memory import Memory
from tfbridge.columns.moving import taken
from tfbridge.columns.sequences import as_array, holds_sequences, lengths_of
from tfbridge.errors import RowError, SchemaError
from tfbridge.order.refs import Integers, items_of
from tfbridge.ragged import Ragged, is_variable, mark_variable


def step_counts(column: Any, field: str) -> Integers:
    """Of a column that is resolved or Grouped."""
    if isinstance(column, list):
        for row, one in enumerate(column):
            if not (isinstance(one, list | tuple | Ragged) or len(getattr(one, "shape", ())) > 0):
                raise _no_steps(row, field)
    elif isinstance(column, np.ndarray) and column.ndim < 2:
        raise _no_steps(0, field)
    return lengths_of(column)


def _no_steps(row: int, field: str) -> RowError:
    problem = "this is one value, with no time axis; leave it out of windows to have it repeated"
    return RowError(SchemaError, row, problem, field)


def items_at(column: Any, rows: Integers, steps: Integers, field: str) -> Column:
    """A row for each of those steps of those rows. It keeps no others alive."""
    if isinstance(column, np.ndarray):
        own: Column = column[rows, steps]
        return own
    if isinstance(column, Ragged | Grouped):
        items = column.values if isinstance(column, Ragged) else column.items
        return detached(taken(items, column.offsets[rows] + steps))
    pairs = zip(rows.tolist(), steps.tolist(), strict=True)
    if not holds_sequences(column):
        listed: Column = type(column)(_step_of(column[row], step) for row, step in pairs)
        return listed
    arrays = [as_array(value, row, field) for row, value in enumerate(column)]
    each = [arrays[row][step, ...] for row, step in pairs]
    is_alike = len({(one.shape, one.dtype) for one in each}) == 1
    return np.stack(each) if is_alike else Unequal(map(np.array, each))


def _step_of(steps: Any, step: int) -> Any:
    varies = isinstance(steps, Ragged) and not isinstance(steps.values, Ragged)
    return mark_variable(steps[step]) if varies else steps[step]


def detached(column: Column) -> Column:
    """With images that no longer lie in their records."""
    if isinstance(column, Grouped):
        items: Any = detached(column.items)
        return replace(column, items=items)
    return (
        replace(column, files=column.spans().copies()) if isinstance(column, FileBytes) else column
    )


def zeroed(column: Any, are_pad: Any, field: str, memory: Memory) -> Column:
    """`are_pad` has a value for each row, or for each of its steps. Text becomes empty."""
    if isinstance(column.items if isinstance(column, Grouped) else column, KeptEncoded):
        raise ValueError(
            f'the images of {field!r} stay encoded, so they cannot be zeros; use pad="edge", or '
            "decode_images=True"
        )
    column = resolved(column, memory)
    if isinstance(column, np.ndarray):
        column[are_pad] = np.zeros((), column.dtype)
        return column
    if isinstance(column, Ragged):
        if are_pad.ndim > 1:
            return Ragged(zeroed(column.values, are_pad.ravel(), field, memory), column.offsets)
        items, _ = items_of(column.offsets, np.flatnonzero(~are_pad))
        lengths = np.diff(column.offsets) * ~are_pad
        return Ragged(taken(column.values, items), np.concatenate([[0], np.cumsum(lengths)]))
    assert isinstance(column, list)
    return type(column)(map(_zeroed_value, column, are_pad))


def _zeroed_value(value: Any, are_pad: Any) -> Any:
    if isinstance(value, np.ndarray):
        value[are_pad] = 0
        return value
    if are_pad.ndim:
        return [*map(_zeroed_value, value, are_pad)]
    if are_pad and is_variable(value):
        return mark_variable(value[:0])
    return (value * 0 if hasattr(value, "shape") else type(value)()) if are_pad else value

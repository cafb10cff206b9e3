"""Columns of boxes and keypoints, moved as their images are."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress, pairwise
from typing import Any

import numpy as np

from tfbridge.columns.kinds import Blaming, Column, Columns, Unequal, resolved
from tfbridge.columns.memory import Array, Memory
from tfbridge.columns.moving import taken
from tfbridge.errors import ArgumentError, RowError, SchemaError
from tfbridge.order.refs import Integers
from tfbridge.ragged import Ragged
from tfbridge.vision.targets import Boxes, Keypoints, Move

# Gives the moves of items that lie in these rows.
Path = Callable[[Integers], Sequence[Move]]


def moved_boxes(boxes: Boxes, columns: Columns, path: Path, memory: Memory) -> Columns:
    """The boxes' fields and their labels."""
    first = boxes.fields[0]
    stored = [_numbers(name, columns[name], memory) for name in boxes.fields]
    values, offsets = stored[0].values, stored[0].offsets
    if len(stored) > 1:
        for name, one in zip(boxes.fields, stored, strict=True):
            _require_rows(name, np.diff(one.offsets), offsets)
        values = np.stack([one.values for one in stored], axis=1)
    elif values.ndim == 1 and not (offsets % 4).any():
        values, offsets = values.reshape(-1, 4), offsets // 4
    if values.shape[1:] != (4,):
        problem = "Boxes needs four numbers for each box, as [N, 4] or end to end"
        raise RowError(ArgumentError, int(np.argmax(np.diff(offsets) % 4)), problem, first)
    rows = _rows(offsets)
    with Blaming(first, rows):
        moved, kept = boxes.moved(values.astype(np.float64), path(rows))
    moved, left = _as_floats(moved[kept], values), np.append(0, kept.cumsum())[offsets]
    parts = [moved] if len(stored) == 1 else np.ascontiguousarray(moved.T)
    results: Columns = {
        name: Ragged(one, left) for name, one in zip(boxes.fields, parts, strict=True)
    }
    for name in boxes.labels:
        with Blaming(name):
            results[name] = _thinned(name, resolved(columns[name], memory), offsets, kept, left)
    return results


def moved_keypoints(keypoints: Keypoints, column: Any, path: Path, memory: Memory) -> Column:
    name, column = keypoints.field, resolved(column, memory)
    if type(column) is np.ndarray and column.ndim > 1:
        values, offsets = column, np.arange(len(column) + 1)
    else:
        column = _numbers(name, column, memory)
        values, offsets = column.values, column.offsets
    if not values.size:
        return column  # type: ignore[no-any-return]
    if values.ndim < 2 or values.shape[-1] not in (2, 3):
        problem = (
            "Keypoints needs a last axis of (x, y) or (x, y, visibility); declare its shape so"
        )
        raise RowError(ArgumentError, 0, problem, name)
    offsets = offsets * values[0, ..., 0].size
    rows, points = _rows(offsets), values.reshape(-1, values.shape[-1])
    with Blaming(name, rows):
        moved, mirrored = keypoints.moved(points.astype(np.float64), path(rows))
        if keypoints.pairs:
            each = (
                np.full(len(rows), values.shape[-2]) if values.ndim > 2 else np.diff(offsets)[rows]
            )
            places = (np.arange(len(rows)) - offsets[rows]) % each
            moved = moved[np.arange(len(rows)) + mirrored * _to_partner(keypoints, each)[places]]
    moved = _as_floats(moved, values).reshape(values.shape)
    return Ragged(moved, column.offsets) if isinstance(column, Ragged) else moved


def _to_partner(keypoints: Keypoints, each: Integers) -> Integers:
    left, right = np.transpose(keypoints.pairs)
    if (last := max(*left, *right)) >= each.min():
        problem = f"pairs names point {last}, and there are only {each.min()}"
        raise RowError(ArgumentError, int(each.argmin()), problem)
    steps = np.zeros(each.max(), np.int64)
    steps[left], steps[right] = right - left, left - right
    return steps


def _as_floats(moved: Array, stored: Array) -> Array:
    return moved.astype(np.float64 if stored.dtype == np.float64 else np.float32)


def _rows(offsets: Integers) -> Integers:
    return np.arange(len(offsets) - 1).repeat(np.diff(offsets))


def _ragged(column: Any) -> Any:
    """Arrays as a Ragged of their first axis, if the other axes agree. A number is one row."""
    if isinstance(column, np.ndarray):
        rows = column if column.ndim > 1 else column[:, None]
        values = rows.reshape(len(rows) * rows.shape[1], *rows.shape[2:])
        return Ragged(values, np.arange(len(rows) + 1) * rows.shape[1])
    if not isinstance(column, Unequal):
        return column
    arrays = [*map(np.atleast_1d, column)]
    filled = [one for one in arrays if len(one)] or [max(arrays, key=np.ndim)]
    if len({one.shape[1:] for one in filled}) > 1:
        return column
    return Ragged(np.concatenate(filled), np.cumsum([0, *map(len, arrays)]))


def _numbers(name: str, column: Any, memory: Memory) -> Any:
    column = resolved(column, memory)
    column = _ragged(Unequal(column) if type(column) is list else column)
    values = getattr(column, "values", None)
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "iuf":
        raise RowError(ArgumentError, 0, "boxes and keypoints must be arrays of numbers", name)
    return column


def _require_rows(name: str, lengths: Any, offsets: Integers) -> None:
    for row in np.flatnonzero(lengths != np.diff(offsets))[:1].tolist():
        problem = f"it has {lengths[row]} row(s), and there are {np.diff(offsets)[row]} box(es)"
        raise RowError(SchemaError, row, problem, name)


def _thinned(name: str, column: Any, offsets: Integers, kept: Array, left: Integers) -> Column:
    column = _ragged(column)
    if isinstance(column, Ragged):
        _require_rows(name, np.diff(column.offsets), offsets)
        return Ragged(taken(column.values, np.flatnonzero(kept)), left)
    rows = [[row] if isinstance(row, str | bytes) else row for row in column]
    _require_rows(name, [*map(len, rows)], offsets)
    each = zip(rows, (kept[start:stop] for start, stop in pairwise(offsets.tolist())), strict=True)
    if isinstance(column, Unequal):
        return Unequal(row[own] for row, own in each)
    return [[*compress(row, own)] for row, own in each]

"""Chooses, cuts and merges the rows of columns."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from operator import sub
from typing import Any

import numpy as np

from tfbridge import native
from tfbridge.columns.collate import collate, example_of
from tfbridge.columns.kinds import (
    Collated,
    Column,
    Columns,
    Deferred,
    FileBytes,
    Grouped,
    Objects,
    Unequal,
    as_batch,
    as_examples,
    is_nested,
    sliced,
)
from tfbridge.columns.memory import Memory, is_copied
from tfbridge.columns.names import ROOT, parts_of
from tfbridge.columns.packing import Dense, Form, Variable, form_of
from tfbridge.columns.tree import size_of
from tfbridge.order.refs import Integers, inverse, items_of
from tfbridge.ragged import Ragged


def taken(column: Column, rows: Integers) -> Column:
    """A copy of some rows."""
    if isinstance(column, np.ndarray):
        return column.take(rows, axis=0)
    if isinstance(column, Deferred):
        return column.take(rows)
    if isinstance(column, Ragged):
        if isinstance(form := form_of(column), Variable):  # which needs no index for each item
            return form.column(form.spans(column).take(rows), Memory())
        items, offsets = items_of(column.offsets, rows)
        return Ragged(taken(column.values, items), offsets)
    if isinstance(column, Collated):
        return Collated(collate([example_of(column.batch, row) for row in rows.tolist()]))
    values = [column[row] for row in rows.tolist()]
    return _stacked_if_alike(values) if isinstance(column, Unequal) else type(column)(values)


def _stacked_if_alike(arrays: list[Any]) -> Column:
    return np.stack(arrays) if len({array.shape for array in arrays}) == 1 else Unequal(arrays)


def size_of_column(column: Column) -> int:
    """Roughly, and at once. A user's values are taken to be like the first."""
    if isinstance(column, np.ndarray):
        return column.nbytes
    if isinstance(column, Objects):
        return len(column) * size_of(column[:1])
    if isinstance(column, Grouped):
        return size_of_column(column.items)
    if isinstance(column, FileBytes):
        return int(column.spans().sizes().sum())
    return size_of(column)


def as_batches(columns: Columns, edges: Sequence[int], memory: Memory) -> list[Any]:
    """A batch between each two edges, or None if that has no rows."""
    bounds, sizes = [*pairwise(edges)], [*map(sub, edges[1:], edges)]
    arrays: Any = columns
    if all(sizes) and _are_flat_arrays(columns):
        return memory.batches(arrays, sizes)
    return [
        as_batch({name: sliced(one, start, stop) for name, one in columns.items()}, memory)
        if start < stop
        else None
        for start, stop in bounds
    ]


def are_apart(columns: Columns, batches: int) -> bool:
    """Whether `as_batches` gives batches of which none keeps another's memory alive."""
    arrays: Any = columns.values()
    return _are_flat_arrays(columns) and all(is_copied(one, batches) for one in arrays)


def _are_flat_arrays(columns: Columns) -> bool:
    return {*map(type, columns.values())} == {np.ndarray} and not is_nested(columns)


def merged(parts: Sequence[Columns], places: Sequence[Integers], memory: Memory) -> Columns | None:
    """One table, with each part's rows at its `places`, which together are all of them.

    None if the parts differ in their fields, types or shapes.
    """
    count, first = sum(map(len, places)), parts[0]
    if any({*map(parts_of, part)} != {*map(parts_of, first)} for part in parts):
        return None
    columns: dict[str, Any] = dict.fromkeys(first)
    dense: dict[str, tuple[tuple[int, ...], Any]] = {}
    order = None
    for name in first:
        each: list[Any] = [part[name] for part in parts]
        forms = {*map(form_of, each)}
        form = forms.pop() if len(forms) == 1 else None
        if isinstance(form, Dense):
            dense[name] = form.shape, form.dtype
            continue
        order = inverse(np.concatenate(places)) if order is None else order
        columns[name] = _merged_column(each, form, order, memory)
        if columns[name] is None:
            return None
    outs = memory.columns(count, [*dense.values()])
    columns.update(zip(dense, outs, strict=True))
    for part, rows in zip(parts, places, strict=True):
        native.scatter([np.ascontiguousarray(part[name]) for name in dense], rows, outs, count)
    return columns


def _merged_column(
    parts: list[Any], form: Form | None, order: Integers, memory: Memory
) -> Column | None:
    if form is not None:
        assert not isinstance(form, Dense)
        return form.column(native.Spans.joined([*map(form.spans, parts)]).take(order), memory)
    kind = type(parts[0])
    if kind in (list, Objects) and all(type(part) is kind for part in parts):
        return taken(kind(value for part in parts for value in part), order)
    return None


def as_whole_examples(
    parts: Sequence[Columns], places: Sequence[Integers], memory: Memory, own_rows: bool = False
) -> Columns:
    """As `merged`, for any parts that have no deferred column."""
    examples = Objects([None] * sum(map(len, places)))
    for part, rows in zip(parts, places, strict=True):
        own = as_examples(part, len(rows), memory, own_rows=own_rows)
        for row, example in zip(rows.tolist(), own, strict=True):
            examples[row] = example
    return {ROOT: examples}

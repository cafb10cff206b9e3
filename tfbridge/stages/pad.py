"""`pad=` and `collate=`: the last step in making a batch."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from tfbridge.columns.copying import copied
from tfbridge.columns.kinds import Columns, Objects, Unequal, as_batch, as_examples, sliced
from tfbridge.columns.memory import Array, Memory
from tfbridge.columns.names import ROOT, field_of, no_such_field
from tfbridge.columns.padding import Axes, VaryingAxes, checked_axes, padded_along
from tfbridge.columns.sequences import (
    as_array,
    as_ragged,
    by_field,
    holds_sequences,
    in_rows,
    lengths_of,
    name_beside,
)
from tfbridge.errors import ArgumentError, RowError
from tfbridge.order.refs import Refs
from tfbridge.order.shares import Reader
from tfbridge.ragged import Ragged
from tfbridge.runtime.node import Change, Node, Traits
from tfbridge.runtime.passes import ReaderPass
from tfbridge.runtime.plan import Plan
from tfbridge.runtime.task import Loaded, Task, Unfinished
from tfbridge.stages.map import Map
from tfbridge.stages.slice import Slice

_TELLING_ROWS, _EXAMPLES_LOOKED_AT = 8, 32
_FIRST_AXIS_ONLY = (
    "bucket measures the first axis, and another one varies; move that to the front in a map, or "
    "bucket by another field"
)


def checked_pad(pad: Any, names: Collection[str] | None) -> Any:
    """A number, or a dict of them for some of these fields."""
    if pad is True:
        raise TypeError("pad is the value to pad with, as in pad=0, not True")
    if not isinstance(pad, Mapping):
        return _number(pad)
    for field in pad:
        if names is not None and field not in names:
            raise no_such_field(dict.fromkeys(names), field, "pad")
    return {field: _number(value) for field, value in pad.items()}


def _number(value: Any) -> float:
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if not isinstance(number, int | float) or (isinstance(number, int) and abs(number) >= 2**64):
        raise TypeError(f'pad is a number, or one for each field as in {{"ids": 0}}, not {value!r}')
    return number


def _rows(input: Node, refs: Refs, task: Task) -> Loaded:
    """Ranks regroup their last batches as examples, before either stage."""
    if task.regrouped:
        return Loaded(refs, {ROOT: Objects(task.regrouped.batch)})
    loaded = task.resolved(input, input.load(refs, task))
    if task.unfinished is not None and len(loaded):
        examples = as_examples(loaded.columns, len(loaded), task.scratch)
        task.unfinished.append(Unfinished(copied(examples), loaded.refs.table))
    return loaded


class Pad(Change):
    """Makes variable-length fields dense. A bucket's field, `lead`, is otherwise always Ragged."""

    name = "pad"

    def __init__(
        self, input: Node, pad: Any, axis: Any, lead: str | None = None, multiple: int = 1
    ) -> None:
        self._axes = VaryingAxes(checked_axes(axis), input.features())
        if self._axes.stated and pad is None:
            raise ValueError("axis says what to pad, so it needs pad= too")
        if lead:
            declared = None if input.changer(lead) else input.features().get(lead)
            shape = [*getattr(declared, "shape", ())]
            if self._axes.stated.get(lead, (0,)) != (0,) or (None in shape and shape[0]):
                raise ValueError(f"{lead!r}: {_FIRST_AXIS_ONLY}")
        self._records = input.input
        self._has_begun = [False]  # shared by its copies
        self._pad: Any = {} if pad is None else checked_pad(pad, input.field_names())
        self._lead, self._multiple = lead, multiple
        self._may_vary: dict[str, bool] = {}
        super().__init__(input)

    def own_traits(self) -> Traits:
        return replace(self.input.traits, maps_batches=True)

    def describe(self) -> list[str]:
        return []

    def load(self, refs: Refs, task: Task) -> Loaded:
        # The first batch shows which axes vary, so no other may overtake it.
        given = _rows(self.input, refs, task._replace(keeps_turn=not self._has_begun[0]))
        task.sizes.append(given.size())
        padded = task.sound(
            self, given, lambda rows: self._padded(rows, [0, len(rows)], task.memory)[0]
        )
        self._has_begun[0] = True
        task.turn.release()
        return padded

    def load_batches(
        self, refs: Refs, edges: list[int], task: Task
    ) -> tuple[Loaded, list[int], list[Any]]:
        given, edges = task.cut(self.input, refs, edges)
        if all(map(_is_simple, given.columns.values())):
            tables = self._padded(given, edges, task.memory)
        else:  # a batch's own rows decide its types and inner sizes
            parts = (given.take(np.arange(*own)) for own in pairwise(edges))
            tables = [
                self._padded(one, [0, len(one)], task.memory)[0] if len(one) else {}
                for one in parts
            ]
        pairs = zip(tables, pairwise(edges), strict=True)
        return (
            given,
            edges,
            [as_batch(one, task.memory) if start < stop else None for one, (start, stop) in pairs],
        )

    def _padded(self, rows: Loaded, edges: list[int], memory: Memory) -> list[Columns]:
        """A table for each batch."""
        given: dict[str, Any] = by_field(rows.columns, len(rows), memory)
        bounds = [*pairwise(edges)]
        is_named, columns = isinstance(self._pad, dict), dict[str, list[Any]]()
        if ROOT in given:
            raise TypeError("pad needs examples that are dicts, to add their lengths; map them so")
        for name in [*(self._pad if is_named else ()), *self._axes.stated]:
            if name not in given:
                raise no_such_field(given, name, "pad")
        for name, column in given.items():
            if _holds_tensors(column) and (not is_named or name in self._pad):
                column = Objects(column)
            elif not (name in self._pad if is_named else self._varies(name, column)):
                is_lead = name == self._lead and not _is_ragged(column) and holds_sequences(column)
                column = as_ragged(column, name) if is_lead else column
                columns[name] = [sliced(column, *own) for own in bounds]
                continue
            if (beside := name_beside(name, "_lengths")) in given:
                raise ValueError(
                    f"pad would add {beside!r}, which is a field already; rename that in a map"
                )
            value = self._pad[name] if is_named else self._pad
            column, axes = self._with_axes(name, column)
            if axes != (0,):
                # One batch, or several whose rows are all alike.
                dense, sizes = padded_along(column, axes, self._multiple, value, name, memory)
                columns[name] = [dense[start:stop] for start, stop in bounds]
                columns[beside] = [sizes[start:stop].copy() for start, stop in bounds]
                continue
            lengths = lengths_of(ragged := _as_nested(column, name))
            columns[beside] = [lengths[start:stop].copy() for start, stop in bounds]
            longest = (int(own.max(initial=0)) for own in columns[beside])
            widths = [length + -length % self._multiple for length in longest]
            columns[name] = _dense(ragged, edges, widths, value, name, memory)
            columns[beside] = columns.pop(beside)  # so that it follows its field
        return [dict(zip(columns, own, strict=True)) for own in zip(*columns.values(), strict=True)]

    def _with_axes(self, name: str, column: Any) -> tuple[Any, Axes]:
        if _is_ragged(column) or not holds_sequences(column):
            return column, (0,)
        if not isinstance(column, np.ndarray):
            column = Unequal(as_array(value, row, name) for row, value in enumerate(column))
        shapes = [array.shape for array in column]
        if len({*map(len, shapes)}) > 1 or len(shapes[0]) == 1:  # as an empty list has one axis
            return column, (0,)
        axes = self._axes.of(name, np.array(shapes), partial(self._first_shapes, name, len(shapes)))
        if name == self._lead and axes != (0,):
            raise RowError(ArgumentError, 0, _FIRST_AXIS_ONLY, name)
        return column, axes

    def _first_shapes(self, name: str, rows: int) -> list[Axes]:
        """In the first stored examples, where a batch's may agree by chance or by sorting.

        Every reader sees the same ones, wherever it starts. A generator cannot be read twice.
        """
        if self.has_generator() or (rows >= _TELLING_ROWS and not self._lead):
            return []
        plan = Plan(Slice(self._records.as_stored(), "take", _EXAMPLES_LOOKED_AT), threads=1)
        with closing(ReaderPass(plan, Reader(), 0, report_to=lambda _: None)) as items:
            examples = [one.value for one in items if one.value]
        return [tuple(np.shape(field_of(one, name, self.name))) for one in examples]

    def _varies(self, name: str, column: Any) -> bool:
        """The same for every batch, whatever lengths happen to meet in this one."""
        if name not in self._may_vary:
            self._may_vary[name] = name == self._lead or self.input.may_vary(name)
        return _is_ragged(column) or (self._may_vary[name] and holds_sequences(column))


def _is_ragged(column: Any) -> bool:
    return isinstance(column, Ragged) or (type(column) is Objects and type(column[0]) is Ragged)


def _holds_tensors(column: Any) -> bool:
    """As a source gives rows that vary along a later axis."""
    leaf = column
    while type(leaf) is list and leaf:
        leaf = leaf[0]
    return isinstance(leaf, torch.Tensor) and leaf.ndim > 0


def _is_simple(column: Any) -> bool:
    if _holds_tensors(column):
        return False
    return type(column.values if isinstance(column, Ragged) else column) in (np.ndarray, list)


def _as_nested(column: Any, name: str) -> Ragged:
    """As `as_ragged`, but the items of a row may differ in length too."""
    if not _is_ragged(column):
        return as_ragged(column, name)
    if isinstance(column, Ragged):
        return column
    items = Objects(item for row in column for item in row)
    inner = _as_nested(items, name) if items else np.empty((0, 0), np.int64)
    return Ragged(inner, np.cumsum([0, *map(len, column)]))


def _dense(
    ragged: Ragged, edges: list[int], widths: list[int], pad: float, name: str, memory: Memory
) -> list[Array]:
    """An array for the rows between each two edges."""
    values, starts, rows = ragged.values, ragged.offsets[:-1], np.diff(edges)
    if isinstance(values, Ragged):
        longest = int(np.diff(values.offsets).max(initial=0))
        (values,) = _dense(values, [0, len(values)], [longest], pad, name, memory)
    room = np.repeat(widths, rows)
    pieces = starts, np.cumsum(room) - room, ragged.offsets[1:] - starts
    ends = [0, *np.cumsum(rows * widths).tolist()]
    (flat,) = in_rows(values, pieces, (1, ends[-1]), pad, name, memory)
    shapes = zip(pairwise(ends), rows.tolist(), widths, strict=True)
    return [flat[start:stop].reshape(*shape, *flat.shape[1:]) for (start, stop), *shape in shapes]


class Collate(Map):
    """A user's function makes each batch of its list of examples."""

    name = "collate"

    def __init__(self, input: Node, function: Callable[[list[Any]], Any]) -> None:
        super().__init__(input, function, 1)

    def describe(self) -> list[str]:
        return []

    def argument(
        self, refs: Refs, task: Task, fields: Collection[str] | None
    ) -> tuple[Loaded, Any]:
        rows = _rows(self.input.input, refs, task._replace(memory=task.scratch))
        return rows, as_examples(rows.columns, len(rows), task.scratch) or None

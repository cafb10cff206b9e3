"""`pad=` and `collate=`: the last step in making a batch."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tfbridge.columns.copying import copied
from tfbridge.columns.kinds import Columns, Objects, as_examples
from tfbridge.columns.memory import Array, Memory
from tfbridge.columns.names import ROOT, Nested, no_such_field
from tfbridge.columns.sequences import as_ragged, by_field, holds_sequences, in_rows, lengths_of
from tfbridge.order.refs import Refs
from tfbridge.ragged import Ragged
from tfbridge.runtime.node import Change, Node, Traits
from tfbridge.runtime.task import Loaded, Task, Unfinished
from tfbridge.stages.map import Map


def checked_pad(pad: Any, names: Collection[str] | None) -> Any:
    """A number, or a dict of them for some of these fields."""
    if not isinstance(pad, Mapping):
        return _number(pad)
    for field in pad:
        if names is not None and field not in names:
            raise no_such_field(dict.fromkeys(names), field, "pad")
    return {field: _number(value) for field, value in pad.items()}


def _number(value: Any) -> float:
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if not isinstance(number, int | float):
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

    def __init__(self, input: Node, pad: Any, lead: str | None = None, multiple: int = 1) -> None:
        self._pad: Any = {} if pad is None else checked_pad(pad, input.field_names())
        self._lead, self._multiple = lead, multiple
        self._may_vary: dict[str, bool] = {}
        super().__init__(input)

    def own_traits(self) -> Traits:
        return replace(self.input.traits, maps_batches=True, rowwise=False)

    def describe(self) -> list[str]:
        return []

    def load(self, refs: Refs, task: Task) -> Loaded:
        given = _rows(self.input, refs, task._replace(keeps_turn=False))
        task.sizes.append(given.size())
        return task.sound(self, given, lambda rows: self._padded(rows, task.memory))

    def _padded(self, rows: Loaded, memory: Memory) -> Columns:
        given, columns = by_field(rows.columns, len(rows), memory), dict[str, Any]()
        is_named = isinstance(self._pad, dict)
        if ROOT in given:
            raise TypeError("pad needs examples that are dicts, to add their lengths; map them so")
        for name in self._pad if is_named else ():
            if name not in given:
                raise no_such_field(given, name, "pad")
        for name, column in given.items():
            is_padded = name in self._pad if is_named else self._varies(name, column)
            if not is_padded:
                is_lead = name == self._lead and not _is_ragged(column) and holds_sequences(column)
                columns[name] = as_ragged(column, name) if is_lead else column
                continue
            if (beside := _lengths_name(name)) in given:
                raise ValueError(
                    f"pad would add {beside!r}, which is a field already; rename that in a map"
                )
            lengths = lengths_of(ragged := _as_nested(column, name))
            width = int(lengths.max())
            # A function's field may have a fixed size, which rounding would spoil.
            if self._multiple > 1 and (
                is_named
                or _is_ragged(column)
                or lengths.min() < width
                or np.array_equal(lengths, lengths_of(given[self._lead or name]))
            ):
                width = -(-width // self._multiple) * self._multiple
            value = self._pad[name] if is_named else self._pad
            columns[name], columns[beside] = _dense(ragged, width, value, name, memory), lengths
        return columns

    def _varies(self, name: str, column: Any) -> bool:
        """The same for every batch, whatever lengths happen to meet in this one."""
        if name not in self._may_vary:
            self._may_vary[name] = name == self._lead or self.input.may_vary(name)
        return _is_ragged(column) or (self._may_vary[name] and holds_sequences(column))


def _is_ragged(column: Any) -> bool:
    return isinstance(column, Ragged) or (type(column) is Objects and type(column[0]) is Ragged)


def _as_nested(column: Any, name: str) -> Ragged:
    """As `as_ragged`, but the items of a row may differ in length too."""
    if not _is_ragged(column):
        return as_ragged(column, name)
    if isinstance(column, Ragged):
        return column
    items = Objects(item for row in column for item in row)
    inner = _as_nested(items, name) if items else np.empty((0, 0), np.int64)
    return Ragged(inner, np.cumsum([0, *map(len, column)]))


def _dense(ragged: Ragged, width: int, pad: float, name: str, memory: Memory) -> Array:
    values, starts = ragged.values, ragged.offsets[:-1]
    if isinstance(values, Ragged):
        values = _dense(values, int(np.diff(values.offsets).max(initial=0)), pad, name, memory)
    pieces = starts, np.arange(len(starts)) * width, ragged.offsets[1:] - starts
    return in_rows(values, pieces, (len(starts), width), pad, name, memory)


def _lengths_name(name: str) -> str:
    if isinstance(name, Nested):
        return Nested.of((*name.parts[:-1], f"{name.parts[-1]}_lengths"))
    return f"{name}_lengths"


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

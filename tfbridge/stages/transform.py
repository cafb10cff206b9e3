"""`transform`: `tb.vision` ops, which read images where they lie and write them in their place."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from tfbridge.columns.images import Encoded, as_clips, as_encoded, computed, holds_bytes
from tfbridge.columns.kinds import (
    Blaming,
    Collated,
    Column,
    Columns,
    Grouped,
    Objects,
    Scattered,
    Unequal,
    each_row,
    resolved,
)
from tfbridge.columns.memory import Array, Memory
from tfbridge.columns.names import ROOT, field_of, is_among, no_such_field, updated
from tfbridge.columns.tree import map_leaves
from tfbridge.errors import ArgumentError, RowError, one_of, whole_number
from tfbridge.order.random import record_words
from tfbridge.order.refs import Refs
from tfbridge.ragged import Ragged, is_variable, mark_variable
from tfbridge.runtime.node import Change, Node, Traits
from tfbridge.runtime.task import Loaded, Task
from tfbridge.vision.program import CHANNELS, Clips, Op, Program, compile_ops, looks_channels_first

_Group = tuple[int, tuple[str, ...], tuple[Op, ...]]  # its number, its fields and their ops


class Transform(Change):
    name = "transform"
    # For ops that draw nothing: the form of the last batch's fields, and their compiled programs.
    _latest: tuple[object, dict[str, _Repeatable]] = None, {}

    def __init__(
        self, input: Node, ops: Mapping[Any, Sequence[Op]], seed: int, layout: str | None
    ) -> None:
        one_of("layout", layout, (None, "channels_first", "channels_last"))
        if not isinstance(ops, Mapping):
            raise TypeError(f"transform takes {{field: [ops]}}, not {ops!r}")
        self._groups: list[_Group] = []
        for number, (fields, listed) in enumerate(ops.items()):
            own = tuple(listed) if isinstance(listed, Sequence) else (listed,)
            for op in own:
                if not isinstance(op, Op):
                    raise TypeError(f"{op!r} is not a tb.vision op; give functions to map()")
            self._groups.append((number, fields if isinstance(fields, tuple) else (fields,), own))
        self._seed, self._layout = whole_number("seed", seed, None), layout
        self.is_random = any(op.draws for _, _, own in self._groups for op in own)
        names = _names(self._groups)
        is_direct = len(set(names)) == len(names) and layout != "channels_first"
        self._repeats = is_direct and not self.is_random
        super().__init__(input)

    def own_traits(self) -> Traits:
        traits = replace(self.input.traits, rowwise=False)
        return traits.with_stream(self._seed, draws=self.is_random)

    def describe(self) -> list[str]:
        return [f"transform(seed={self._seed})"]

    def title(self) -> str:
        return f"transform({', '.join(map(str, dict.fromkeys(_names(self._groups))))})"

    def signature(self) -> object:
        exact = partial(map_leaves, lambda one: one.tolist() if hasattr(one, "tolist") else one)
        ops = [[(type(op).__name__, exact(vars(op))) for op in own] for _, _, own in self._groups]
        return [names for _, names, _ in self._groups], ops, self._layout

    def changer(self, field: str) -> str | None:
        return self.name if field in _names(self._groups) else self.input.changer(field)

    def may_vary(self, field: str) -> bool:
        return field not in _names(self._groups) and self.input.may_vary(field)

    def load(self, refs: Refs, task: Task) -> Loaded:
        groups, wanted = self._groups, task.fields
        if wanted is not None:
            groups = []
            for group in reversed(self._groups):
                if any(is_among(name, wanted) for name in group[1]):
                    groups, wanted = [group, *groups], [*wanted, *group[1]]
        given = self.input.load(refs, task._replace(fields=wanted, keeps_turn=False))
        if not groups:
            return given
        return task.sound(self, given, lambda rows: self._applied(groups, rows, task.memory))

    def _applied(self, groups: list[_Group], rows: Loaded, memory: Memory) -> Columns:
        names = _names(groups)
        columns, listed = _with_own_columns(rows, names)
        inputs: list[Any] = [columns[name] for name in names]
        form = [type(one) is Scattered and (len(rows), one.shape, one.dtype) for one in inputs]
        if self._repeats and all(form):
            known, compiled = self._latest
            if [names, form] != known:
                programs = self._programs(groups, columns, rows.refs, memory)
                compiled = {
                    name: _Repeatable(program, one.clips) for name, one, program in programs
                }
                self._latest = [names, form], compiled
            return columns | {name: compiled[name].result(columns[name], memory) for name in names}  # type: ignore[arg-type]
        for name, field, program in self._programs(groups, columns, rows.refs, memory):
            columns[name] = field.result(program)
        for name, are_variable in listed.items():
            if are_variable or isinstance(columns[name], Unequal):
                tensors = each_row(columns[name], memory)
                marks = are_variable and tensors[0].ndim == 4
                columns[name] = Objects(map(mark_variable, tensors) if marks else tensors)
        return columns

    def _programs(
        self, groups: list[_Group], columns: Columns, refs: Refs, memory: Memory
    ) -> Iterator[tuple[str, _Field, Program]]:
        stream = self.context.first_stream + self.input.traits.streams
        for group, names, ops in groups:
            draws = [
                record_words(self._seed, stream << 32 | group << 16 | place, refs, op.draws) / 2**32
                if op.draws
                else np.empty((len(refs), 0))
                for place, op in enumerate(ops)
            ]
            fields = [
                _Field(name, columns[name], len(refs), self._layout, memory) for name in names
            ]
            for place, program in _compiled(fields, ops, draws, len(refs)):
                yield names[place], fields[place], program


class _Field:
    """A column as a flat run of images or clips. Rows that hold lists of images are unpacked."""

    def __init__(
        self, name: str, column: Column, rows: int, layout: str | None, memory: Memory
    ) -> None:
        self._name, self._memory = name, memory
        self._levels: list[Grouped] = []
        self.rows = np.arange(rows)  # the row of each item
        if isinstance(column, list) and holds_bytes(column):
            with Blaming(name):
                column = as_encoded(column)
        while isinstance(column, Grouped):
            self._levels.append(column)
            self.rows = self.rows.repeat(np.diff(column.offsets))
            column = column.items
        # Decoded images are channels-last, whatever is said of arrays.
        self.is_channels_first = layout == "channels_first" and not isinstance(column, Encoded)
        with self.blamed():
            self._items = _channels_last(column, memory) if self.is_channels_first else column
            self.clips = as_clips(self._items, memory)
            if layout is None and self.clips.rank > 2 and not isinstance(column, Encoded):
                _check_layout(self.clips)

    def beside(self, rows: Array, lead: _Field) -> Clips:
        """Stands for this field in those records: with its first item's size, or else `lead`'s."""
        sizes = lead.clips.sizes.copy()
        sizes[self.rows[::-1]] = self.clips.sizes[::-1]
        return replace(self.clips, sizes=sizes[rows])

    def result(self, program: Program) -> Column:
        with self.blamed():
            column = computed(program, self.clips, self._items, self._memory)
        with Blaming(self._name):
            for level in reversed(self._levels):
                column = level.around(column)
        return column

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except RowError as error:
            error.row, error.field = int(self.rows[error.row]) if len(self.rows) else 0, self._name
            raise


def _channels_last(column: Any, memory: Memory) -> Any:
    column = resolved(column, memory)
    if isinstance(column, Ragged):
        return Ragged(_channels_last(column.values, memory), column.offsets)
    if isinstance(column, Unequal):
        return Unequal(np.moveaxis(one, -3, -1) if one.ndim > 2 else one for one in column)
    return np.moveaxis(column, -3, -1) if getattr(column, "ndim", 0) > 3 else column


def _check_layout(clips: Clips) -> None:
    for row in np.flatnonzero(clips.sizes[:, CHANNELS] > 4).tolist():
        if looks_channels_first(shape := clips.sizes[row, -clips.rank :].tolist()):
            raise RowError(
                ArgumentError,
                row,
                f"{shape} seems to have its channels first. Give transform "
                'layout="channels_first", or layout="channels_last" if the last axis is channels',
            )


class _Repeatable:
    """Ops that draw nothing, compiled once for all batches of one shape."""

    def __init__(self, program: Program, clips: Clips) -> None:
        self._transformer, self._dtype = program.transformer(clips), program.dtype
        self._shape = len(clips.sizes), *program.shapes()[0].tolist()

    def result(self, column: Scattered, memory: Memory) -> Array:
        out = memory.empty(self._shape, self._dtype)
        self._transformer.run(column.spans, out)
        return out


def _compiled(
    fields: list[_Field], ops: Sequence[Op], draws: list[Array], count: int
) -> Iterator[tuple[int, Program]]:
    # Fields whose items pair up are cropped in step. So are others, such as an image and its
    # masks, if the first has one item for each record; otherwise they only share the draws.
    paired: dict[bytes, list[int]] = {}
    for place, field in enumerate(fields):
        paired.setdefault(field.rows.tobytes(), []).append(place)
    lead = fields[0] if np.array_equal(fields[0].rows, np.arange(count)) else None
    for own in paired.values():
        rows, places = fields[own[0]].rows, range(len(fields)) if lead else own
        clips = [
            fields[at].clips if at in own or not lead else fields[at].beside(rows, lead)
            for at in places
        ]
        with fields[own[0]].blamed():
            programs = compile_ops(ops, clips, [one[rows] for one in draws], places, len(fields))
        for program in (one for one in programs if one.place in own):
            field = fields[program.place]
            program.channels_first |= field.is_channels_first and program.rank > 2
            yield program.place, program


def _with_own_columns(rows: Loaded, names: list[str]) -> tuple[Columns, dict[str, bool]]:
    """The columns, with one for each name, taken out of a user's values where it lay in them.

    For each that came from single examples, also whether those have a variable length.
    """
    columns, listed = dict(rows.columns), {}
    for name in names:
        whole = columns.get(ROOT)
        if name in columns:
            pass
        elif isinstance(whole, Collated):
            columns[name] = _of_batch(name, _field(whole.batch, name), len(rows))
        elif isinstance(whole, Objects):
            columns[name] = Objects(_field(example, name) for example in whole)
            columns[ROOT] = Objects(updated(example, {name: None}) for example in whole)
        else:
            raise no_such_field(columns, name, "transform")
        if isinstance(values := columns[name], Objects):
            columns[name], listed[name] = _listed(values), all(map(is_variable, values))
    return columns, listed


def _field(item: Any, name: str) -> Any:
    if isinstance(value := field_of(item, name, "transform"), Mapping):
        raise no_such_field(item, name, "transform")
    return value


def _of_batch(name: str, value: Any, count: int) -> Column:
    if len(value) != count:
        raise ValueError(
            f"{name!r} has {len(value)} rows in a batch of {count} records; put transform "
            "before the map that changed it"
        )
    if isinstance(value, Ragged):
        return Ragged(_array(value.values), _array(value.offsets))
    return _listed(value) if isinstance(value, list | tuple) else _array(value)


def _listed(rows: Sequence[Any]) -> Column:
    return list(rows) if holds_bytes(list(rows)) else Unequal(map(_array, rows))


def _names(groups: list[_Group]) -> list[str]:
    return [name for _, names, _ in groups for name in names]


def _array(value: Any) -> Array:
    return value.detach().numpy() if isinstance(value, torch.Tensor) else np.asarray(value)

"""Applies a `transform` stage to columns, examples or a batch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from tfbridge.errors import ArgumentError, RowError
from tfbridge.order.random import record_words
from tfbridge.order.refs import Refs
from tfbridge.ragged import Ragged, is_variable, mark_variable
from tfbridge.runtime.columns import (
    Blaming,
    Column,
    Columns,
    Grouped,
    Rows,
    Scattered,
    Unequal,
    as_batch,
    as_examples,
    leaves,
    resolved,
)
from tfbridge.runtime.images import Encoded, as_clips, as_encoded, computed, holds_bytes
from tfbridge.runtime.memory import Array, Memory
from tfbridge.runtime.plan import Transform
from tfbridge.vision.program import CHANNELS, Clips, Program, compile_ops, looks_channels_first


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
    if isinstance(column, Rows):
        return Rows(_channels_last(column.values, memory), column.offsets)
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


class FusedTransform:
    """A stage that reads a source's columns, batch after batch."""

    def __init__(self, stage: Transform, stream: int) -> None:
        self._stage, self._stream = stage, stream
        self._names = _names(stage)
        draws = any(op.draws for _, ops in stage.groups for op in ops)
        is_direct = len(set(self._names)) == len(self._names) and stage.layout != "channels_first"
        self._repeats = not draws and is_direct
        self._latest: tuple[object, dict[str, _Repeatable]] = None, {}

    def apply(self, columns: Columns, refs: Refs, memory: Memory) -> Columns:
        inputs: list[Any] = [columns.get(name) for name in self._names]
        form = [type(one) is Scattered and (len(refs), one.shape, one.dtype) for one in inputs]
        if not (self._repeats and all(form)):
            return transform_columns(self._stage, self._stream, columns, refs, memory)
        known, compiled = self._latest
        if form != known:
            programs = _programs(self._stage, self._stream, columns, refs, memory)
            compiled = {name: _Repeatable(program, one.clips) for name, one, program in programs}
            self._latest = form, compiled
        for name, column in zip(self._names, inputs, strict=True):
            columns[name] = compiled[name].result(column, memory)
        return columns


def transform_columns(
    stage: Transform, stream: int, columns: Columns, refs: Refs, memory: Memory
) -> Columns:
    columns = dict(columns)
    for name, field, program in _programs(stage, stream, columns, refs, memory):
        columns[name] = field.result(program)
    return columns


def _programs(
    stage: Transform, stream: int, columns: Columns, refs: Refs, memory: Memory
) -> Iterator[tuple[str, _Field, Program]]:
    for group, (names, ops) in enumerate(stage.groups):
        draws = [
            record_words(stage.seed, stream << 32 | group << 16 | place, refs, op.draws) / 2**32
            if op.draws
            else np.empty((len(refs), 0))
            for place, op in enumerate(ops)
        ]
        fields = [_Field(n, _field(columns, n), len(refs), stage.layout, memory) for n in names]
        # Fields whose items pair up are cropped in step. So are others, such as an image and its
        # masks, if the first has one item for each record; otherwise they only share the draws.
        paired: dict[bytes, list[int]] = {}
        for place, field in enumerate(fields):
            paired.setdefault(field.rows.tobytes(), []).append(place)
        lead = fields[0] if np.array_equal(fields[0].rows, np.arange(len(refs))) else None
        for own in paired.values():
            rows, places = fields[own[0]].rows, range(len(fields)) if lead else own
            clips = [
                fields[at].clips if at in own or not lead else fields[at].beside(rows, lead)
                for at in places
            ]
            with fields[own[0]].blamed():
                programs = compile_ops(
                    ops, clips, [one[rows] for one in draws], places, len(fields)
                )
            for program in (one for one in programs if one.place in own):
                field = fields[program.place]
                program.channels_first |= field.is_channels_first and program.rank > 2
                yield names[program.place], field, program


def transform_examples(stage: Transform, stream: int, examples: list[Any], refs: Refs) -> list[Any]:
    names, memory = _names(stage), Memory()
    columns: Columns = {
        name: _listed([_field(example, name) for example in examples]) for name in names
    }
    changed = as_examples(
        transform_columns(stage, stream, columns, refs, memory), len(refs), memory
    )
    for example, new in zip(examples, changed, strict=True):
        for name in names:
            if is_variable(_field(example, name)) and new[name].ndim == 4:
                mark_variable(new[name])
    return [_updated(example, new) for example, new in zip(examples, changed, strict=True)]


def only_decodes(stage: Transform, examples: list[Any]) -> bool:
    """Whether all that the stage reads is encoded, and so can be batched before it runs."""
    return all(holds_bytes(_field(one, name)) for name in _names(stage) for one in examples)


def transform_batch(stage: Transform, stream: int, batch: Any, refs: Refs, memory: Memory) -> Any:
    columns: Columns = {}
    for name in _names(stage):
        value = _field(batch, name)
        if len(value) != len(refs):
            raise ValueError(
                f"{name!r} has {len(value)} rows in a batch of {len(refs)} records; put transform "
                "before the map that changed it"
            )
        if isinstance(value, Ragged):
            columns[name] = Rows(_array(value.values), _array(value.offsets))
        else:
            columns[name] = _listed(value) if isinstance(value, list | tuple) else _array(value)
    changed = transform_columns(stage, stream, columns, refs, memory)
    return _updated(batch, as_batch(changed, memory))


def _listed(rows: Sequence[Any]) -> Column:
    return list(rows) if holds_bytes(rows) else Unequal(map(_array, rows))


def _names(stage: Transform) -> list[str]:
    return [name for names, _ in stage.groups for name in names]


def _keys(item: Any, name: str) -> tuple[str, ...]:
    """The keys that lead to a field through nested dicts; none if it is not there."""
    if not isinstance(item, Mapping):
        return ()
    if name in item:
        return () if isinstance(item[name], Mapping) else (name,)
    for key, inner in item.items():
        leads_there = isinstance(name, str) and name.startswith(f"{key}/")
        if leads_there and (rest := _keys(inner, name.removeprefix(f"{key}/"))):
            return (key, *rest)
    return ()


def _field(item: Any, name: str) -> Any:
    keys = _keys(item, name)
    if not keys:
        has = [*dict(leaves(item))] if isinstance(item, Mapping) else type(item).__name__
        raise ValueError(f"transform names the field {name!r}, but its input is {has}")
    for key in keys:
        item = item[key]
    return item


def _updated(item: Any, fields: Mapping[str, Any]) -> Any:
    """A copy with these fields replaced. The dicts on the way may be shared, so they are copied."""
    copy = dict(item)
    for name, value in fields.items():
        *parents, last = _keys(item, name)
        branch = copy
        for key in parents:
            branch[key] = dict(branch[key])
            branch = branch[key]
        branch[last] = value
    return copy


def _array(value: Any) -> Array:
    return value.detach().numpy() if isinstance(value, torch.Tensor) else np.asarray(value)

"""Applies a `transform` stage to columns, examples or a batch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from tfbridge.errors import RowError
from tfbridge.order.random import record_words
from tfbridge.order.refs import Refs
from tfbridge.ragged import Ragged, is_variable, mark_variable
from tfbridge.runtime.columns import (
    Column,
    Columns,
    Grouped,
    Rows,
    Unequal,
    as_batch,
    as_examples,
    blaming,
)
from tfbridge.runtime.images import as_clips, computed
from tfbridge.runtime.memory import Array, Memory
from tfbridge.runtime.plan import Transform
from tfbridge.vision.program import Program, compile_ops


class _Field:
    """A column as a flat run of images or clips. Rows that hold lists of images are unpacked."""

    def __init__(self, name: str, column: Column, rows: int, memory: Memory) -> None:
        self._name, self._memory = name, memory
        self._levels: list[Grouped] = []
        self.rows = np.arange(rows)  # the row of each item
        while isinstance(column, Grouped):
            self._levels.append(column)
            self.rows = self.rows.repeat(np.diff(column.offsets))
            column = column.items
        self._items = column
        with self.blamed():
            self.clips = as_clips(column, memory)

    def result(self, program: Program) -> Column:
        with self.blamed():
            column = computed(program, self.clips, self._items, self._memory)
        with blaming(self._name):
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


def transform_columns(
    stage: Transform, stream: int, columns: Columns, refs: Refs, memory: Memory
) -> Columns:
    columns = dict(columns)
    for group, (names, ops) in enumerate(stage.groups):
        draws = [
            record_words(stage.seed, stream << 32 | group << 16 | place, refs, op.draws) / 2**32
            for place, op in enumerate(ops)
        ]
        # Fields whose items pair up are cropped in step; any others only share the draws.
        paired: dict[bytes, dict[str, _Field]] = {}
        for name in names:
            field = _Field(name, _field(columns, name), len(refs), memory)
            paired.setdefault(field.rows.tobytes(), {})[name] = field
        for fields in paired.values():
            first = next(iter(fields.values()))
            with first.blamed():
                clips = [field.clips for field in fields.values()]
                programs = compile_ops(ops, clips, [own[first.rows] for own in draws])
            for (name, field), program in zip(fields.items(), programs, strict=True):
                columns[name] = field.result(program)
    return columns


def transform_examples(stage: Transform, stream: int, examples: list[Any], refs: Refs) -> list[Any]:
    names, memory = _names(stage), Memory()
    columns: Columns = {
        name: Unequal(_array(_field(example, name)) for example in examples) for name in names
    }
    changed = as_examples(
        transform_columns(stage, stream, columns, refs, memory), len(refs), memory
    )
    for example, new in zip(examples, changed, strict=True):
        for name in names:
            if is_variable(example[name]) and new[name].ndim == 4:
                mark_variable(new[name])
    return [{**example, **new} for example, new in zip(examples, changed, strict=True)]


def transform_batch(stage: Transform, stream: int, batch: Any, refs: Refs) -> Any:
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
            columns[name] = (
                Unequal(map(_array, value)) if isinstance(value, list) else _array(value)
            )
    memory = Memory()
    return {**batch, **as_batch(transform_columns(stage, stream, columns, refs, memory), memory)}


def _names(stage: Transform) -> list[str]:
    return [name for names, _ in stage.groups for name in names]


def _field(item: Any, name: str) -> Any:
    if not isinstance(item, Mapping) or name not in item:
        has = list(item) if isinstance(item, Mapping) else type(item).__name__
        raise ValueError(f"transform names the field {name!r}, but its input is {has}")
    return item[name]


def _array(value: Any) -> Array:
    return value.detach().numpy() if isinstance(value, torch.Tensor) else np.asarray(value)

"""Applies a `transform` stage to columns, examples or a batch."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from tfbridge import native
from tfbridge.errors import RowError, SchemaError
from tfbridge.order.random import record_words
from tfbridge.order.refs import Refs
from tfbridge.ragged import Ragged, is_variable, mark_variable
from tfbridge.runtime.columns import (
    Column,
    Columns,
    Rows,
    Scattered,
    Unequal,
    as_batch,
    as_examples,
    resolved,
)
from tfbridge.runtime.memory import Array, Memory
from tfbridge.runtime.plan import Transform
from tfbridge.vision.program import Clips, compile_ops, run

_NO_DRAWS = np.empty((0, 0))


def transform_columns(
    stage: Transform, stream: int, columns: Columns, refs: Refs, memory: Memory
) -> Columns:
    columns = dict(columns)
    for group, (names, ops) in enumerate(stage.groups):
        streams = range(stream << 32 | group << 16, 2**64)
        draws = [
            record_words(stage.seed, own, refs, op.draws) / 2**32 if op.draws else _NO_DRAWS
            for own, op in zip(streams, ops, strict=False)
        ]
        leader = None
        for name in names:
            try:
                clips = _as_clips(_field(columns, name), memory)
                program = compile_ops(ops, clips, draws, leader)
                values = run(program, clips, memory.empty)
            except RowError as error:
                error.field = name
                raise
            columns[name] = _as_column(values, program.shapes(), isinstance(columns[name], Rows))
            leader = leader or program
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


def _as_clips(column: Column, memory: Memory) -> Clips:
    if isinstance(column, Scattered):
        return Clips.alike(column.spans, column.shape, column.dtype)
    column = resolved(column, memory)
    if isinstance(column, np.ndarray):
        offsets = np.arange(len(column) + 1) * column[0].nbytes
        spans = native.Spans.cut(np.ascontiguousarray(column), offsets)
        return Clips.alike(spans, column.shape[1:], column.dtype)
    if isinstance(column, Rows) and isinstance(column.values, np.ndarray):
        bounds = pairwise(column.offsets.tolist())
        column = Unequal(column.values[start:stop] for start, stop in bounds)
    if not isinstance(column, Unequal):
        raise RowError(SchemaError, 0, "transform needs an image, and this field is not an array")
    return Clips.of(column)


def _as_column(values: Array, shapes: Array, ragged: bool) -> Column:
    """Give shapes to results that lie end to end."""
    if ragged and shapes.shape[1] == 4 and (shapes[:, 1:] == shapes[0, 1:]).all():
        offsets = np.concatenate([[0], np.cumsum(shapes[:, 0])])
        return Rows(values.reshape(offsets[-1], *shapes[0, 1:]), offsets)
    if (shapes == shapes[0]).all():
        return values.reshape(len(shapes), *shapes[0])
    parts = np.split(values, np.cumsum(shapes.prod(axis=1))[:-1])
    return Unequal(part.reshape(shape) for part, shape in zip(parts, shapes, strict=True))

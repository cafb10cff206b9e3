"""Turns loaded rows into records that can wait in a buffer, each alone, and back.

Numbers and encoded files become bytes, with no Python object for each row. A `Layout` says how
to read them. What is left, such as text, is one tuple for each row.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from tfbridge import native
from tfbridge.columns.collate import is_plain
from tfbridge.columns.kinds import (
    Column,
    Columns,
    FileBytes,
    Given,
    Grouped,
    Objects,
    Unequal,
    as_examples,
    joined,
)
from tfbridge.columns.memory import Memory
from tfbridge.columns.names import ROOT, Nested, parts_of
from tfbridge.ragged import Ragged, is_variable

# A user's larger arrays stay as they are: they may be overlapping views, and each costs little more
# as an object. So do examples that come a few at a time.
_LARGEST_PACKED_BYTES = 4096
_FEWEST_PACKED = 4


class Dense(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class Variable(NamedTuple):
    """A Ragged, whose items have this type and shape."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    item_bytes: int

    def spans(self, column: Ragged) -> native.Spans:
        values = np.ascontiguousarray(column.values)
        return native.Spans.cut(values, column.offsets * self.item_bytes)

    def column(self, spans: native.Spans, memory: Memory) -> Column:
        offsets = np.zeros(len(spans) + 1, np.int64)
        np.cumsum(spans.sizes() // self.item_bytes, out=offsets[1:])
        return Ragged(joined(spans, (int(offsets[-1]), *self.shape), self.dtype, memory), offsets)


class Files(NamedTuple):
    model: FileBytes  # with no files

    def spans(self, column: FileBytes) -> native.Spans:
        return column.spans()

    def column(self, spans: native.Spans, memory: Memory) -> Column:
        return replace(self.model, files=spans)


class FileLists(NamedTuple):
    """Each row is its number of files, where each starts and the last ends, and their bytes."""

    items: Files
    fixed: bool

    def spans(self, column: Any) -> native.Spans:
        images, rows = column.items.spans(), []
        for start, stop in pairwise(column.offsets.tolist()):
            own = images.take(np.arange(start, stop))
            head = np.cumsum([0, 8 * (len(own) + 2), *own.sizes()])
            head[0] = len(own)
            rows.append(row := np.empty(head[-1], np.uint8))
            row[: head.nbytes] = head.view(np.uint8)
            own.join_into(row[head.nbytes :])
        return native.Spans.of(rows)

    def column(self, spans: native.Spans, memory: Memory) -> Column:
        parts = []
        for row in spans.copies():
            offsets = np.frombuffer(row, np.int64, int.from_bytes(row[:8], "little") + 1, 8)
            parts.append(native.Spans.cut(row, offsets))
        images: Any = self.items.column(native.Spans.joined(parts), memory)
        return Grouped(images, np.cumsum([0, *map(len, parts)]), self.fixed)


Form: TypeAlias = Dense | Variable | Files | FileLists


def form_of(column: Column) -> Form | None:
    """How a column's rows lie in bytes, if they do."""
    if isinstance(column, np.ndarray):
        return None if column.dtype.hasobject else Dense(column.dtype, column.shape[1:])
    if isinstance(column, FileBytes):
        return Files(replace(column, files=()))
    if isinstance(column, Grouped) and isinstance(column.items, FileBytes):
        return FileLists(Files(replace(column.items, files=())), column.fixed)
    if isinstance(column, Ragged) and isinstance(items := form_of(column.values), Dense):
        size = items.dtype.itemsize * math.prod(items.shape)
        return Variable(*items, size) if size else None
    return None


class _Field(NamedTuple):
    parts: tuple[str, ...]
    name: str
    form: Form | type  # the class of a column that stays objects
    kind: type | None = None  # of a user's values, if they were not tensors


Layout: TypeAlias = tuple[_Field, ...]


class Packed(NamedTuple):
    layout: Layout
    data: native.Records
    objects: Sequence[tuple[Any, ...]] | None


def packed(columns: Columns, count: int, memory: Memory) -> Packed:
    """Only files are left encoded. Any other deferred column must have been resolved."""
    kinds: dict[str, type | None] = {}
    if ROOT in columns or not all(map(_is_packable, columns.values())):
        examples = as_examples(columns, count, memory, own_rows=True)
        columns = {}
        for name, column, kinds[name] in _columns_of(examples, ()):
            columns[name] = column
    layout, dense, others, objects = [], [], [], []
    for name, column in columns.items():
        form: Any = form_of(column)
        layout.append(_Field(parts_of(name), name, form or type(column), kinds.get(name)))
        if isinstance(form, Dense):
            dense.append(np.ascontiguousarray(column))
        elif form:
            others.append(form.spans(column))
        else:
            objects.append([*map(np.array, column)] if isinstance(column, Unequal) else column)
    data = native.Records.packed(count, dense, others)
    return Packed(tuple(layout), data, [*zip(*objects, strict=True)] if objects else None)


def _is_packable(column: Column) -> bool:
    return isinstance(column, list) or form_of(column) is not None


def unpacked(rows: Packed, memory: Memory, *, for_batch: bool) -> Columns:
    """`for_batch` gives a user's values as `collate` would, and otherwise they are as they were."""
    count = len(rows.data)
    columns: dict[str, Any] = dict.fromkeys(field.name for field in rows.layout)
    kinds = {
        name: (form.shape, form.dtype) for _, name, form, _ in rows.layout if type(form) is Dense
    }
    dense = memory.columns(count, [*kinds.values()])
    columns.update(zip(kinds, dense, strict=True))
    varying = sum(isinstance(field.form, Variable | Files | FileLists) for field in rows.layout)
    others = iter(native.unpack(rows.data.spans(), dense, varying))
    objects = zip(*(() if rows.objects is None else rows.objects), strict=True)
    for _, name, form, kind in rows.layout:
        if isinstance(form, type):
            columns[name] = form(next(objects))
        elif not isinstance(form, Dense):
            columns[name] = form.column(next(others), memory)
        elif kind:
            columns[name] = Given(columns[name], kind).column(for_batch=for_batch)
    return columns


def _columns_of(values: list[Any], keys: tuple[str, ...]) -> Iterator[tuple[str, Column, Any]]:
    """Each field of some examples, with the class to give its values back as."""
    first, name = values[0], keys[0] if len(keys) == 1 else Nested.of(keys)
    kind = type(first) if len({*map(type, values)}) == 1 and len(values) >= _FEWEST_PACKED else None
    if kind is dict and _have_same_names(values):
        for key in first:
            yield from _columns_of([value[key] for value in values], (*keys, key))
    elif not keys:
        yield ROOT, Objects(values), None
    elif kind is None or (column := _as_column(values, kind)) is None:
        yield name, Objects(values), None
    else:
        yield name, column, None if kind is torch.Tensor else kind


def _have_same_names(dicts: list[dict[Any, Any]]) -> bool:
    names = tuple(dicts[0])
    are_plain = all(type(name) is str and "/" not in name for name in names)
    return bool(names) and are_plain and all(tuple(one) == names for one in dicts)


def _is_bare(tensor: torch.Tensor) -> bool:
    """With no attribute of a user's."""
    return is_plain(tensor) and len(vars(tensor)) == is_variable(tensor)


def _as_column(values: list[Any], kind: type) -> Column | None:
    if kind in (bool, int, float) or issubclass(kind, np.number | np.bool_):
        numbers = np.array(values)
        return numbers if numbers.dtype == np.dtype(kind) and numbers.dtype.kind != "m" else None
    if kind not in (np.ndarray, torch.Tensor):
        return None
    if kind is torch.Tensor and not all(map(_is_bare, values)):
        return None
    forms = {(value.dtype, value.shape, is_variable(value)) for value in values}
    if max(value.nbytes for value in values) > _LARGEST_PACKED_BYTES:
        return None
    if kind is np.ndarray:
        is_sound = len(forms) == 1 and values[0].dtype.kind in "biufc" and values[0].dtype.isnative
        return np.array(values) if is_sound else None
    try:
        if len({(dtype, shape[1:]) for dtype, shape, _ in forms}) > 1:
            return None
        if all(variable and shape for _, shape, variable in forms):
            ragged = Ragged(torch.cat(values).numpy(), np.cumsum([0, *map(len, values)]))
            return ragged if form_of(ragged) else None
        return torch.stack(values).numpy() if len(forms) == 1 else None
    except TypeError:  # NumPy has no such type
        return None

"""Parses a batch of payloads into columns."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from tfbridge import native
from tfbridge.columns.images import Encoded
from tfbridge.columns.kinds import Blaming, Column, Columns, Grouped, grouped, row_of
from tfbridge.columns.memory import BFLOAT16, Array, Memory, numpy_dtype
from tfbridge.columns.sounds import Sounds
from tfbridge.encoding.example import encode_default
from tfbridge.errors import RowError, SchemaError
from tfbridge.features import (
    BYTES_LIST,
    FLOAT_LIST,
    INT_LIST,
    Audio,
    Bytes,
    Feature,
    FeatureList,
    Float,
    Image,
    Int,
    ListFeature,
    Raw,
    SerializedTensor,
    StringIds,
    Text,
    cell_of,
    dtype_name,
)
from tfbridge.sources.example import arrays
from tfbridge.sources.example.mismatch import explain
from tfbridge.storage.framing import MAX_RECORD_BYTES


class _Field:
    """One declaration, as the native parser needs it."""

    def __init__(self, name: str, declared: Feature, declarable: bool) -> None:
        self.name, self._declarable = name, declarable
        self.sequence = isinstance(declared, FeatureList)
        self.cell = cell = cell_of(declared)
        # A Raw or SerializedTensor is one bytes value, whatever its shape.
        one_value = isinstance(cell, Raw | SerializedTensor)
        self.variable = cell.variable and not one_value
        self.shape = () if one_value else cell.fixed_shape
        ids = cell.converter() if isinstance(cell, StringIds) else None
        self.is_numeric = cell.kind != BYTES_LIST or ids is not None
        self.direct = self.is_numeric and not self.sequence and not self.variable
        self.stored = np.dtype(np.float32 if cell.kind == FLOAT_LIST else np.int64)
        self.dtype = numpy_dtype(cell.dtype) if isinstance(cell, Int | Float) else self.stored
        self.converted = self.dtype != self.stored
        default = cell.default if isinstance(cell, ListFeature) else None
        if default == () and not self.variable and not self.sequence:
            raise ValueError(f"the default of {name!r} is empty, so it does not fill {cell.shape}")
        fallback = None if default is None else encode_default(name, default, cell)
        count = math.prod(self.shape)
        if count > MAX_RECORD_BYTES:
            raise ValueError(f"no record can hold the {count:,} values of {name!r}, {cell!r}")
        self.spec = (name.encode(), cell.kind, self.sequence, self.variable, count, fallback, ids)

    def allocate(self, rows: int, memory: Memory) -> Array:
        allocate = memory.scratch if self.converted else memory.empty
        return allocate((rows, *self.shape), self.stored)

    def misfit(self, row: int, problem: str, declaration: str) -> RowError:
        advice = f"; declare {declaration}" if self._declarable else ""
        return RowError(SchemaError, row, problem + advice, self.name)


class ExampleParser:
    """`inferred` schemas also refuse new keys, which would otherwise be lost unnoticed. Errors
    advise a declaration only if the user's dataset takes one."""

    def __init__(
        self, features: Mapping[str, Feature], *, inferred: bool = False, declarable: bool = True
    ) -> None:
        self._features, self._inferred, self._declarable = features, inferred, declarable
        self._fields = [_Field(name, one, declarable) for name, one in features.items()]
        self._direct = [field.name for field in self._fields if field.direct]
        self.has_fixed_sizes = len(self._direct) == len(self._fields)
        scalars = (one for one in self._fields if one.direct and math.prod(one.shape) == 1)
        self._scalar_words = -(-sum(field.stored.itemsize for field in scalars) // 8)
        self._alike: dict[tuple[tuple[int, ...], np.dtype[Any]], list[str]] = {}
        for field in self._fields:
            if field.direct:
                self._alike.setdefault((field.shape, field.stored), []).append(field.name)
        self._unfinished = [
            (index, field)
            for index, field in enumerate(self._fields)
            if field.converted or not field.direct
        ]
        self._native = native.Parser([field.spec for field in self._fields], inferred)

    def parse(self, records: native.Spans, memory: Memory) -> Columns:
        columns = self._outputs(len(records), memory)
        try:
            parsed = self._native.parse(records, [*map(columns.__getitem__, self._direct)])
            for index, field in self._unfinished:
                if field.direct:
                    columns[field.name] = _converted(field, columns[field.name], memory)
                else:
                    columns[field.name] = _gathered(field, parsed, index, len(records), memory)
        except native.Fault as fault:
            row, problem, column, found, step = fault.args
            name = self._fields[column].name if column >= 0 else None
            if problem == "word":
                raise self._unknown_word(records, row, column, found, step, memory) from None
            raise explain(
                records[row],
                row,
                problem,
                name,
                found,
                step,
                self._features,
                self._inferred,
                self._declarable,
            ) from None
        return columns

    def parse_feed(self, feed: native.Feed, memory: Memory) -> Columns | None:
        """Read, check and parse in one call, if `has_fixed_sizes`. None at any fault."""
        columns = self._outputs(len(feed), memory)
        scratch = memory.scratch((len(feed), self._scalar_words), np.int64)
        if not self._native.parse_feed(feed, [*columns.values()], scratch):
            return None
        for _, field in self._unfinished:
            columns[field.name] = _converted(field, columns[field.name], memory)
        return columns

    def _unknown_word(
        self, records: native.Spans, row: int, column: int, place: int, step: int, memory: Memory
    ) -> RowError:
        field, strings = self._fields[column], Bytes((None,))
        as_bytes = ExampleParser({field.name: FeatureList(strings) if field.sequence else strings})
        own: Any = as_bytes.parse(records.take(np.array([row])), memory)[field.name]
        word = (own[0][step] if field.sequence else own[0])[place].decode(errors="backslashreplace")
        problem = f"{word!r:.200} is not in the vocabulary; add it, or give oov=1"
        return RowError(SchemaError, row, problem, field.name)

    def _outputs(self, rows: int, memory: Memory) -> dict[str, Any]:
        columns: dict[str, Any] = dict.fromkeys(self._features)
        for (shape, dtype), names in self._alike.items():
            columns.update(
                zip(names, memory.empties(len(names), (rows, *shape), dtype), strict=True)
            )
        return columns

    def first_misfit(self, records: native.Spans) -> int | None:
        """The first record that does not hold what is declared."""
        direct = (field for field in self._fields if field.direct)
        outputs = [np.empty((len(records), *field.shape), field.stored) for field in direct]
        try:
            self._native.parse(records, outputs)
        except native.Fault as fault:
            return int(fault.args[0])
        return None


def _gathered(
    field: _Field, parsed: native.Parsed, index: int, rows: int, memory: Memory
) -> Column:
    """A column whose size was not known before parsing."""
    if not field.variable and not field.sequence:
        with Blaming(field.name):
            return _items(field, parsed, index, rows, memory)
    value_offsets, cell_offsets = parsed.value_offsets(index), parsed.cell_offsets(index)
    item_offsets = value_offsets // math.prod(field.shape)
    try:
        items = _items(field, parsed, index, int(item_offsets[-1]), memory)
    except RowError as error:
        error.row, error.field = row_of(item_offsets[cell_offsets], error.row), field.name
        raise
    cells = grouped(items, item_offsets) if field.variable else items
    if field.variable and field.cell.shape[0] is not None:
        cells = arrays.reshaped_rows(cells, field.cell.shape, memory)
    return grouped(cells, cell_offsets) if field.sequence else cells


def _items(field: _Field, parsed: native.Parsed, index: int, count: int, memory: Memory) -> Column:
    """All of a column's values, in rows of the declared fixed shape."""
    cell = field.cell
    if field.is_numeric:
        numbers = field.allocate(count, memory)
        parsed.decode(index, numbers)
        return _converted(field, numbers, memory) if field.converted else numbers
    try:
        values: Any = decoded(cell, parsed.strings(index), memory)
    except native.Fault as fault:
        row = fault.args[0] // math.prod(field.shape)
        raise field.misfit(row, "the value is not UTF-8", "it as tb.Bytes") from None
    if isinstance(cell, Image | Audio) and field.shape:
        return Grouped(values, np.arange(count + 1) * field.shape[0], fixed=True)
    return arrays.nested(values, field.shape)


def decoded(cell: Feature, strings: native.Spans, memory: Memory) -> Column:
    """A row for each string. Text that is not UTF-8 raises `native.Fault`."""
    if isinstance(cell, Raw):
        return arrays.raw_column(cell, strings, memory)
    if isinstance(cell, Image):
        return Encoded(strings, cell)
    if isinstance(cell, Audio):
        return Sounds(strings, cell)
    if isinstance(cell, SerializedTensor):
        return arrays.tensor_column(cell, strings, memory)
    return strings.texts() if isinstance(cell, Text) else strings.copies()


def _converted(field: _Field, stored: Array, memory: Memory) -> Array:
    out = memory.empty(stored.shape, field.dtype)
    if field.dtype is BFLOAT16:
        memory.tensor(out).copy_(torch.from_numpy(stored))
        return out
    with np.errstate(over="ignore"):
        out[...] = stored
    lost = out != stored if field.cell.kind == INT_LIST else np.isinf(out) & np.isfinite(stored)
    if lost.any():
        place = tuple(np.argwhere(lost)[0])
        problem = f"{stored[place]} does not fit {dtype_name(field.dtype)}"
        raise field.misfit(int(place[0]), problem, "a wider dtype")
    return out

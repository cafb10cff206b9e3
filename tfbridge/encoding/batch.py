"""Serialises a batch's columns as one Example for each row."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tfbridge import native
from tfbridge.encoding.example import (
    Declaration,
    encode_feature,
    naming,
    numbers_of,
    require_declared,
)
from tfbridge.encoding.values import STRING_TYPES, as_array, as_bytes, of_shape
from tfbridge.encoding.wire import little_endian
from tfbridge.errors import SchemaError
from tfbridge.features import BYTES_LIST, Bytes, Float, Int, Raw, StringIds, Text
from tfbridge.ragged import Ragged

_ENCODED = 0  # the kind of a column whose rows are whole Features
_Encoded = tuple[int, Any, NDArray[np.int64]]  # kind, values, offsets


def frame_batch(
    batch: Mapping[str, Any], declared: Mapping[str, Declaration]
) -> tuple[bytes, NDArray[np.int64]]:
    """The records end to end, and their bounds. Each is what `encode_example` makes of its row."""
    require_declared([*batch], declared)
    rows, columns = _rows_in(batch), []
    for name, column in batch.items() if rows else ():
        with naming(name):
            declaration, encoded = declared.get(name), None
            with suppress(OverflowError, SchemaError, TypeError, ValueError):  # a row will say why
                encoded = _at_once(column, declaration)
            columns.append((as_bytes(name), *(encoded or _row_by_row(column, declaration))))
    return native.frame_examples(columns, rows)


def _rows_in(batch: Mapping[str, Any]) -> int:
    counts = {}
    for name, column in batch.items():
        with naming(name):
            if isinstance(column, Mapping):
                as_array(column)  # which says that Examples are flat
            is_listed = isinstance(column, Sequence | Ragged) or getattr(column, "ndim", 0) > 0
            if not is_listed or isinstance(column, STRING_TYPES):
                raise TypeError("this is one value; give a list or tensor with one for each row")
        counts[name] = len(column)
    if len({*counts.values()}) != 1:
        raise ValueError(f"a batch has fields with equally many rows, not {counts}")
    return counts.popitem()[1]


def _at_once(column: Any, declaration: Declaration | None) -> _Encoded | None:
    rows = len(column)
    if isinstance(column, list):
        return _strings(column, declaration)
    if not isinstance(declaration, Int | Float | Raw | None):
        return None
    if isinstance(column, Ragged):
        values, offsets = as_array(column.values), as_array(column.offsets).astype(np.int64)
        if declaration and declaration.shape[:1] != (None,):
            return None
        shape = declaration and declaration.shape
    else:
        values, offsets = as_array(column), np.arange(rows + 1)
        shape = declaration and (None, *declaration.shape)
    if values.dtype.kind == "O" or not values.size:
        return None
    offsets = offsets * of_shape(values, shape or values.shape)[0].size
    if isinstance(declaration, Raw):
        content, size = little_endian(values, declaration.dtype), declaration.dtype.itemsize
        return BYTES_LIST, native.Spans.cut(content, offsets * size), np.arange(rows + 1)
    kind, numbers = numbers_of(values, declaration)
    return kind, np.ascontiguousarray(numbers), offsets


def _strings(column: list[Any], declaration: Declaration | None) -> _Encoded | None:
    """For a string in each row, or a list of them. Lists of numbers become an array."""
    if (types := {*map(type, column)}) in ({int}, {float}, {bool}):
        return _at_once(as_array(column), declaration)
    offsets, shape = np.arange(len(column) + 1), declaration and declaration.shape
    if not isinstance(declaration, Bytes | Text | StringIds | None):
        return None
    if types == {list}:
        if shape != (None,) and (declaration or not all(column)):  # an empty one has no kind
            return None
        offsets, column = np.cumsum([0, *map(len, column)]), [s for row in column for s in row]
    elif shape:
        return None
    if (strings := native.Spans.of_strings(column)) is None:
        return None
    is_checked = not isinstance(declaration, Text) or {*map(type, column)} == {str}
    return (BYTES_LIST, strings, offsets) if is_checked else None


def _row_by_row(column: Any, declaration: Declaration | None) -> _Encoded:
    features = []
    for row, value in enumerate(
        column.cpu() if isinstance(column, torch.Tensor | Ragged) else column
    ):
        with naming(row):
            features.append(encode_feature(value, declaration))
    return _ENCODED, native.Spans.of(features), np.arange(len(features) + 1)

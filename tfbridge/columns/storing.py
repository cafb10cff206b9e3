"""The records of `cache()`, which keep each value's type and bits.

A record starts with the number of its layout, a list of (keys, kind, dtype, axes) that is stored
beside it. Then comes, for each field in turn, its number or its shape; and then, each after its
length, the bytes of every field that is more than one number.
"""

from __future__ import annotations

import json
import struct
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from tfbridge import native
from tfbridge.columns.collate import is_plain
from tfbridge.columns.kinds import Column, Columns, Given, Objects, as_examples, joined
from tfbridge.columns.memory import BFLOAT16, Array, Memory
from tfbridge.columns.names import Nested, parts_of
from tfbridge.columns.packing import Variable, form_of
from tfbridge.ragged import Ragged, is_variable, mark_variable

_NUMBER, _LENGTH = struct.Struct("<I"), struct.Struct("<Q")
_GIVEN = {"array": np.ndarray, "scalar": np.generic, "bool": bool, "int": int, "float": float}
_STRINGS = ("bytes", "text", "rows")


class Field(NamedTuple):
    keys: tuple[str, ...]
    kind: str
    dtype: str = ""
    axes: int = 0


Layouts: TypeAlias = dict[int, tuple[Field, ...]]


def layouts_of(stored: Mapping[str, Any]) -> Layouts:
    return {
        int(number): tuple(Field(tuple(keys), *rest) for keys, *rest in fields)
        for number, fields in stored.items()
    }


def encoded(columns: Columns, count: int, layouts: Layouts) -> list[bytes]:
    """Each row's record. `layouts` gains those that they use. No column may be deferred."""
    each: list[Any] = [*columns.values()]
    if not columns or not all(
        type(one) is np.ndarray or isinstance(form_of(one), Variable) for one in each
    ):
        return [_record(one, layouts) for one in as_examples(columns, count, Memory())]
    fields, dense, others = [], [], []
    for name, column in zip(columns, each, strict=True):
        is_ragged = isinstance(column, Ragged)
        values = np.ascontiguousarray(column.values if is_ragged else column)
        shape = values.shape[1 - is_ragged :]
        kind = "variable" if is_ragged else "tensor"
        fields.append(Field(parts_of(name), kind, _name_of(values.dtype), len(shape)))
        dense.append(np.tile(np.array(shape, np.int64), (count, 1)) if shape else values)
        if is_ragged:
            dense[-1][:, 0] = np.diff(column.offsets)
        if shape:
            offsets = column.offsets if is_ragged else np.arange(count + 1)
            others.append(native.Spans.cut(values, offsets * values[:1].nbytes))
    numbers = np.full(count, _number_of(tuple(fields), layouts), np.uint32)
    return native.Records.packed(count, [numbers, *dense], others).spans().copies()


def _number_of(layout: tuple[Field, ...], layouts: Layouts) -> int:
    """Writers that never meet must agree on it."""
    number = zlib.crc32(json.dumps(layout).encode())
    if number not in layouts:
        ((name, times),) = Counter("/".join(field.keys) for field in layout).most_common(1)
        if times > 1:
            raise ValueError(f"cache cannot store both a field named {name!r} and a nested one")
    if layouts.setdefault(number, layout) != layout:
        raise ValueError("two sets of fields have one checksum, so rename a field for cache")
    return number


def _record(example: Any, layouts: Layouts) -> bytes:
    if not isinstance(example, Mapping) or not example:
        raise TypeError(f"cache stores dicts of fields, not {example!r:.60}; return one from map")
    fields, dense, others = [], [], list[bytes]()
    for keys, value in _fields(example, ()):
        field, content = _stored(keys, value)
        fields.append(field)
        if field.axes:
            dense.append(np.array(value.shape, np.int64).tobytes())
        if field.axes or field.kind in _STRINGS:
            others += _LENGTH.pack(len(content)), content
        else:
            dense.append(content)
    return b"".join([_NUMBER.pack(_number_of(tuple(fields), layouts)), *dense, *others])


def _fields(
    branch: Mapping[Any, Any], keys: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in branch.items():
        if not isinstance(key, str):
            raise TypeError(f"cache stores dicts whose keys are text, not {key!r}")
        is_branch = isinstance(value, Mapping) and value
        yield from _fields(value, (*keys, key)) if is_branch else [((*keys, str(key)), value)]


def _stored(keys: tuple[str, ...], value: Any) -> tuple[Field, bytes]:
    value = value.detach() if isinstance(value, torch.Tensor) and value.requires_grad else value
    kind = type(value)
    try:
        if kind is bytes or kind is str:
            content = value if kind is bytes else value.encode(errors="surrogatepass")
            return Field(keys, "bytes" if kind is bytes else "text"), content
        if kind is list or kind is Ragged:
            return Field(keys, "rows"), _rows(keys, value)
        if is_plain(value):
            name, array = (
                "variable" if is_variable(value) and value.ndim else "tensor",
                _bits(value),
            )
        elif kind in (bool, int, float):
            name, array = kind.__name__, np.array(value, kind)
        else:
            name, array = "array" if kind is np.ndarray else "scalar", np.asarray(value)
            if (
                not (kind is np.ndarray or isinstance(value, np.generic))
                or array.dtype.kind not in "biufc"
            ):
                raise TypeError
        return Field(keys, name, _name_of(array.dtype), array.ndim), array.tobytes()
    except (TypeError, OverflowError, RuntimeError):
        what = f"{kind.__name__} of {value.dtype}" if hasattr(value, "dtype") else kind.__name__
        raise TypeError(
            f"cache cannot store {'/'.join(keys)!r}, which is this {what}: {value!r:.60}. It "
            "stores CPU tensors, arrays of numbers, numbers of up to 64 bits, bytes, text and "
            "lists of strings; make it one of those in a map, as with torch.tensor"
        ) from None


def _rows(keys: tuple[str, ...], value: Any) -> bytes:
    """What sources give beside arrays: lists of strings, and a Ragged in each row."""
    blobs: list[bytes] = []

    def described(part: Any, depth: int = 0) -> Any:
        if type(part) is list:
            return [described(one) for one in part]
        if type(part) is Ragged:
            return {"ragged": [described(part.values, 1), described(part.offsets, 1)]}
        if not (depth or type(part) in (bytes, str)):
            raise TypeError
        field, content = _stored(keys, part)
        blobs.append(content)
        return {"blob": [len(content), field.kind, field.dtype, [*getattr(part, "shape", ())]]}

    header = json.dumps(described(value)).encode()
    return b"".join([_LENGTH.pack(len(header)), header, *blobs])


def _from_rows(content: bytes, memory: Memory) -> Any:
    at = _LENGTH.size + _LENGTH.unpack_from(content)[0]

    def revived(part: Any) -> Any:
        nonlocal at
        if isinstance(part, list):
            return [*map(revived, part)]
        if "ragged" in part:
            return Ragged(*map(revived, part["ragged"]))
        size, kind, dtype, shape = part["blob"]
        blob, at = content[at : at + size], at + size
        if kind in _STRINGS:
            return blob if kind == "bytes" else blob.decode(errors="surrogatepass")
        return memory.tensor(np.frombuffer(blob, _dtype_of(dtype)).reshape(shape).copy())

    return revived(json.loads(content[_LENGTH.size : at]))


def _bits(tensor: torch.Tensor) -> Array:
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(BFLOAT16)
    return tensor.numpy(force=True)


def _name_of(dtype: np.dtype[Any]) -> str:
    return "bfloat16" if dtype == BFLOAT16 else dtype.str


def _dtype_of(name: str) -> np.dtype[Any]:
    dtype = BFLOAT16 if name == "bfloat16" else np.dtype(name)
    if dtype.hasobject:
        raise ValueError(f"{name!r} is no type of number")
    return dtype


def layout_numbers(records: native.Spans) -> Array:
    numbers = np.empty(len(records), np.uint32)
    records.heads(_NUMBER.size).join_into(numbers)
    return numbers


def decoded(records: native.Spans, layout: tuple[Field, ...], memory: Memory) -> Columns:
    """Records of one layout."""
    count = len(records)
    dense = {
        field: np.empty((count, field.axes), np.int64)
        if field.axes
        else memory.empty((count,), _dtype_of(field.dtype))
        for field in layout
        if field.kind not in _STRINGS
    }
    varying = sum(bool(field.axes) or field.kind in _STRINGS for field in layout)
    others = iter(native.unpack(records, [np.empty(count, np.uint32), *dense.values()], varying))
    columns: Columns = {}
    for field in layout:
        column: Any = dense.get(field)
        if column is None:
            column = _strings(field.kind, next(others), memory)
        elif field.axes:
            column = _arrays(field, column, next(others), memory)
        if field.kind in _GIVEN and isinstance(column, np.ndarray):
            column = Given(column, _GIVEN[field.kind])
        columns[field.keys[0] if len(field.keys) == 1 else Nested.of(field.keys)] = column
    return columns


def _strings(kind: str, spans: native.Spans, memory: Memory) -> Column:
    if kind == "rows":
        return Objects(_from_rows(one, memory) for one in spans.copies())
    contents = spans.copies()
    return contents if kind == "bytes" else [one.decode(errors="surrogatepass") for one in contents]


def _arrays(field: Field, shapes: Array, spans: native.Spans, memory: Memory) -> Column:
    dtype, first, are_alike = _dtype_of(field.dtype), shapes[0].tolist(), shapes == shapes[0]
    if field.kind == "variable" and are_alike[:, 1:].all():
        offsets = np.concatenate([[0], np.cumsum(shapes[:, 0])])
        return Ragged(joined(spans, (int(offsets[-1]), *first[1:]), dtype, memory), offsets)
    if are_alike.all():
        return joined(spans, (len(spans), *first), dtype, memory)
    pairs = zip(spans.copies(), shapes.tolist(), strict=True)
    arrays = (np.frombuffer(content, dtype).reshape(shape).copy() for content, shape in pairs)
    if field.kind == "array":
        return Objects(arrays)
    tensors = map(memory.tensor, arrays)
    return Objects(map(mark_variable, tensors) if field.kind == "variable" else tensors)

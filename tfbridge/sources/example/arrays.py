"""Arrays stored inside a bytes value: raw, or as `tf.io.serialize_tensor` writes them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch

from tfbridge import native
from tfbridge.columns.kinds import Column, Scattered, joined
from tfbridge.columns.memory import Memory, numpy_dtype
from tfbridge.errors import RowError, SchemaError
from tfbridge.features import TENSOR_CODES, Raw, SerializedTensor, Shape, dtype_name
from tfbridge.ragged import Ragged

# A typed field may stand for any number of repeats of its last value.
MAX_EXPANDED_BYTES = 1 << 28

_POINTER_BYTES, _LIST_BYTES = 8, 72
_STRING_FIELD = 8
# Where a TensorProto keeps each type's values if not as plain bytes: (field, their type there).
_TYPED_FIELDS: dict[Any, tuple[int, str]] = {
    torch.float32: (5, "<f4"),
    torch.float64: (6, "<f8"),
    torch.complex64: (9, "<c8"),
    torch.complex128: (12, "<c16"),
    torch.int64: (10, "varint"),
    torch.bool: (11, "varint"),
    torch.uint32: (16, "varint"),
    torch.uint64: (17, "varint"),
    **dict.fromkeys((torch.float16, torch.bfloat16), (13, "bits")),
    **dict.fromkeys(
        (torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32), (7, "varint")
    ),
}


def nested(values: list[Any], shape: Sequence[int]) -> list[Any]:
    """Group a flat list into items of `shape`."""
    for size in reversed(shape):
        values = [values[start : start + size] for start in range(0, len(values), size)]
    return values


def raw_column(feature: Raw | SerializedTensor, spans: native.Spans, memory: Memory) -> Column:
    dtype, shape = numpy_dtype(feature.dtype), feature.fixed_shape
    row_bytes = dtype.itemsize * math.prod(shape)
    if not feature.variable and spans.all_of_size(row_bytes):
        return Scattered(spans, dtype, shape)
    sizes = spans.sizes()
    wrong = sizes % row_bytes != 0 if feature.variable else sizes != row_bytes
    if wrong.any():
        row = int(wrong.argmax())
        raise RowError(SchemaError, row, _wrong_size(feature, int(sizes[row])))
    offsets = np.concatenate([[0], np.cumsum(sizes // row_bytes)])
    rows = Ragged(joined(spans, (int(offsets[-1]), *shape), dtype, memory), offsets)
    return rows if feature.shape[0] is None else reshaped_rows(rows, feature.shape, memory)


def reshaped_rows(rows: Any, shape: Shape, memory: Memory) -> list[torch.Tensor]:
    """For an unknown size that is not the first, which the lengths of a Ragged give."""
    return [
        memory.tensor(
            rows.values[start:stop].reshape([size or stop - start for size in shape]).copy()
        )
        for start, stop in pairwise(rows.offsets.tolist())
    ]


def _wrong_size(feature: Raw | SerializedTensor, size: int) -> str:
    itemsize, count = feature.dtype.itemsize, math.prod(feature.fixed_shape)
    name = dtype_name(feature.dtype)
    found = f"{size} bytes" + ("" if size % itemsize else f" ({size // itemsize} {name} values)")
    some = "a multiple of " if feature.variable else ""
    return (
        f"the record holds {found}, but {feature!r} takes {some}{count * itemsize} bytes "
        f"({count} values); correct the dtype or shape, or read it as tb.Bytes()"
    )


def tensor_column(feature: SerializedTensor, protos: native.Spans, memory: Memory) -> Column:
    if feature.dtype is bytes:
        return [_read_tensor(feature, protos[row], row)[0] for row in range(len(protos))]
    if None in feature.shape[1:]:
        each = (_read_tensor(feature, protos[row], row) for row in range(len(protos)))
        dtype = numpy_dtype(feature.dtype)
        return [
            memory.tensor(joined(native.Spans.of([content]), shape, dtype, memory))
            for content, shape in each
        ]
    row_bytes = feature.dtype.itemsize * math.prod(feature.fixed_shape)
    shape = [-1 if size is None else size for size in feature.shape]
    contents = native.tensor_contents(protos, TENSOR_CODES[feature.dtype], shape, row_bytes)
    if contents is None:
        rows = [_read_tensor(feature, protos[row], row)[0] for row in range(len(protos))]
        contents = native.Spans.of(rows)
    return raw_column(feature, contents, memory)


def _read_tensor(feature: SerializedTensor, proto: bytes, row: int) -> tuple[Any, list[int]]:
    """One tensor in any encoding: its bytes, or its strings in nested lists; and its shape."""
    header = native.tensor_header(proto)
    if header is None:
        problem = "the value is not a serialised tensor; declare it as tb.Raw or tb.Bytes"
        raise RowError(SchemaError, row, problem)
    code, shape, content = header
    sizes = zip(feature.shape, shape, strict=False)
    fits = len(shape) == len(feature.shape) and all(size in (None, own) for size, own in sizes)
    if code != TENSOR_CODES[feature.dtype] or not fits:
        names = {number: dtype_name(dtype) for dtype, number in TENSOR_CODES.items()}
        found = f"{names.get(code, f'type {code}')} {shape}"
        raise RowError(SchemaError, row, f"the record holds a tensor of {found}, not {feature!r}")
    count = math.prod(shape)
    try:
        if feature.dtype is bytes:
            strings = _strings(proto, content, shape)
            return nested(strings, shape[1:]) if shape else strings[0], shape
        if count and not content:  # as in tensor_contents, an empty tensor's fields go unread
            return _typed_values(proto, feature.dtype, count), shape
        if math.prod(size or 1 for size in shape) >= 2**59:
            raise ValueError(f"no array can have shape {shape}")
        if len(content) != count * feature.dtype.itemsize:
            raise ValueError(f"{len(content)} bytes do not fill shape {shape}")
    except ValueError as error:
        raise RowError(SchemaError, row, f"the serialised tensor is malformed: {error}") from None
    return content, shape


def _check_expansion(missing: int, itemsize: int) -> None:
    if missing * itemsize > MAX_EXPANDED_BYTES:
        raise ValueError(f"it would repeat a value over more than {MAX_EXPANDED_BYTES:,} bytes")


def _typed_values(proto: bytes, dtype: torch.dtype, count: int) -> bytes:
    field, form = _TYPED_FIELDS[dtype]
    run = b"".join(native.field_runs(proto, field))
    if form in ("varint", "bits"):
        values = native.decode_varints(run).astype(
            np.uint16 if form == "bits" else numpy_dtype(dtype)
        )
    else:
        values = np.frombuffer(run, form)
    missing = max(count - len(values), 0)
    _check_expansion(missing, dtype.itemsize)
    return values[:count].tobytes() + (values[-1:].tobytes() or bytes(dtype.itemsize)) * missing


def _strings(proto: bytes, content: bytes, shape: list[int]) -> list[bytes]:
    count = math.prod(shape)
    if not content:
        strings = native.field_runs(proto, _STRING_FIELD)
        missing = max(count - len(strings), 0)
        # Each axis after the first may put a string in a list of its own.
        _check_expansion(missing, _POINTER_BYTES + _LIST_BYTES * len(shape[1:]))
        return strings[:count] + (strings[-1:] or [b""]) * missing
    # All the lengths as varints, then all the bytes.
    varint_ends = np.flatnonzero(np.frombuffer(content, np.uint8) < 128) + 1
    start = int(varint_ends[count - 1]) if 0 < count <= len(varint_ends) else 0
    lengths = native.decode_varints(content[:start]).tolist()
    if len(lengths) != count or min(lengths, default=0) < 0 or start + sum(lengths) != len(content):
        raise ValueError("the strings' lengths do not match their bytes")
    return [content[first:last] for first, last in pairwise(accumulate(lengths, initial=start))]

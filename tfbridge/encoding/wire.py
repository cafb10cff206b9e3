"""The protobuf bytes of lists and tensors."""

from __future__ import annotations

import torch

from tfbridge import native
from tfbridge.encoding.values import (
    Array,
    as_strings,
    cast,
)
from tfbridge.features import (
    BYTES_LIST,
    FLOAT_LIST,
    INT_LIST,
    TENSOR_CODES,
)

_TENSOR_SHAPE, _TENSOR_CONTENT, _TENSOR_STRINGS = 2, 4, 8


def little_endian(values: Array, dtype: torch.dtype) -> bytes:
    values = cast(values, dtype)
    if values.itemsize != dtype.itemsize:
        narrow = torch.from_numpy(values.flatten()).to(dtype)
        values = narrow.view(torch.int16 if dtype.itemsize == 2 else torch.int8).numpy()
    return values.astype(values.dtype.newbyteorder("<"), copy=False).tobytes()


def tensor_proto(values: Array, dtype: torch.dtype | type[bytes]) -> bytes:
    sizes = b"".join(delimited(2, _number(1, size)) for size in values.shape)
    header = _number(1, TENSOR_CODES[dtype]) + delimited(_TENSOR_SHAPE, sizes)
    if isinstance(dtype, torch.dtype):
        return header + _packed(_TENSOR_CONTENT, little_endian(values, dtype))
    return header + b"".join(delimited(_TENSOR_STRINGS, item) for item in as_strings(values))


def bytes_list(strings: list[bytes]) -> bytes:
    return delimited(BYTES_LIST, b"".join(delimited(1, string) for string in strings))


def float_list(values: Array) -> bytes:
    return delimited(FLOAT_LIST, _packed(1, values.astype("<f4", copy=False).tobytes()))


def int64_list(values: Array) -> bytes:
    return delimited(INT_LIST, _packed(1, native.encode_varints(values.flatten())))


def _packed(field: int, content: bytes) -> bytes:
    return delimited(field, content) if content else b""


def delimited(field: int, content: bytes) -> bytes:
    return _varint(field << 3 | 2) + _varint(len(content)) + content


def _number(field: int, value: int) -> bytes:
    return _varint(field << 3) + _varint(value) if value else b""


def _varint(value: int) -> bytes:
    return bytes((value,)) if value < 0x80 else bytes((value & 0x7F | 0x80,)) + _varint(value >> 7)

"""Serialised tensors. Two bytes choose the declaration, and the rest is the TensorProto."""

import math
from itertools import product
from unittest import mock

import numpy as np
import torch

import tfbridge as tb
from tfbridge import native
from tfbridge.columns.kinds import resolved
from tfbridge.columns.memory import Memory
from tfbridge.errors import RowError
from tfbridge.features import TENSOR_CODES
from tfbridge.ragged import Ragged
from tfbridge.sources.example import arrays

DTYPES = list(TENSOR_CODES)
SHAPES = [(), (1,), (12,), (2, 3), (None,), (None, 1), (None, 2, 2), (2, None), (None, None)]
DECLARATIONS = [
    tb.SerializedTensor(dtype, shape)
    for dtype, shape in product(DTYPES, SHAPES)
    if dtype is not bytes or None not in shape[1:]
]
TRACED = [
    arrays.tensor_column,
    arrays.raw_column,
    arrays.nested,
    arrays._read_tensor,
    arrays._check_expansion,
    arrays._typed_values,
    arrays._strings,
]

_MEMORY = Memory()


# At the real limit, the search would spend its time filling memory.
@mock.patch.object(arrays, "MAX_EXPANDED_BYTES", 1 << 16)
def run(data):
    """Returns whether the tensor was accepted."""
    if len(data) < 2:
        return False
    feature = DECLARATIONS[(data[0] + 256 * data[1]) % len(DECLARATIONS)]
    proto = data[2:]
    # Unlike bytes, a large enough array ends where its allocation does, so ASan sees an overrun.
    padded = np.frombuffer(bytes(1024) + proto, np.uint8).copy()
    try:
        column = arrays.tensor_column(feature, native.Spans.of([padded[1024:]]), _MEMORY)
    except RowError as error:
        assert issubclass(error.kind, tb.Error) and error.row == 0
        return False
    code, shape, _ = native.tensor_header(proto)
    assert code == TENSOR_CODES[feature.dtype]
    assert all(size in (None, own) for size, own in zip(feature.shape, shape, strict=True))
    if feature.dtype is bytes:
        _check_strings(column[0], shape)
        return True
    if isinstance(column, list):
        values = column[0].reshape(-1).view(torch.uint8).numpy()
        values = values.view(bool) if feature.dtype == torch.bool else values
        assert list(column[0].shape) == shape
    else:
        values = column.values if isinstance(column, Ragged) else resolved(column, _MEMORY)[0, ...]
        assert list(values.shape) == shape
    # The batch may have taken the native path, which must agree with the general one.
    general, _ = arrays._read_tensor(feature, proto, 0)
    assert values.tobytes() == (bytes(map(bool, general)) if values.dtype == bool else general)
    return True


def _check_strings(value, shape):
    assert len(value) == shape[0] if shape else isinstance(value, bytes)
    for item in value[:2] + value[-1:] if shape else ():
        _check_strings(item, shape[1:])


def _varints(*values):
    return native.encode_varints(np.array(values, np.int64))


def _field(number, body):
    return _varints(number * 8 + 2, len(body)) + body


def seeds():
    """Each declaration, with its values as plain bytes and in a typed field."""
    for number, feature in enumerate(DECLARATIONS):
        dtype, shape = feature.dtype, [size or 3 for size in feature.shape]
        axes = b"".join(_field(2, _varints(8, size)) for size in shape)
        head = number.to_bytes(2, "little") + _varints(8, TENSOR_CODES[dtype]) + _field(2, axes)
        count = math.prod(shape)
        if dtype is bytes:
            yield head + _field(4, b"\2" * count + b"ab" * count)
            yield head + _field(8, b"ab") * 2
            continue
        field, form = arrays._TYPED_FIELDS[dtype]
        yield head + _field(4, b"\1" * count * dtype.itemsize)
        typed = b"\1" * 2 * dtype.itemsize if "<" in form else _varints(-1, *range(120, 130))
        yield head + _field(field, typed)

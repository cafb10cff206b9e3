"""Serialise Python, NumPy and torch values as Example and SequenceExample messages."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from tfbridge.encoding.images import encoded_image
from tfbridge.encoding.values import (
    STRING_TYPES,
    as_array,
    as_bytes,
    as_strings,
    cast,
    first_changed,
    from_items,
    of_shape,
    round_to,
)
from tfbridge.encoding.wire import (
    bytes_list,
    delimited,
    float_list,
    int64_list,
    little_endian,
    tensor_proto,
)
from tfbridge.errors import SchemaError
from tfbridge.features import (
    FLOAT_LIST,
    INT_LIST,
    Bytes,
    Feature,
    Float,
    Image,
    Int,
    Raw,
    SerializedTensor,
    Text,
)
from tfbridge.ragged import Ragged

Declaration: TypeAlias = Int | Float | Bytes | Text | Raw | SerializedTensor | Image


def encode_example(
    example: Mapping[str, Any],
    sequences: Mapping[str, Any] | None,
    declared: Mapping[str, Declaration],
) -> bytes:
    """An Example or, given `sequences`, a SequenceExample with `example` as its context."""
    for name, declaration in declared.items():
        if name not in example and name not in (sequences or ()) and _is_required(declaration):
            given = [*example, *(sequences or ())]
            raise SchemaError(f"field {name!r} is declared but missing; the example has {given}")
    message = delimited(1, _entries(example, declared, _feature))
    if sequences is not None:
        message += delimited(2, _entries(sequences, declared, _feature_list))
    return message


def encode_default(name: str, values: Sequence[Any], declaration: Feature) -> bytes:
    """The Feature that the parser reads in place of a missing one."""
    if not isinstance(declaration, Float) or not values:
        return _inferred_feature(values)
    # Nothing is stored, so a marker such as 1e30 may round to the type that it is given as.
    given = np.array(values, np.float64)
    rounded = round_to(given, torch.float32)
    if declaration.dtype == torch.float64 and (
        changed := first_changed(given, rounded, torch.float32)
    ):
        raise ValueError(
            f"the default of {name!r} passes through float32, which makes {changed[0]} into "
            f"{changed[1]}: choose one that float32 holds, such as that"
        )
    return float_list(rounded)


def require_storable(name: str, declaration: Declaration) -> None:
    """Refuse a declaration that promises more than its stored form holds."""
    if isinstance(declaration, Float) and declaration.dtype == torch.float64:
        raise SchemaError(
            f"field {name!r}: a float list holds float32, so {declaration!r} would lose digits: "
            f'declare it as tb.Raw("float64", {declaration.shape}) for writing and for reading'
        )


def _is_required(declaration: Declaration) -> bool:
    if isinstance(declaration, Raw | SerializedTensor):
        return True
    return getattr(declaration, "default", None) is None and not declaration.variable


def _entries(
    fields: Mapping[str, Any],
    declared: Mapping[str, Declaration],
    encode: Callable[[Any, Declaration | None], bytes],
) -> bytes:
    entries = []
    for name, value in fields.items():
        if not isinstance(name, str):
            raise TypeError(f"field names must be str, not {name!r}")
        try:
            entry = delimited(1, as_bytes(name)) + delimited(2, encode(value, declared.get(name)))
        except (OverflowError, SchemaError, TypeError, ValueError) as error:
            error.args = (f"field {name!r}: {error}",)
            raise
        entries.append(delimited(1, entry))
    return b"".join(entries)


def _feature_list(steps: Any, declaration: Declaration | None) -> bytes:
    if isinstance(steps, torch.Tensor):
        steps = as_array(steps)
    has_steps = isinstance(steps, Sequence | Ragged) or getattr(steps, "ndim", 0) > 0
    if not has_steps or isinstance(steps, STRING_TYPES):
        raise TypeError(
            f"a sequence must be a list or array with one item per step, not "
            f"{type(steps).__name__}: put single values in the example itself"
        )
    features = [_feature(step, declaration) for step in steps]
    # A reader takes one type for all steps, and a Feature's first byte tells its type.
    kinds = {feature[0] >> 3 for feature in features if feature}
    if kinds == {INT_LIST, FLOAT_LIST}:
        features = [float_list(cast(as_array(step), torch.float32)) for step in steps]
    elif len(kinds) > 1:
        raise TypeError("its steps mix strings and numbers: give every step the same type")
    return b"".join(delimited(1, feature) for feature in features)


def _feature(value: Any, declaration: Declaration | None) -> bytes:
    if declaration is None:
        return _inferred_feature(value)
    if isinstance(declaration, Raw) and isinstance(value, bytes | bytearray | memoryview):
        return bytes_list([_checked_raw_bytes(bytes(value), declaration)])
    if isinstance(declaration, Image):
        given = value if declaration.shape else [value]
        images = from_items([encoded_image(image, declaration) for image in given])
        return bytes_list(as_strings(of_shape(images, declaration.shape or (1,))))
    values = of_shape(as_array(value), declaration.shape)
    if isinstance(declaration, Raw):
        return bytes_list([little_endian(values, declaration.dtype)])
    if isinstance(declaration, SerializedTensor):
        return bytes_list([tensor_proto(values, declaration.dtype)])
    if isinstance(declaration, Int):
        return int64_list(cast(cast(values, declaration.dtype), torch.int64))
    if isinstance(declaration, Float):
        if declaration.dtype != torch.float32:
            cast(values, declaration.dtype)  # as reading will
        return float_list(cast(values, torch.float32))
    strings = as_strings(values)
    if isinstance(declaration, Text):
        _require_utf8(strings)
    return bytes_list(strings)


def _inferred_feature(value: Any) -> bytes:
    values = as_array(value)
    if values.size == 0 and values.dtype.kind == "O" and isinstance(value, Sequence):
        return b""
    if values.dtype.kind == "O":
        return bytes_list(as_strings(values))
    if values.dtype.kind == "f":
        return float_list(cast(values, torch.float32))
    if values.dtype.kind == "c":
        raise TypeError(
            "an Example has no list of complex numbers: declare the field as tb.Raw or "
            "tb.SerializedTensor in features="
        )
    return int64_list(cast(values, torch.int64))


def _checked_raw_bytes(content: bytes, declaration: Raw) -> bytes:
    size = declaration.dtype.itemsize * math.prod(declaration.fixed_shape)
    variable = declaration.variable
    if len(content) % size if variable else len(content) != size:
        raise SchemaError(
            f"{declaration!r} takes "
            f"{'a multiple of ' if variable else ''}{size} bytes, but the value has {len(content)}"
        )
    return content


def _require_utf8(strings: list[bytes]) -> None:
    try:
        for string in strings:
            string.decode()
    except UnicodeDecodeError:
        raise SchemaError("declared as tb.Text, but is not UTF-8: declare it as tb.Bytes") from None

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
    Array,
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
    Audio,
    Bytes,
    Feature,
    Float,
    Image,
    Int,
    Raw,
    SerializedTensor,
    StringIds,
    Text,
)
from tfbridge.ragged import Ragged

Declaration: TypeAlias = (
    Int | Float | Bytes | Text | Raw | SerializedTensor | Image | Audio | StringIds
)


def encode_example(
    example: Mapping[str, Any],
    sequences: Mapping[str, Any] | None,
    declared: Mapping[str, Declaration],
) -> bytes:
    """An Example or, given `sequences`, a SequenceExample with `example` as its context."""
    require_declared([*example, *(sequences or ())], declared)
    message = delimited(1, _entries(example, declared, encode_feature))
    if sequences is not None:
        message += delimited(2, _entries(sequences, declared, _feature_list))
    return message


def require_declared(given: list[str], declared: Mapping[str, Declaration]) -> None:
    names = {*given}
    for name in declared:
        if name not in names and _is_required(declared[name]):
            raise SchemaError(f"field {name!r} is declared but missing; the example has {given}")
    for name in given:
        if not isinstance(name, str):
            raise TypeError(f"field names must be str, not {name!r}")


class naming:
    """Adds a field's name, or a row's number, to an error about its value."""

    def __init__(self, place: str | int) -> None:
        self._place = place

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OverflowError | SchemaError | TypeError | ValueError):
            word = "row" if isinstance(self._place, int) else "field"
            error.args = (f"{word} {self._place!r}: {error}",)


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
        with naming(name):
            entry = delimited(1, as_bytes(name)) + delimited(2, encode(value, declared.get(name)))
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
    features = [encode_feature(step, declaration) for step in steps]
    # A reader takes one type for all steps, and a Feature's first byte tells its type.
    kinds = {feature[0] >> 3 for feature in features if feature}
    if kinds == {INT_LIST, FLOAT_LIST}:
        features = [float_list(cast(as_array(step), torch.float32)) for step in steps]
    elif len(kinds) > 1:
        raise TypeError("its steps mix strings and numbers: give every step the same type")
    return b"".join(delimited(1, feature) for feature in features)


def encode_feature(value: Any, declaration: Declaration | None) -> bytes:
    if declaration is None:
        return _inferred_feature(value)
    if isinstance(declaration, Raw) and isinstance(value, bytes | bytearray | memoryview):
        return bytes_list([_checked_raw_bytes(bytes(value), declaration)])
    if isinstance(declaration, Image):
        given = value if declaration.shape else [value]
        images = from_items([encoded_image(image, declaration) for image in given])
        return bytes_list(as_strings(of_shape(images, declaration.shape or (1,))))
    values = as_array(value)
    if isinstance(declaration, Audio) and values.dtype.kind != "O":
        raise TypeError(
            "tb.Audio stores a sound file's bytes: encode the samples with soundfile.write, or "
            "declare them as tb.Raw"
        )
    values = of_shape(values, declaration.shape)
    if isinstance(declaration, Raw):
        return bytes_list([little_endian(values, declaration.dtype)])
    if isinstance(declaration, SerializedTensor):
        return bytes_list([tensor_proto(values, declaration.dtype)])
    if isinstance(declaration, Int | Float):
        return _number_list(values, declaration)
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
    return _number_list(values, None)


def _number_list(values: Array, declaration: Int | Float | None) -> bytes:
    kind, numbers = numbers_of(values, declaration)
    return int64_list(numbers) if kind == INT_LIST else float_list(numbers)


def numbers_of(values: Array, declaration: Int | Float | None) -> tuple[int, Array]:
    """Which list holds these numbers, and they as its float32 or int64."""
    if isinstance(declaration, Int):
        return INT_LIST, cast(cast(values, declaration.dtype), torch.int64)
    if declaration and declaration.dtype != torch.float32:
        cast(values, declaration.dtype)  # as reading will
    if declaration or values.dtype.kind == "f":
        return FLOAT_LIST, cast(values, torch.float32)
    if values.dtype.kind == "c":
        raise TypeError(
            "an Example has no list of complex numbers: declare the field as tb.Raw or "
            "tb.SerializedTensor in features="
        )
    return INT_LIST, cast(values, torch.int64)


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

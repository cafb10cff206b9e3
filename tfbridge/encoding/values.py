"""Makes a user's values arrays of a stored type, and refuses any that this would change."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from tfbridge.errors import SchemaError
from tfbridge.features import (
    Shape,
    dtype_name,
)
from tfbridge.ragged import Ragged

# Strings are held as objects, because NumPy's own string types drop trailing zero bytes.
Array: TypeAlias = NDArray[Any]

STRING_TYPES = (bytes, str, bytearray, memoryview)
_KIND_NAMES = {
    **dict.fromkeys("biu", "integers"),
    "f": "floats",
    "c": "complex numbers",
    "O": "bytes or text",
}
_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)


def fits_float32(values: Array) -> bool:
    """Whether float32 would round nothing but fractions."""
    return first_changed(values, round_to(values, torch.float32), torch.float32) is None


def as_array(value: Any) -> Array:
    """An array of numbers, or of objects that are all strings; an empty list counts as those."""
    if isinstance(value, STRING_TYPES):
        return from_items([value]).reshape(())
    if isinstance(value, int | float | complex):
        return _from_numbers([value]).reshape(())
    if isinstance(value, torch.Tensor):
        if value.is_floating_point() and value.dtype not in _NUMPY_FLOATS:
            value = value.float()
        return np.asarray(value.numpy(force=True))
    if isinstance(value, Sequence):
        return from_items(value)
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        if array.dtype.kind in "biufc":
            return array
        if array.dtype.kind in "OSTU":
            items = from_items(array.ravel().tolist())
            return items.reshape(array.shape + items.shape[1:])
        raise TypeError(f"cannot store {array.dtype} values: convert them to numbers or strings")
    if isinstance(value, Ragged):
        raise TypeError("a Ragged has rows of different lengths: give it in sequences=")
    if isinstance(value, Mapping):
        raise TypeError("an Example is flat: give each nested field a name such as 'outer/inner'")
    if value is None:
        raise TypeError("cannot store None: leave the field out, or give [] for no values")
    raise TypeError(
        f"cannot store a {type(value).__name__}: give numbers, bytes or text, or lists, arrays "
        "or tensors of them"
    )


def from_items(items: Sequence[Any]) -> Array:
    types = set(map(type, items))
    if all(issubclass(kind, STRING_TYPES) for kind in types):
        return np.fromiter(items, dtype=object, count=len(items))
    if all(issubclass(kind, int | float | complex) for kind in types):
        return _from_numbers(items)
    rows = [as_array(item) for item in items]
    shapes = list(dict.fromkeys(row.shape for row in rows))
    if len(shapes) > 1:
        raise ValueError(
            f"its rows have different shapes, {list(shapes[0])} and {list(shapes[1])}: "
            "pad them, or give the field in sequences="
        )
    dtypes = {row.dtype for row in rows}
    if len(dtypes) == 1:
        return np.stack(rows)
    if np.dtype(object) in dtypes:
        raise TypeError("it mixes strings and numbers: give values of one type")
    numbers = [number for row in rows for number in row.ravel().tolist()]
    return _from_numbers(numbers).reshape(len(rows), *shapes[0])


def _from_numbers(numbers: Sequence[Any]) -> Array:
    array = np.array(numbers)
    # NumPy turns to floats or objects for integers that no 64-bit type holds together.
    if array.dtype.kind in "fO" and all(isinstance(number, int) for number in numbers):
        if min(numbers) >= 0 and max(numbers) < 2**64:
            return np.array(numbers, dtype=np.uint64)
        raise OverflowError(_does_not_fit(max(numbers, key=abs), torch.int64))
    if array.dtype.kind == "O":
        array = array.astype(np.float64)
    if array.dtype.kind in "fc" and len(numbers) > 1:
        for place in np.flatnonzero(np.abs(array) >= _whole_limit(torch.float64)).tolist():
            if isinstance(numbers[place], int) and numbers[place] != array[place].item():
                raise SchemaError(
                    f"it mixes floats with {numbers[place]}, which no float holds: give the "
                    "integers a field of their own"
                )
    return array


def of_shape(values: Array, shape: Shape) -> Array:
    if shape[:1] == (None,) and values.shape == (0,):
        return values.reshape([size or 0 for size in shape])
    if len(shape) != values.ndim or any(
        size not in (None, found) for size, found in zip(shape, values.shape, strict=True)
    ):
        raise SchemaError(
            f"declared with shape {list(shape)}, but the value has shape {list(values.shape)}: "
            "reshape it, or change the declaration"
        )
    return values


@cache
def _numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    """NumPy's type for `dtype`, or float32 for the narrow floats that it lacks."""
    return as_array(torch.empty(0, dtype=dtype, device="cpu")).dtype


def cast(values: Array, dtype: torch.dtype) -> Array:
    """Convert numbers, allowing a fraction to round and nothing else to change."""
    target = _numpy_dtype(dtype)
    if (values.dtype == target and target.itemsize == dtype.itemsize) or values.size == 0:
        return values.astype(target, copy=False)
    if values.dtype.kind not in {"c": "biufc", "f": "biuf"}.get(target.kind, "biu"):
        raise SchemaError(_wrong_kind(values, _KIND_NAMES[target.kind]))
    if target.kind not in "fc":
        result = values.astype(target)
        if (lost := result != values).any():
            raise OverflowError(_does_not_fit(values[lost][0], dtype))
        return result
    result = round_to(values, dtype)
    if changed := first_changed(values, result, dtype):
        given, stored = changed
        advice = f"declare it as {_exact_declaration(values)} in features=, and read it so"
        if math.isinf(stored):
            raise OverflowError(f"{given} does not fit in {dtype_name(dtype)}: {advice}")
        raise SchemaError(
            f"{dtype_name(dtype)} would make {given} into {stored}: {advice}. If rounding does no "
            f"harm, convert the value to {dtype_name(dtype)} first"
        )
    return result


def round_to(values: Array, dtype: torch.dtype) -> Array:
    with np.errstate(over="ignore"):
        result = values.astype(_numpy_dtype(dtype))
    if result.itemsize != dtype.itemsize:
        return as_array(torch.from_numpy(result).to(dtype))
    return result


@cache
def _whole_limit(dtype: torch.dtype) -> np.float64:
    """A float type holds every whole number up to this: 2**24 for float32."""
    return np.float64(2 / torch.finfo(dtype).eps)


def first_changed(values: Array, result: Array, dtype: torch.dtype) -> tuple[Any, float] | None:
    """The first number that lost more than a fraction, and what it became."""
    if values.dtype.kind == "c":
        real = first_changed(values.real, result.real, dtype)
        return real or first_changed(values.imag, result.imag, dtype)
    large = np.abs(result) >= _whole_limit(dtype)
    if not large.any():
        return None
    given, stored = values[large], result.real[large]
    if given.dtype.kind != "f":  # NumPy would compare them as float64, and Python is exact
        given, stored = given.astype(object), stored.astype(object)
    differ = np.flatnonzero((given != stored) & (np.abs(given) > _whole_limit(dtype)))
    return (given.item(differ[0]), stored.item(differ[0])) if len(differ) else None


def _exact_declaration(values: Array) -> str:
    name = "complex128" if values.dtype.kind == "c" else "float64"
    if values.dtype.kind in "iu" and first_changed(values, values.astype(float), torch.float64):
        name = values.dtype.name
    return f'tb.Raw("{name}", {values.shape})'


def _does_not_fit(number: Any, dtype: torch.dtype) -> str:
    return (
        f"{number} does not fit in {dtype_name(dtype)}: declare a wider type in features= "
        "(tb.Raw holds uint64 and float64), or store it as text"
    )


def _wrong_kind(values: Array, expected: str) -> str:
    return (
        f"declared to hold {expected}, but the value holds {_KIND_NAMES[values.dtype.kind]}: "
        "convert it, or change the declaration"
    )


def as_strings(values: Array) -> list[bytes]:
    if values.size and values.dtype.kind != "O":
        raise SchemaError(_wrong_kind(values, _KIND_NAMES["O"]))
    return [as_bytes(item) for item in values.ravel()]


def as_bytes(string: str | bytes | bytearray | memoryview) -> bytes:
    try:
        return string.encode() if isinstance(string, str) else bytes(memoryview(string))
    except UnicodeEncodeError as error:
        raise ValueError(f"the text has no UTF-8 form ({error.reason}): give bytes") from None

"""Serialise Python, NumPy and torch values as Example and SequenceExample messages."""

from __future__ import annotations

import io
import math
import struct
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np
import PIL.Image
import torch
from numpy.typing import NDArray

from tfbridge import native
from tfbridge.errors import SchemaError
from tfbridge.features import (
    BYTES_LIST,
    FLOAT_LIST,
    INT_LIST,
    TENSOR_CODES,
    Bytes,
    Feature,
    Float,
    Image,
    Int,
    Raw,
    SerializedTensor,
    Shape,
    Text,
    dtype_name,
)
from tfbridge.ragged import Ragged

Declaration: TypeAlias = Int | Float | Bytes | Text | Raw | SerializedTensor | Image
# Strings are held as objects, because NumPy's own string types drop trailing zero bytes.
_Array: TypeAlias = NDArray[Any]

_TENSOR_SHAPE, _TENSOR_CONTENT, _TENSOR_STRINGS = 2, 4, 8
_STRING_TYPES = (bytes, str, bytearray, memoryview)
_KIND_NAMES = {
    **dict.fromkeys("biu", "integers"),
    "f": "floats",
    "c": "complex numbers",
    "O": "bytes or text",
}
_PNG_FILTER_UP, _PNG_COLOUR_TYPES = 2, {1: 0, 2: 4, 3: 2, 4: 6}
_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)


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
    message = _delimited(1, _entries(example, declared, _feature))
    if sequences is not None:
        message += _delimited(2, _entries(sequences, declared, _feature_list))
    return message


def encode_default(name: str, values: Sequence[Any], declaration: Feature) -> bytes:
    """The Feature that the parser reads in place of a missing one."""
    if not isinstance(declaration, Float) or not values:
        return _inferred_feature(values)
    # Nothing is stored, so a marker such as 1e30 may round to the type that it is given as.
    given = np.array(values, np.float64)
    rounded = _rounded(given, torch.float32)
    if declaration.dtype == torch.float64 and (changed := _changed(given, rounded, torch.float32)):
        raise ValueError(
            f"the default of {name!r} passes through float32, which makes {changed[0]} into "
            f"{changed[1]}: choose one that float32 holds, such as that"
        )
    return _float_list(rounded)


def require_storable(name: str, declaration: Declaration) -> None:
    """Refuse a declaration that promises more than its stored form holds."""
    if isinstance(declaration, Float) and declaration.dtype == torch.float64:
        raise SchemaError(
            f"field {name!r}: a float list holds float32, so {declaration!r} would lose digits: "
            f'declare it as tb.Raw("float64", {declaration.shape}) for writing and for reading'
        )


def fits_float32(values: _Array) -> bool:
    """Whether float32 would round nothing but fractions."""
    return _changed(values, _rounded(values, torch.float32), torch.float32) is None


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
            entry = _delimited(1, _as_bytes(name)) + _delimited(
                2, encode(value, declared.get(name))
            )
        except (OverflowError, SchemaError, TypeError, ValueError) as error:
            error.args = (f"field {name!r}: {error}",)
            raise
        entries.append(_delimited(1, entry))
    return b"".join(entries)


def _feature_list(steps: Any, declaration: Declaration | None) -> bytes:
    if isinstance(steps, torch.Tensor):
        steps = _as_array(steps)
    has_steps = isinstance(steps, Sequence | Ragged) or getattr(steps, "ndim", 0) > 0
    if not has_steps or isinstance(steps, _STRING_TYPES):
        raise TypeError(
            f"a sequence must be a list or array with one item per step, not "
            f"{type(steps).__name__}: put single values in the example itself"
        )
    features = [_feature(step, declaration) for step in steps]
    # A reader takes one type for all steps, and a Feature's first byte tells its type.
    kinds = {feature[0] >> 3 for feature in features if feature}
    if kinds == {INT_LIST, FLOAT_LIST}:
        features = [_float_list(_cast(_as_array(step), torch.float32)) for step in steps]
    elif len(kinds) > 1:
        raise TypeError("its steps mix strings and numbers: give every step the same type")
    return b"".join(_delimited(1, feature) for feature in features)


def _feature(value: Any, declaration: Declaration | None) -> bytes:
    if declaration is None:
        return _inferred_feature(value)
    if isinstance(declaration, Raw) and isinstance(value, bytes | bytearray | memoryview):
        return _bytes_list([_checked_raw_bytes(bytes(value), declaration)])
    if isinstance(declaration, Image):
        given = value if declaration.shape else [value]
        images = _from_items([_encoded_image(image, declaration) for image in given])
        return _bytes_list(_strings(_shaped(images, declaration.shape or (1,))))
    values = _shaped(_as_array(value), declaration.shape)
    if isinstance(declaration, Raw):
        return _bytes_list([_little_endian(values, declaration.dtype)])
    if isinstance(declaration, SerializedTensor):
        return _bytes_list([_tensor_proto(values, declaration.dtype)])
    if isinstance(declaration, Int):
        return _int64_list(_cast(_cast(values, declaration.dtype), torch.int64))
    if isinstance(declaration, Float):
        if declaration.dtype != torch.float32:
            _cast(values, declaration.dtype)  # as reading will
        return _float_list(_cast(values, torch.float32))
    strings = _strings(values)
    if isinstance(declaration, Text):
        _require_utf8(strings)
    return _bytes_list(strings)


def _encoded_image(image: Any, declaration: Image) -> bytes:
    """Bytes are stored as they are, and pixels as PNG."""
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    pixels = _as_array(image)
    dtype = declaration.dtype or "uint8"
    if dtype == "uint16" and pixels.dtype.kind in "iu":
        pixels = _cast(pixels, torch.uint16)
    shaped = pixels.ndim in (2, 3) and pixels.shape[2:] <= (4,) and pixels.size
    if pixels.dtype != dtype or not shaped:
        found = f"{pixels.dtype} {list(pixels.shape)}"
        advice = ': declare it with dtype="uint16"' if shaped and pixels.dtype == "uint16" else ""
        raise SchemaError(f"an image is encoded bytes or {dtype} [H, W, C], not {found}{advice}")
    if dtype == "uint16":
        return _wide_png(np.atleast_3d(pixels))
    stream = io.BytesIO()
    PIL.Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels).save(stream, "PNG")
    return stream.getvalue()


def _wide_png(pixels: _Array) -> bytes:
    """Of 16-bit images, Pillow writes only grey."""
    height, width, channels = pixels.shape
    rows = np.ascontiguousarray(pixels, ">u2").reshape(height, -1).view(np.uint8)
    filtered = np.insert(np.diff(rows, axis=0, prepend=np.uint8(0)), 0, _PNG_FILTER_UP, axis=1)
    header = struct.pack(">IIBB3x", width, height, 16, _PNG_COLOUR_TYPES[channels])
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(filtered.tobytes()), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks
    )


def _inferred_feature(value: Any) -> bytes:
    values = _as_array(value)
    if values.size == 0 and values.dtype.kind == "O" and isinstance(value, Sequence):
        return b""
    if values.dtype.kind == "O":
        return _bytes_list(_strings(values))
    if values.dtype.kind == "f":
        return _float_list(_cast(values, torch.float32))
    if values.dtype.kind == "c":
        raise TypeError(
            "an Example has no list of complex numbers: declare the field as tb.Raw or "
            "tb.SerializedTensor in features="
        )
    return _int64_list(_cast(values, torch.int64))


def _as_array(value: Any) -> _Array:
    """An array of numbers, or of objects that are all strings; an empty list counts as those."""
    if isinstance(value, _STRING_TYPES):
        return _from_items([value]).reshape(())
    if isinstance(value, int | float | complex):
        return _from_numbers([value]).reshape(())
    if isinstance(value, torch.Tensor):
        if value.is_floating_point() and value.dtype not in _NUMPY_FLOATS:
            value = value.float()
        return np.asarray(value.numpy(force=True))
    if isinstance(value, Sequence):
        return _from_items(value)
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        if array.dtype.kind in "biufc":
            return array
        if array.dtype.kind in "OSTU":
            items = _from_items(array.ravel().tolist())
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


def _from_items(items: Sequence[Any]) -> _Array:
    types = set(map(type, items))
    if all(issubclass(kind, _STRING_TYPES) for kind in types):
        return np.fromiter(items, dtype=object, count=len(items))
    if all(issubclass(kind, int | float | complex) for kind in types):
        return _from_numbers(items)
    rows = [_as_array(item) for item in items]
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


def _from_numbers(numbers: Sequence[Any]) -> _Array:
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


def _shaped(values: _Array, shape: Shape) -> _Array:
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


def _checked_raw_bytes(content: bytes, declaration: Raw) -> bytes:
    size = declaration.dtype.itemsize * math.prod(declaration.fixed_shape)
    variable = declaration.variable
    if len(content) % size if variable else len(content) != size:
        raise SchemaError(
            f"{declaration!r} takes "
            f"{'a multiple of ' if variable else ''}{size} bytes, but the value has {len(content)}"
        )
    return content


@cache
def _numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    """NumPy's type for `dtype`, or float32 for the narrow floats that it lacks."""
    return _as_array(torch.empty(0, dtype=dtype, device="cpu")).dtype


def _cast(values: _Array, dtype: torch.dtype) -> _Array:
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
    result = _rounded(values, dtype)
    if changed := _changed(values, result, dtype):
        given, stored = changed
        advice = f"declare it as {_exact_declaration(values)} in features=, and read it so"
        if math.isinf(stored):
            raise OverflowError(f"{given} does not fit in {dtype_name(dtype)}: {advice}")
        raise SchemaError(
            f"{dtype_name(dtype)} would make {given} into {stored}: {advice}. If rounding does no "
            f"harm, convert the value to {dtype_name(dtype)} first"
        )
    return result


def _rounded(values: _Array, dtype: torch.dtype) -> _Array:
    with np.errstate(over="ignore"):
        result = values.astype(_numpy_dtype(dtype))
    if result.itemsize != dtype.itemsize:
        return _as_array(torch.from_numpy(result).to(dtype))
    return result


@cache
def _whole_limit(dtype: torch.dtype) -> np.float64:
    """A float type holds every whole number up to this: 2**24 for float32."""
    return np.float64(2 / torch.finfo(dtype).eps)


def _changed(values: _Array, result: _Array, dtype: torch.dtype) -> tuple[Any, float] | None:
    """The first number that lost more than a fraction, and what it became."""
    if values.dtype.kind == "c":
        real = _changed(values.real, result.real, dtype)
        return real or _changed(values.imag, result.imag, dtype)
    large = np.abs(result) >= _whole_limit(dtype)
    if not large.any():
        return None
    given, stored = values[large], result.real[large]
    if given.dtype.kind != "f":  # NumPy would compare them as float64, and Python is exact
        given, stored = given.astype(object), stored.astype(object)
    differ = np.flatnonzero((given != stored) & (np.abs(given) > _whole_limit(dtype)))
    return (given.item(differ[0]), stored.item(differ[0])) if len(differ) else None


def _exact_declaration(values: _Array) -> str:
    name = "complex128" if values.dtype.kind == "c" else "float64"
    if values.dtype.kind in "iu" and _changed(values, values.astype(float), torch.float64):
        name = values.dtype.name
    return f'tb.Raw("{name}", {values.shape})'


def _does_not_fit(number: Any, dtype: torch.dtype) -> str:
    return (
        f"{number} does not fit in {dtype_name(dtype)}: declare a wider type in features= "
        "(tb.Raw holds uint64 and float64), or store it as text"
    )


def _wrong_kind(values: _Array, expected: str) -> str:
    return (
        f"declared to hold {expected}, but the value holds {_KIND_NAMES[values.dtype.kind]}: "
        "convert it, or change the declaration"
    )


def _strings(values: _Array) -> list[bytes]:
    if values.size and values.dtype.kind != "O":
        raise SchemaError(_wrong_kind(values, _KIND_NAMES["O"]))
    return [_as_bytes(item) for item in values.ravel()]


def _as_bytes(string: str | bytes | bytearray | memoryview) -> bytes:
    try:
        return string.encode() if isinstance(string, str) else bytes(memoryview(string))
    except UnicodeEncodeError as error:
        raise ValueError(f"the text has no UTF-8 form ({error.reason}): give bytes") from None


def _require_utf8(strings: list[bytes]) -> None:
    try:
        for string in strings:
            string.decode()
    except UnicodeDecodeError:
        raise SchemaError("declared as tb.Text, but is not UTF-8: declare it as tb.Bytes") from None


def _little_endian(values: _Array, dtype: torch.dtype) -> bytes:
    values = _cast(values, dtype)
    if values.itemsize != dtype.itemsize:
        narrow = torch.from_numpy(values.flatten()).to(dtype)
        values = narrow.view(torch.int16 if dtype.itemsize == 2 else torch.int8).numpy()
    return values.astype(values.dtype.newbyteorder("<"), copy=False).tobytes()


def _tensor_proto(values: _Array, dtype: torch.dtype | type[bytes]) -> bytes:
    sizes = b"".join(_delimited(2, _number(1, size)) for size in values.shape)
    header = _number(1, TENSOR_CODES[dtype]) + _delimited(_TENSOR_SHAPE, sizes)
    if isinstance(dtype, torch.dtype):
        return header + _packed(_TENSOR_CONTENT, _little_endian(values, dtype))
    return header + b"".join(_delimited(_TENSOR_STRINGS, item) for item in _strings(values))


def _bytes_list(strings: list[bytes]) -> bytes:
    return _delimited(BYTES_LIST, b"".join(_delimited(1, string) for string in strings))


def _float_list(values: _Array) -> bytes:
    return _delimited(FLOAT_LIST, _packed(1, values.astype("<f4", copy=False).tobytes()))


def _int64_list(values: _Array) -> bytes:
    return _delimited(INT_LIST, _packed(1, native.encode_varints(values.flatten())))


def _packed(field: int, content: bytes) -> bytes:
    return _delimited(field, content) if content else b""


def _delimited(field: int, content: bytes) -> bytes:
    return _varint(field << 3 | 2) + _varint(len(content)) + content


def _number(field: int, value: int) -> bytes:
    return _varint(field << 3) + _varint(value) if value else b""


def _varint(value: int) -> bytes:
    return bytes((value,)) if value < 0x80 else bytes((value & 0x7F | 0x80,)) + _varint(value >> 7)

"""Declarations of what a record's fields hold."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np
import torch

from tfbridge.errors import one_of, whole_number

Shape: TypeAlias = tuple[int | None, ...]
ShapeLike: TypeAlias = Sequence[int | None] | int | None

# The three kinds of list in an Example, numbered as their protobuf fields are.
BYTES_LIST, FLOAT_LIST, INT_LIST = 1, 2, 3
KIND_NAMES = {BYTES_LIST: "bytes", FLOAT_LIST: "float", INT_LIST: "int64"}

SOUND_RATES = 1000, 768_000
MAX_SOUND_VALUES = 1 << 30
_MOST_AXES = 64

TENSOR_CODES: dict[Any, int] = {
    torch.float32: 1,
    torch.float64: 2,
    torch.int32: 3,
    torch.uint8: 4,
    torch.int16: 5,
    torch.int8: 6,
    bytes: 7,
    torch.complex64: 8,
    torch.int64: 9,
    torch.bool: 10,
    torch.bfloat16: 14,
    torch.uint16: 17,
    torch.complex128: 18,
    torch.float16: 19,
    torch.uint32: 22,
    torch.uint64: 23,
}


def dtype_name(dtype: Any) -> str:
    """A type's name as declarations spell it."""
    return "bytes" if dtype is bytes else str(dtype).removeprefix("torch.")


_BY_NAME = {dtype_name(dtype): dtype for dtype in TENSOR_CODES} | {"string": bytes}


def _dtype(given: Any, feature: str, allowed: Sequence[Any]) -> Any:
    if isinstance(given, torch.dtype) or given is bytes:
        name = dtype_name(given)
    elif isinstance(given, str):
        name = given
    elif isinstance(given, type | np.dtype):
        name = np.dtype(given).name if np.dtype(given).isnative else ""
    else:
        name = getattr(given, "name", "")  # a TensorFlow dtype
    if _BY_NAME.get(name) not in allowed:
        names = ", ".join(map(dtype_name, allowed))
        raise ValueError(f"the dtype of {feature} must be one of {names}, not {given!r}")
    return _BY_NAME[name]


def _shape(given: ShapeLike, free_axes: int = 0) -> Shape:
    """`free_axes` sizes may be None, anywhere; with 0, only the first."""
    sizes = tuple(given) if isinstance(given, Sequence | np.ndarray) else (given,)
    if not free_axes and any(size is None for size in sizes[1:]):
        raise ValueError(f"only the first size of this shape may be None, not as in {sizes}")
    if sum(size is None for size in sizes) > max(free_axes, 1):
        raise ValueError(
            f"the number of values tells only one unknown size, and {sizes} has several; store "
            "it as a tb.SerializedTensor, or read it flat and reshape it in a map"
        )
    hint = "a size in a shape (None means any length)"
    return tuple(None if size is None else whole_number(hint, size, 1) for size in sizes)


_NUMBERS = [dtype for dtype in TENSOR_CODES if dtype is not bytes]
_FLOATS = [dtype for dtype in _NUMBERS if dtype.is_floating_point]
_INTEGERS = [dtype for dtype in _NUMBERS if not (dtype.is_floating_point or dtype.is_complex)]


@dataclass(frozen=True, init=False, repr=False)
class Feature:
    """What every declaration has. None in `shape` means any length."""

    kind: ClassVar[int] = BYTES_LIST
    shape: Shape

    def _set(self, **values: Any) -> None:
        for name, value in values.items():
            object.__setattr__(self, name, value)

    def with_shape(self, shape: Shape) -> Self:
        """The same declaration for another shape, which is not checked."""
        own = copy.copy(self)
        own._set(shape=shape)
        return own

    @property
    def variable(self) -> bool:
        """Whether a size differs between records."""
        return None in self.shape

    @property
    def fixed_shape(self) -> tuple[int, ...]:
        """The shape without its Nones."""
        return tuple(size for size in self.shape if size is not None)

    def __repr__(self) -> str:
        shown = []
        for field in fields(self):
            value = getattr(self, field.name)
            implied = field.name == "shape" and not value and not isinstance(self, _Array)
            if value != field.default and not implied:
                plain = dtype_name(value) if field.name == "dtype" else value
                shown.append(f"{field.name}={plain!r}")
        return f"tb.{type(self).__name__}({', '.join(shown)})"


@dataclass(frozen=True, init=False, repr=False)
class ListFeature(Feature):
    """A feature whose values are the list's own. `default` is kept flat."""

    default: tuple[Any, ...] | None = None

    def __init__(self, shape: ShapeLike = (), *, default: Any = None) -> None:
        self._set(shape=_shape(shape, self.kind != BYTES_LIST))
        if default is None:
            return
        given = default.tolist() if hasattr(default, "tolist") else default
        values = tuple(map(self._default_value, np.array(given, dtype=object).ravel()))
        size = math.prod(self.fixed_shape)
        if len(values) % size or (len(values) > size and not self.variable):
            raise ValueError(
                f"the default has {len(values)} values, which do not fill shape {self.shape}; "
                "defaults are reshaped, never broadcast"
            )
        self._set(default=values)

    def _default_value(self, value: Any) -> Any:
        if not isinstance(value, bytes | str):
            raise TypeError(f"the default must be bytes or str, not {value!r}")
        return value.encode() if isinstance(value, str) else value


@dataclass(frozen=True, init=False, repr=False)
class Int(ListFeature):
    """An int64 list, given as `dtype`. A value that does not fit `dtype` is an error.

    `default` stands in for a feature that is absent or has no kind.

    ```python
    data = tb.TFRecordDataset("train-*.tfrecord", {"tokens": tb.Int((None,))})
    ```
    """

    kind = INT_LIST
    dtype: torch.dtype = torch.int64

    def __init__(self, shape: ShapeLike = (), *, dtype: Any = torch.int64, default: Any = None):
        self._set(dtype=_dtype(dtype, "Int", _INTEGERS))
        super().__init__(shape, default=default)

    def _default_value(self, value: Any) -> int:
        number = int(value) if isinstance(value, bool) else whole_number("default", value, None)
        if not -(2**63) <= number < 2**63:
            raise ValueError(f"the default {number} does not fit int64")
        return number


@dataclass(frozen=True, init=False, repr=False)
class Float(ListFeature):
    """A float list, given as `dtype`.

    `default` stands in for a feature that is absent or has no kind.

    ```python
    data = tb.TFRecordDataset("clicks.tfrecord", {"price": tb.Float(default=0.0)})
    ```
    """

    kind = FLOAT_LIST
    dtype: torch.dtype = torch.float32

    def __init__(self, shape: ShapeLike = (), *, dtype: Any = torch.float32, default: Any = None):
        self._set(dtype=_dtype(dtype, "Float", _FLOATS))
        super().__init__(shape, default=default)

    def _default_value(self, value: Any) -> float:
        if not isinstance(value, int | float | np.number):
            raise TypeError(f"the default must be a number, not {value!r}")
        return float(value)


class Bytes(ListFeature):
    """A bytes list, given as `bytes`, in lists where `shape` or batching calls for them.

    ```python
    data = tb.TFRecordDataset("train-*.tfrecord", {"image": tb.Bytes()})
    ```
    """


class Text(ListFeature):
    """A bytes list of UTF-8, given as `str`, in lists where `shape` or batching calls for them.

    ```python
    data = tb.TFRecordDataset("clicks.tfrecord", {"site": tb.Text()})
    ```
    """


class StringIds(ListFeature):
    """A bytes list, given as int64."""

    dtype = torch.int64

    def converter(self) -> Any:
        """What the native parser makes the ids with."""
        raise NotImplementedError


@dataclass(frozen=True, init=False, repr=False)
class _Array(Feature):
    dtype: Any


class Raw(_Array):
    """One bytes value that holds an array's little-endian, row-major bytes.

    ```python
    features = {"x": tb.Raw("uint8", (2, 2))}
    with tb.TFRecordWriter("out.tfrecord", features=features) as writer:
        writer.write({"x": [[1, 2], [3, 4]]})
    data = tb.TFRecordDataset("out.tfrecord", features)
    ```
    """

    def __init__(self, dtype: Any, shape: ShapeLike = ()) -> None:
        self._set(dtype=_dtype(dtype, "Raw", _NUMBERS), shape=_shape(shape, 1))


class SerializedTensor(_Array):
    """One bytes value written by `tf.io.serialize_tensor`; `dtype=bytes` for strings.

    ```python
    features = {"x": tb.SerializedTensor("int32", (None, 2))}
    with tb.TFRecordWriter("out.tfrecord", features=features) as writer:
        writer.write({"x": [[1, 2], [3, 4]]})
    data = tb.TFRecordDataset("out.tfrecord", features)
    ```
    """

    def __init__(self, dtype: Any, shape: ShapeLike) -> None:
        dtype = _dtype(dtype, "SerializedTensor", list(TENSOR_CODES))
        self._set(dtype=dtype, shape=_shape(shape, 0 if dtype is bytes else _MOST_AXES))


@dataclass(frozen=True, init=False, repr=False)
class Image(Feature):
    """A JPEG, PNG, GIF, BMP, WebP, TIFF, PPM or AVIF image, told from content; given as [H, W, C].

    ```python
    data = tb.TFRecordDataset("train-*.tfrecord", {"image": tb.Image(channels=3)})
    ```

    Args:
        channels: 1, 3 or 4; None keeps each image's own.
        shape: `(n,)` or `(None,)` for a list of images, given as [n, H, W, C].
        dct: `"fast"` decodes JPEG as TensorFlow does by default, and `"accurate"` as Pillow does.
        dtype: None gives uint8, and refuses grey of over 8 bits (depth, scans, masks). `"uint16"`
            keeps such values, and `"uint8"` cuts them to their high byte as TensorFlow does.
        palette: False gives an indexed image's ids, as a mask needs, rather than its colours.
        orient: turn it upright, as its EXIF says.
        reduce: let a JPEG be decoded at 1/2, 1/4 or 1/8, if a transform shrinks it that much.
    """

    channels: int | None = None
    dct: str = "fast"
    dtype: str | None = None
    palette: bool = True
    orient: bool = False
    reduce: bool = False

    def __init__(
        self,
        channels: int | None = None,
        *,
        shape: ShapeLike = (),
        dct: str = "fast",
        dtype: Any = None,
        palette: bool = True,
        orient: bool = False,
        reduce: bool = False,
    ) -> None:
        one_of("channels", channels, (None, 1, 3, 4))
        one_of("dct", dct, ("fast", "accurate"))
        if dtype is not None:
            dtype = dtype_name(_dtype(dtype, "Image", [torch.uint8, torch.uint16]))
        self._set(channels=channels, shape=_shape(shape), dct=dct, dtype=dtype)
        self._set(palette=bool(palette), orient=bool(orient), reduce=bool(reduce))
        if len(self.shape) > 1:
            raise ValueError(f"shape counts images: it is (), (n,) or (None,), not {shape!r}")


@dataclass(frozen=True, init=False, repr=False)
class Audio(Feature):
    """A WAV, FLAC, MP3 or Ogg file, told from content; given as float32 [samples, channels].

    ```python
    speech = tb.TFRecordDataset("speech.tfrecord", {"audio": tb.Audio(rate=16000)})
    ```

    Args:
        rate: resample to this. Without it, a sound whose rate is not the first's is refused.
        channels: 1 gives the mean of a file's channels. With more, a mono file is repeated.
        length: cut or pad with zeros to so many samples. Without it, the field is variable.
        shape: `(n,)` or `(None,)` for a list of sounds.
    """

    rate: int | None = None
    channels: int = 1
    length: int | None = None

    def __init__(
        self,
        *,
        rate: int | None = None,
        channels: int = 1,
        length: int | None = None,
        shape: ShapeLike = (),
    ) -> None:
        self._set(channels=whole_number("channels", channels, 1, 1024), shape=_shape(shape))
        if rate is not None:
            self._set(rate=whole_number("rate, in Hz,", rate, *SOUND_RATES))
        if length is not None:
            self._set(length=whole_number("length, in samples,", length, 1, MAX_SOUND_VALUES))
        if len(self.shape) > 1:
            raise ValueError(f"shape counts sounds: it is (), (n,) or (None,), not {shape!r}")


def at_rate(feature: Any, rate: int) -> Feature:
    """A declaration of sounds, with its rate filled in."""
    if isinstance(feature, FeatureList):
        return FeatureList(at_rate(feature.step, rate))
    own: Feature = copy.copy(feature)
    own._set(rate=rate)
    return own


@dataclass(frozen=True, init=False, repr=False)
class FeatureList(Feature):
    """How `Dataset.features` shows an entry of `sequence_features`: any number of steps."""

    step: Feature

    def __init__(self, step: Feature) -> None:
        self._set(step=step, shape=(None, *step.shape))

    def __repr__(self) -> str:
        return f"FeatureList({self.step!r})"


def cell_of(feature: Feature) -> Feature:
    """One step of a feature list; any other declaration as it is."""
    return feature.step if isinstance(feature, FeatureList) else feature


def split_schema(schema: Mapping[str, Feature]) -> tuple[dict[str, Feature], dict[str, Feature]]:
    """The `features` and `sequence_features` that declare a schema."""
    lists = {name: one.step for name, one in schema.items() if isinstance(one, FeatureList)}
    return {name: one for name, one in schema.items() if name not in lists}, lists

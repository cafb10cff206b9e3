"""Compiles a list of ops into steps for the native kernel, for a whole batch at once."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from tfbridge import native
from tfbridge.errors import ArgumentError, RowError, SchemaError
from tfbridge.vision.raster import Region

Integers: TypeAlias = NDArray[np.int64]
Draws: TypeAlias = NDArray[np.float64]  # uniform in [0, 1), one row for each record

Allocate: TypeAlias = Callable[[Sequence[int], DTypeLike], NDArray[Any]]
# decode(row, out, needed) fills at least that region of one image, `out`.
Decode: TypeAlias = Callable[[int, NDArray[np.uint8], Region], None]

FRAMES, HEIGHT, WIDTH, CHANNELS = range(4)
AREA = slice(HEIGHT, WIDTH + 1)
_STEP_NUMBERS = 11  # `Step` in native/image.h


class Code(IntEnum):
    """`Op` in native/image.h."""

    CROP = 0
    RESIZE = 1
    FLIP = 2
    ROT90 = 3
    PAD = 4
    WARP = 5
    GRAYSCALE = 6
    NOTHING = 7
    BRIGHTNESS = 8
    CONTRAST = 9
    STANDARDIZE = 10
    NORMALIZE = 11
    ERASE = 12
    SCALE = 13
    GREY_CONTRAST = 14
    SATURATION = 15
    HUE = 16
    SOLARIZE = 17
    POSTERIZE = 18
    AUTOCONTRAST = 19
    EQUALIZE = 20
    SHARPNESS = 21
    BLUR = 22


# `Method` in native/image.h
METHODS = (
    "bilinear",
    "antialias",
    "nearest",
    "tf1",
    "tf1_nearest",
    "bicubic",
    "pillow_bilinear",
    "pillow_bicubic",
)


@dataclass
class Clips:
    """One image or clip for each record. `sizes` has (frames, height, width, channels) of each."""

    pixels: native.Spans | Decode
    sizes: Integers
    is_float: bool
    rank: int
    may_reduce: NDArray[np.bool_] | None = None  # which can be decoded at 1/2, 1/4 or 1/8
    mask_fill: bytes | None = None  # of a mask, whose channels are the bytes of its values

    def require_fractions(self) -> None:
        """Colour ops would turn floats from 0 to 255 white. Bicubic resizing overshoots."""
        assert isinstance(self.pixels, native.Spans)
        for row in range(len(self.pixels) * self.is_float):
            values = np.frombuffer(self.pixels[row], np.float32)
            if (least := values.min(initial=0)) < -0.5 or values.max(initial=0) > 1.5:
                problem = (
                    "colour ops need uint8, or floats from 0 to 1, and these go from "
                    f"{least:g} to {values.max():g}; scale them first"
                )
                raise RowError(ArgumentError, row, problem)

    @staticmethod
    def alike(spans: native.Spans, shape: Sequence[int], dtype: np.dtype[Any]) -> Clips:
        sizes = np.empty((len(spans), 4), np.int64)
        sizes[:] = _as_clip(shape, dtype, 0)
        return Clips(spans, sizes, dtype == np.float32, len(shape))

    @staticmethod
    def of(arrays: Sequence[NDArray[Any]]) -> Clips:
        first = arrays[0]
        sizes = [_as_clip(array.shape, array.dtype, row) for row, array in enumerate(arrays)]
        for row, array in enumerate(arrays):
            if (array.dtype, array.ndim) != (first.dtype, first.ndim):
                kinds = [f"{one.dtype} {list(one.shape)}" for one in (first, array)]
                raise RowError(SchemaError, row, f"images are of two kinds: {' and '.join(kinds)}")
        spans = native.Spans.of([np.ascontiguousarray(array) for array in arrays])
        return Clips(spans, np.array(sizes), first.dtype == np.float32, first.ndim)


def _as_clip(shape: Sequence[int], dtype: np.dtype[Any], row: int) -> tuple[int, ...]:
    if dtype not in (np.uint8, np.float32) or len(shape) not in (2, 3, 4) or 0 in shape[-3:]:
        raise RowError(
            SchemaError,
            row,
            "transform needs uint8 or float32 of shape [H, W], [H, W, C] or [T, H, W, C], not "
            f"{dtype} {list(shape)}",
        )
    return (1, *shape, 1) if len(shape) == 2 else (1, *shape)[-4:]


def looks_channels_first(shape: Sequence[int]) -> bool:
    """Whether the last axis is too long for colours, and the first of three stands apart."""
    if len(shape) < 3 or shape[-1] <= 4:
        return False
    first, second, last = shape[-3:]
    return first < min(second, last) or first != second == last


@dataclass
class Program:
    """Steps for every record of a batch, and what they have made of its images so far."""

    sizes: Integers
    is_float: bool
    rank: int
    steps: NDArray[np.float64]  # [record, step, (code and arguments)], with room for all
    white: float | None  # unless values have been shifted
    mask_fill: bytes | None
    place: int  # of its field in a tuple
    fields: int
    length: int = 0
    channels_first: bool = False
    has_converted: bool = False  # from uint8, so that `white` is known
    needs_fractions: bool = False  # float input must lie from 0 to 1
    applies: Any = True  # to which records the op at hand does
    constants: list[float] = field(default_factory=list)

    def add(self, code: ArrayLike, *arguments: ArrayLike) -> None:
        for place, values in enumerate((code, *arguments)):
            self.steps[:, self.length, place] = values
        self.length += 1

    def each_step(self) -> NDArray[np.float64]:
        """[step, (code and arguments), record]"""
        return self.steps[:, : self.length].transpose(1, 2, 0)

    def require(self, sound: NDArray[np.bool_], problem: str) -> None:
        """Refuse the first record that an op does not fit."""
        if (unfit := ~sound & self.applies).any():
            row = int(np.argmax(unfit))
            raise RowError(SchemaError, row, f"{problem}: it is {self.sizes[row, 1:].tolist()}")

    def extent(self) -> Integers:
        """Each record's (width, height)."""
        return self.sizes[:, [WIDTH, HEIGHT]]

    def filling(self, fill: Any) -> int:
        """Where the constants have a value for each channel, from one for all or one for each."""
        first, channels = len(self.constants), self.sizes[:, CHANNELS]
        if self.mask_fill is None and len(fill) > 1:
            self.require(
                channels == len(fill), f"the image does not have {len(fill)} channels to fill"
            )
        is_unit = self.has_converted and abs((self.white or 0) - 1) < 1e-6
        is_off = (is_unit and max(fill) > 1) or (not self.is_float and any(0 < v < 1 for v in fill))
        if is_off and self.mask_fill is None:
            scale = "floats from 0 to 1" if self.is_float else "uint8, from 0 to 255"
            raise ValueError(f"the fill {[*fill]} must be on the pixels' scale: {scale}")
        self.constants += np.resize([*(self.mask_fill or fill)], channels.max(initial=0)).tolist()
        return first

    @property
    def dtype(self) -> DTypeLike:
        return np.float32 if self.is_float else np.uint8

    def transformer(self, clips: Clips) -> native.Transformer:
        given, made = (clips.sizes, clips.is_float), (self.sizes, self.is_float)
        steps = np.ascontiguousarray(self.steps[:, : self.length])
        return native.Transformer(*given, steps, self.constants, *made, self.channels_first)

    def shapes(self) -> Integers:
        """Each record's result shape."""
        axes = [CHANNELS, HEIGHT, WIDTH] if self.channels_first else [HEIGHT, WIDTH, CHANNELS]
        if self.rank == 2 and not self.channels_first:
            return self.sizes[:, axes[:2]]
        return self.sizes[:, [FRAMES, *axes] if self.rank == 4 else axes]


class Op(ABC):
    """One image operation."""

    steps = 1  # the most that it adds to a program
    draws = 0  # random numbers needed for each record

    @abstractmethod
    def compile(self, programs: Sequence[Program], draws: Draws) -> None:
        """Add this op's steps, for each field of a tuple."""


class FieldOp(Op):
    """An op for which fields need not know of each other."""

    @abstractmethod
    def compile_field(self, program: Program, draws: Draws) -> None: ...

    def compile(self, programs: Sequence[Program], draws: Draws) -> None:
        for program in programs:
            self.compile_field(program, draws)


class ColourOp(FieldOp):
    """One that changes values, and so leaves masks alone."""

    def compile(self, programs: Sequence[Program], draws: Draws) -> None:
        super().compile([one for one in programs if one.mask_fill is None], draws)


def between(bounds: Any, draws: Draws) -> Draws:
    """Uniform from the least to the most."""
    return np.asarray(np.interp(draws, (0, 1), bounds))


@contextmanager
def only(programs: Sequence[Program], rows: NDArray[np.bool_]) -> Iterator[None]:
    """Steps that are added meanwhile apply to these records alone."""
    before = [(one, one.length, one.sizes[~rows], one.applies) for one in programs]
    for program in programs:
        program.applies = program.applies & rows
    yield
    for program, start, sizes, applies in before:
        program.steps[~rows, start : program.length, 0] = Code.NOTHING
        program.sizes[~rows], program.applies = sizes, applies


def compile_ops(
    ops: Sequence[Op],
    fields: Sequence[Clips],
    draws: Sequence[Draws],
    places: Sequence[int] = (0,),
    count: int = 1,
) -> list[Program]:
    """`fields` have these `places` in a tuple of `count`."""
    shape = len(fields[0].sizes), sum(op.steps for op in ops), _STEP_NUMBERS
    programs = [
        Program(
            one.sizes.copy(),
            one.is_float,
            one.rank,
            np.zeros(shape),
            1 if one.is_float else 255,
            one.mask_fill,
            place,
            count,
        )
        for one, place in zip(fields, places, strict=True)
    ]
    for op, own_draws in zip(ops, draws, strict=True):
        op.compile(programs, own_draws)
    return programs

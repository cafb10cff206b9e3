"""Compiles a list of ops into steps for the native kernel, for a whole batch at once."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from numbers import Real
from typing import Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from tfbridge import native
from tfbridge.errors import RowError, SchemaError

Integers: TypeAlias = NDArray[np.int64]
Draws: TypeAlias = NDArray[np.float64]  # uniform in [0, 1), one row for each record

Allocate: TypeAlias = Callable[[Sequence[int], DTypeLike], NDArray[Any]]
# decode(row, out, rows) fills at least the first `rows` rows of one image, `out`.
Decode: TypeAlias = Callable[[int, NDArray[np.uint8], int], None]

FRAMES, HEIGHT, WIDTH, CHANNELS = range(4)
AREA = slice(HEIGHT, WIDTH + 1)


class Code(IntEnum):
    """`Op` in native/image.h."""

    CROP = 0
    RESIZE = 1
    FLIP = 2
    ROT90 = 3
    BRIGHTNESS = 4
    CONTRAST = 5
    GRAYSCALE = 6
    STANDARDIZE = 7
    NORMALIZE = 8


METHODS = ("bilinear", "antialias", "nearest", "tf1", "tf1_nearest")  # `Method` in native/image.h


@dataclass
class Clips:
    """One image or clip for each record. `sizes` has (frames, height, width, channels) of each."""

    pixels: native.Spans | Decode
    sizes: Integers
    is_float: bool
    rank: int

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
    steps: NDArray[np.float64]  # [record, step, (code and four arguments)], with room for all
    length: int = 0
    channels_first: bool = False
    place: int = 0  # of its field in a tuple
    fields: int = 1
    constants: list[float] = field(default_factory=list)

    def add(self, code: Code, *arguments: ArrayLike) -> None:
        for place, values in enumerate((int(code), *arguments)):
            self.steps[:, self.length, place] = values
        self.length += 1

    def require(self, sound: NDArray[np.bool_], problem: str) -> None:
        """Refuse the first record that an op does not fit."""
        if not sound.all():
            row = int(np.argmin(sound))
            raise RowError(SchemaError, row, f"{problem}: it is {self.sizes[row, 1:].tolist()}")

    def rows_needed(self, clips: Clips) -> list[int]:
        """How far down each input is read."""
        for step in self.steps.transpose(1, 2, 0):
            if (step[0] == Code.CROP).all():
                return [int(bottom) for bottom in step[1] + step[3]]
            if not ((step[0] == Code.FLIP) & (step[2] == 0)).all():  # left to right keeps the rows
                break
        return [*clips.sizes[:, HEIGHT].tolist()]

    @property
    def dtype(self) -> DTypeLike:
        return np.float32 if self.is_float else np.uint8

    def transformer(self, clips: Clips) -> native.Transformer:
        given, made = (clips.sizes, clips.is_float), (self.sizes, self.is_float)
        return native.Transformer(*given, self.steps, self.constants, *made, self.channels_first)

    def shapes(self) -> Integers:
        """Each record's result shape."""
        axes = [CHANNELS, HEIGHT, WIDTH] if self.channels_first else [HEIGHT, WIDTH, CHANNELS]
        if self.rank == 2 and not self.channels_first:
            return self.sizes[:, axes[:2]]
        return self.sizes[:, [FRAMES, *axes] if self.rank == 4 else axes]


class Op(ABC):
    """One image operation."""

    steps: ClassVar[int] = 1  # how many it adds to a program
    draws: ClassVar[int] = 0  # random numbers needed for each record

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


def real(name: str, value: Any) -> float:
    """A finite number argument."""
    if not isinstance(value, Real) or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number, not {value!r}")
    return float(value)


def compile_ops(
    ops: Sequence[Op],
    fields: Sequence[Clips],
    draws: Sequence[Draws],
    places: Sequence[int] = (0,),
    count: int = 1,
) -> list[Program]:
    """`fields` have these `places` in a tuple of `count`."""
    shape = len(fields[0].sizes), sum(op.steps for op in ops), 5
    programs = [
        Program(one.sizes.copy(), one.is_float, one.rank, np.zeros(shape), place=at, fields=count)
        for one, at in zip(fields, places, strict=True)
    ]
    for op, own_draws in zip(ops, draws, strict=True):
        op.compile(programs, own_draws)
    return programs


def run(program: Program, clips: Clips, empty: Allocate, scratch: Allocate) -> NDArray[Any]:
    """All results, end to end in one flat array."""
    counts = program.sizes.prod(axis=1)
    out, transformer = empty([int(counts.sum())], program.dtype), program.transformer(clips)
    if isinstance(clips.pixels, native.Spans):
        transformer.run(clips.pixels, out)
        return out
    # One at a time, so that each is transformed while it is still in the processor's cache.
    unchanged = not program.length and not program.channels_first
    canvas = out if unchanged else scratch([int(clips.sizes.prod(axis=1).max(initial=0))], np.uint8)
    starts = np.cumsum(counts) - counts if unchanged else np.zeros_like(counts)
    each = zip(clips.sizes.tolist(), starts.tolist(), program.rows_needed(clips), strict=True)
    for row, ((_, *shape), start, rows) in enumerate(each):
        pixels = np.ndarray(shape, np.uint8, canvas, start)
        clips.pixels(row, pixels, rows)
        if not unchanged:
            transformer.run_row(row, pixels, out)
    return out

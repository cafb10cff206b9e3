"""Compiles a list of ops into steps for the native kernel, for a whole batch at once."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from tfbridge import native
from tfbridge.errors import RowError, SchemaError

Integers: TypeAlias = NDArray[np.int64]
Draws: TypeAlias = NDArray[np.float64]  # uniform in [0, 1), one row for each record

FRAMES, HEIGHT, WIDTH, CHANNELS = range(4)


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

    spans: native.Spans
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


@dataclass
class Program:
    """Steps for every record of a batch, and what they have made of its images so far."""

    sizes: Integers
    is_float: bool
    rank: int
    steps: NDArray[np.float64]  # [record, step, (code and four arguments)], with room for all
    length: int = 0
    channels_first: bool = False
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
    def compile(self, program: Program, draws: Draws, leader: Program | None) -> None:
        """Add this op's step. `leader` is the finished program of a tuple's first field."""


def compile_ops(
    ops: Sequence[Op], clips: Clips, draws: Sequence[Draws], leader: Program | None
) -> Program:
    steps = np.zeros((len(clips.sizes), sum(op.steps for op in ops), 5))
    program = Program(clips.sizes.copy(), clips.is_float, clips.rank, steps)
    for op, own_draws in zip(ops, draws, strict=True):
        op.compile(program, own_draws, leader)
    return program


def run(
    program: Program, clips: Clips, empty: Callable[[Sequence[int], DTypeLike], NDArray[Any]]
) -> NDArray[Any]:
    """All results, end to end in one flat array."""
    total = int(program.sizes.prod(axis=1).sum())
    out = empty([total], np.float32 if program.is_float else np.uint8)
    native.transform_clips(
        clips.spans,
        clips.sizes,
        clips.is_float,
        program.steps,
        program.constants,
        out,
        program.sizes,
        program.is_float,
        program.channels_first,
    )
    return out

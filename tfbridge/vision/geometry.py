"""Ops that move pixels."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from tfbridge.errors import one_of, whole_number
from tfbridge.vision.program import AREA, METHODS, Code, Draws, FieldOp, Integers, Op, Program, real
from tfbridge.vision.raster import MAX_PIXELS

_DIRECTIONS = ("horizontal", "vertical")
_COARSEST_GRID = 32
_ATTEMPTS = 10


def checked_size(size: Sequence[int]) -> tuple[int, int]:
    """A (height, width) argument."""
    if not hasattr(size, "__len__") or len(size) != 2:
        raise ValueError(f"size must be (height, width), not {size!r}")
    height, width = whole_number("height", size[0], 1), whole_number("width", size[1], 1)
    if height * width > MAX_PIXELS:
        raise ValueError(f"size must be at most {MAX_PIXELS:,} pixels, not {height:,} by {width:,}")
    return height, width


@dataclass
class Resize(Op):
    """Resize to `size`, (height, width), with the pixels that TensorFlow gives.

    | `method` | TensorFlow |
    |---|---|
    | `bilinear` | `tf.image.resize` |
    | `antialias` | `tf.image.resize(antialias=True)` |
    | `nearest` | `tf.image.resize(method="nearest")` |
    | `tf1` | `tf.compat.v1.image.resize_bilinear` |
    | `tf1_nearest` | `tf.compat.v1.image.resize_nearest_neighbor` |

    For a tuple of fields, `method` may be a tuple too: `("bilinear", "nearest")` suits a mask.
    """

    size: tuple[int, int]
    method: str | tuple[str, ...] = "bilinear"

    def __post_init__(self) -> None:
        self.size = checked_size(self.size)
        for method in self.method if isinstance(self.method, tuple) else [self.method]:
            one_of("method", method, METHODS)

    def compile(self, programs: Sequence[Program], draws: Draws) -> None:
        fields = programs[0].fields
        methods = self.method if isinstance(self.method, tuple) else (self.method,) * fields
        if len(methods) != fields:
            raise ValueError(f"{fields} fields cannot take the methods {methods}")
        for program in programs:
            program.add(Code.RESIZE, *self.size, METHODS.index(methods[program.place]))
            program.sizes[:, AREA] = self.size


class _Crop(Op):
    """Chooses a box on a tuple's first field, and cuts the same part of the others."""

    @abstractmethod
    def box(self, program: Program, draws: Draws) -> tuple[Integers, Integers]:
        """The (top, left) and (height, width) of each record's box."""

    def compile(self, programs: Sequence[Program], draws: Draws) -> None:
        whole = programs[0].sizes[:, AREA].copy()
        corner, size = self.box(programs[0], draws)
        if len(programs) > 1:
            # Where scales are simple fractions, corners that are whole pixels in every field exist.
            grid = whole // np.gcd.reduce([program.sizes[:, AREA] for program in programs])
            grid[grid > np.minimum(size, _COARSEST_GRID)] = 1
            corner, size = corner - corner % grid, self.snapped(size, grid)
        for program in programs:
            own = program.sizes[:, AREA]
            own_size = np.maximum((2 * size * own + whole) // (2 * whole), 1)
            own_corner = np.minimum((2 * corner * own + whole) // (2 * whole), own - own_size)
            program.add(Code.CROP, *own_corner.T, *own_size.T)
            program.sizes[:, AREA] = own_size

    def snapped(self, size: Integers, grid: Integers) -> Integers:
        return size


@dataclass
class _FixedCrop(_Crop):
    size: tuple[int, int]

    def __post_init__(self) -> None:
        self.size = checked_size(self.size)

    def spare(self, program: Program) -> Integers:
        spare = program.sizes[:, AREA] - self.size
        problem = f"the image is smaller than the crop {list(self.size)}, so Resize it first"
        program.require(spare.min(axis=1) >= 0, problem)
        return spare


class CenterCrop(_FixedCrop):
    """Cut `size`, (height, width), from the middle, as `tf.image.resize_with_crop_or_pad` does."""

    def box(self, program: Program, draws: Draws) -> tuple[Integers, Integers]:
        return self.spare(program) // 2, np.array([self.size])


class RandomCrop(_FixedCrop):
    """Cut `size`, (height, width), from a uniformly chosen place."""

    draws = 2

    def box(self, program: Program, draws: Draws) -> tuple[Integers, Integers]:
        return (draws * (self.spare(program) + 1)).astype(np.int64), np.array([self.size])


@dataclass
class RandomResizedCrop(_Crop):
    """Cut a random box and resize it to `size`, as Inception and torchvision do.

    The box covers a share of the area drawn from `scale`, and its width over its height is drawn
    log-uniformly from `ratio`. If ten draws do not fit, it is the largest central box that does.
    """

    size: tuple[int, int]
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    method: str | tuple[str, ...] = "bilinear"

    steps = 2
    draws = 2 * _ATTEMPTS + 2

    def __post_init__(self) -> None:
        self._resize = Resize(self.size, self.method)
        for name, pair in (("scale", self.scale), ("ratio", self.ratio)):
            if np.shape(pair) != (2,) or not 0 < real(name, pair[0]) <= real(name, pair[1]):
                raise ValueError(f"{name} must be (least, most), both above 0, not {pair!r}")

    def box(self, program: Program, draws: Draws) -> tuple[Integers, Integers]:
        whole = program.sizes[:, AREA]
        area = whole.prod(axis=1, keepdims=True) * np.interp(draws[:, 2::2], (0, 1), self.scale)
        ratio = np.exp(np.interp(draws[:, 3::2], (0, 1), [*map(math.log, self.ratio)]))
        tried = np.sqrt(np.stack([area / ratio, area * ratio], axis=2)).round().astype(np.int64)
        fits = ((tried > 0) & (tried <= whole[:, None])).all(axis=2)
        found = fits.any(axis=1, keepdims=True)
        nearest = np.clip(whole[:, 1] / whole[:, 0], *self.ratio)
        central = np.stack([whole[:, 1] / nearest, whole[:, 0] * nearest], axis=1).round()
        central = np.clip(central.astype(np.int64), 1, whole)
        size = np.where(found, tried[np.arange(len(whole)), fits.argmax(axis=1)], central)
        anywhere = (draws[:, :2] * (whole - size + 1)).astype(np.int64)
        return np.where(found, anywhere, (whole - size) // 2), size

    def snapped(self, size: Integers, grid: Integers) -> Integers:
        return size - size % grid

    def compile(self, programs: Sequence[Program], draws: Draws) -> None:
        super().compile(programs, draws)
        self._resize.compile(programs, draws)


@dataclass
class Flip(FieldOp):
    """Mirror left to right, or with `"vertical"` top to bottom."""

    direction: str = "horizontal"

    def __post_init__(self) -> None:
        one_of("direction", self.direction, _DIRECTIONS)

    def chosen(self, draws: Draws) -> ArrayLike:
        return 1

    def compile_field(self, program: Program, draws: Draws) -> None:
        flips = self.chosen(draws)
        program.add(Code.FLIP, *((flips, 0) if self.direction == "horizontal" else (0, flips)))


@dataclass
class RandomFlip(Flip):
    """`Flip` with probability `p`."""

    p: float = 0.5

    draws = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= real("p", self.p) <= 1:
            raise ValueError(f"p must be from 0 to 1, not {self.p}")

    def chosen(self, draws: Draws) -> ArrayLike:
        return draws[:, 0] < self.p


def _turn(program: Program, turns: Integers) -> None:
    program.add(Code.ROT90, turns)
    area = program.sizes[:, AREA]
    area[:] = np.where(turns[:, None] % 2, area[:, ::-1], area)


@dataclass
class Rot90(FieldOp):
    """Turn counter-clockwise by `k` quarters."""

    k: int = 1

    def __post_init__(self) -> None:
        self.k = whole_number("k", self.k, None)

    def compile_field(self, program: Program, draws: Draws) -> None:
        _turn(program, np.array([self.k % 4]))


@dataclass
class RandomRot90(FieldOp):
    """Turn by 0, 1, 2 or 3 quarters. Only square images can then share a batch."""

    draws = 1

    def compile_field(self, program: Program, draws: Draws) -> None:
        _turn(program, (draws[:, 0] * 4).astype(np.int64))


@dataclass
class ChannelsFirst(FieldOp):
    """Lay the result out as [C, H, W], or a clip as [T, C, H, W]."""

    steps = 0

    def compile_field(self, program: Program, draws: Draws) -> None:
        program.channels_first = True

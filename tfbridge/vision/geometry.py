"""Ops that move pixels."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from tfbridge.errors import one_of, whole_number
from tfbridge.vision.arguments import (
    Fill,
    Range,
    Size,
    checked_fill,
    checked_size,
    real,
    side_or_size,
)
from tfbridge.vision.program import (
    AREA,
    METHODS,
    Code,
    Draws,
    FieldOp,
    Integers,
    Op,
    Program,
    between,
)
from tfbridge.vision.raster import MAX_PIXELS

ATTEMPTS = 10
_DIRECTIONS = ("horizontal", "vertical")
_BORDERS = ("constant", "edge", "reflect", "symmetric")  # `Border` in native/warp.h
_COARSEST_GRID = 32


def with_shorter_side(sizes: Integers, side: int, most: int | None = None) -> Integers:
    """Each (height, width), scaled and rounded down as torchvision does."""
    scaled: Integers = sizes * side // sizes.min(axis=-1, keepdims=True)
    longer = scaled.max(axis=-1, keepdims=True)
    return scaled if most is None else np.maximum(scaled * np.minimum(longer, most) // longer, 1)


def _become(program: Program, sizes: ArrayLike) -> None:
    program.sizes[:, AREA] = sizes
    fits = program.sizes[:, AREA].prod(axis=1) <= MAX_PIXELS
    program.require(fits, f"the result would be above the limit of {MAX_PIXELS:,} pixels")


@dataclass
class Resize(Op):
    """Resize to `size`: (height, width), or the shorter side, with the longer at most `max_size`.

    | `method` | Gives the pixels of |
    |---|---|
    | `bilinear` | `tf.image.resize` |
    | `antialias` | `tf.image.resize(antialias=True)` |
    | `nearest` | `tf.image.resize(method="nearest")` |
    | `bicubic` | `tf.image.resize(method="bicubic")` |
    | `pillow_bilinear`, `pillow_bicubic` | Pillow's `resize`, as torchvision calls it |
    | `tf1` | `tf.compat.v1.image.resize_bilinear` |
    | `tf1_nearest` | `tf.compat.v1.image.resize_nearest_neighbor` |

    For a tuple of fields, `method` may be a tuple too. `Masks` always take the nearest pixel.
    """

    size: Size
    method: str | tuple[str, ...] = "bilinear"
    max_size: int | None = None

    def __post_init__(self) -> None:
        self.size = side_or_size(self.size)
        if self.max_size is not None:
            if not isinstance(self.size, int):
                raise ValueError("max_size limits the longer side, so size must be one number")
            whole_number("max_size", self.max_size, self.size)
        for method in self.method if isinstance(self.method, tuple) else [self.method]:
            one_of("method", method, METHODS)

    def compile(self, programs: Sequence[Program], draws: Draws) -> None:
        fields = programs[0].fields
        methods = self.method if isinstance(self.method, tuple) else (self.method,) * fields
        if len(methods) != fields:
            raise ValueError(f"{fields} fields cannot take the methods {methods}")
        size = np.array([self.size])
        if isinstance(self.size, int):
            size = with_shorter_side(programs[0].sizes[:, AREA], self.size, self.max_size)
        for program in programs:
            method = methods[program.place]
            if program.mask_fill is not None:
                method = "tf1_nearest" if method.startswith("tf1") else "nearest"
            program.add(Code.RESIZE, *size.T, METHODS.index(method), not program.is_float)
            _become(program, size)


@dataclass
class Pad(Op):
    """Add `padding` pixels: on every side, (left and right, top and bottom), or all four.

    The four are (left, top, right, bottom). `padding_mode` is `"constant"`, which uses `fill`, or
    `"edge"`, `"reflect"` or `"symmetric"`, as in `numpy.pad`.
    """

    padding: int | Sequence[int]
    fill: Fill = 0
    padding_mode: str = "constant"

    def __post_init__(self) -> None:
        if np.shape(self.padding) not in ((), (1,), (2,), (4,)):
            raise ValueError(f"padding must be 1, 2 or 4 numbers, not {self.padding!r}")
        sides = [whole_number("padding", one, 0, MAX_PIXELS) for one in np.resize(self.padding, 4)]
        self._sides = np.reshape(sides, (2, 2))[:, ::-1]
        self.fill = checked_fill("fill", self.fill)
        one_of("padding_mode", self.padding_mode, _BORDERS)

    def compile(self, programs: Sequence[Program], draws: Draws) -> None:
        self.add(programs, *self._sides)

    def add(self, programs: Sequence[Program], before: Integers, after: Integers) -> None:
        """Each is (down, across), in the first field's pixels."""
        whole = programs[0].sizes[:, AREA].copy()
        for program in programs:
            own = program.sizes[:, AREA]
            corner, rest = ((2 * side * own + whole) // (2 * whole) for side in (before, after))
            codes = np.where((corner + rest).any(axis=1), Code.PAD, Code.NOTHING)
            border = program.filling(self.fill), _BORDERS.index(self.padding_mode)
            program.add(codes, *(own + corner + rest).T, *border, *corner.T)
            _become(program, own + corner + rest)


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
    size: Size

    def __post_init__(self) -> None:
        self.size = checked_size(self.size)

    def spare(self, program: Program) -> Integers:
        spare = program.sizes[:, AREA] - self.size
        problem = (
            f"the image is smaller than the crop {np.array(self.size).tolist()}, so Resize it first"
        )
        program.require(spare.min(axis=1) >= 0, problem)
        return spare


@dataclass
class CenterCrop(_FixedCrop):
    """Cut `size`, (height, width) or a square's side, from the middle.

    Half a pixel is rounded down, as TensorFlow and Hugging Face do, or with
    `rounding="torchvision"` to the even one.
    """

    rounding: str = "floor"

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("rounding", self.rounding, ("floor", "torchvision"))

    def box(self, program: Program, draws: Draws) -> tuple[Integers, Integers]:
        rounded = np.floor if self.rounding == "floor" else np.rint
        return rounded(self.spare(program) / 2).astype(np.int64), np.array([self.size])


@dataclass
class RandomCrop(_FixedCrop):
    """Cut `size`, (height, width) or a square's side, from a uniformly chosen place.

    It first adds `padding`, as `Pad` does. With `pad_if_needed`, what an image still lacks is
    added on both sides.
    """

    padding: int | Sequence[int] | None = None
    pad_if_needed: bool = False
    fill: Fill = 0
    padding_mode: str = "constant"

    steps = 3
    draws = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        self._pad = Pad(0 if self.padding is None else self.padding, self.fill, self.padding_mode)

    def box(self, program: Program, draws: Draws) -> tuple[Integers, Integers]:
        return (draws * (self.spare(program) + 1)).astype(np.int64), np.array([self.size])

    def compile(self, programs: Sequence[Program], draws: Draws) -> None:
        if self.padding is not None:
            self._pad.compile(programs, draws)
        if self.pad_if_needed:
            lacking = np.maximum(self.size - programs[0].sizes[:, AREA], 0)
            self._pad.add(programs, lacking, lacking)
        super().compile(programs, draws)


def tried_boxes(whole: Integers, scale: Range, ratio: Range, draws: Draws) -> Integers:
    """[record, attempt, (height, width)], with a share of the area and a width over height."""
    area = whole.prod(axis=1, keepdims=True) * between(scale, draws[:, ::2])
    ratios = np.exp(between([*map(math.log, ratio)], draws[:, 1::2]))
    sides: Draws = np.sqrt(np.stack([area / ratios, area * ratios], axis=2))
    return sides.round().astype(np.int64)


@dataclass
class RandomResizedCrop(_Crop):
    """Cut a random box and resize it to `size`, as Inception and torchvision do.

    The box covers a share of the area drawn from `scale`, and its width over its height is drawn
    log-uniformly from `ratio`. If ten draws do not fit, it is the largest central box that does.
    """

    size: Size
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    method: str | tuple[str, ...] = "bilinear"

    steps = 2
    draws = 2 * ATTEMPTS + 2

    def __post_init__(self) -> None:
        self._resize = Resize(checked_size(self.size), self.method)
        for name, pair in (("scale", self.scale), ("ratio", self.ratio)):
            if np.shape(pair) != (2,) or not 0 < real(name, pair[0]) <= real(name, pair[1]):
                raise ValueError(f"{name} must be (least, most), both above 0, not {pair!r}")

    def box(self, program: Program, draws: Draws) -> tuple[Integers, Integers]:
        whole = program.sizes[:, AREA]
        tried = tried_boxes(whole, self.scale, self.ratio, draws[:, 2:])
        fits = np.asarray(((tried > 0) & (tried <= whole[:, None])).all(axis=2))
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
        real("p", self.p, 0, 1)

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

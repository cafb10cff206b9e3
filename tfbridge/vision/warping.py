"""Ops that turn, shear and shift an image."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tfbridge.errors import one_of
from tfbridge.vision.arguments import Fill, Range, checked_fill, either_way, numbers, ordered
from tfbridge.vision.program import AREA, Code, Draws, Op, Program, between


def checked_interpolation(interpolation: Any) -> str:
    name: str = getattr(interpolation, "value", interpolation)  # torchvision's InterpolationMode
    one_of("interpolation", name, ("nearest", "bilinear"))
    return name


def _matrices(*values: ArrayLike) -> Draws:
    return np.stack(np.broadcast_arrays(*values), axis=-1).reshape(-1, 2, 2)


def turning(degrees: ArrayLike) -> Draws:
    """Clockwise, for points (x, y)."""
    cos, sin = np.cos(np.radians(degrees)).round(15), np.sin(np.radians(degrees)).round(15)
    return _matrices(cos, -sin, sin, cos)


def shearing(across: Draws, down: Draws) -> Draws:
    """By these slopes, first along x."""
    return _matrices(1, 0, -down, 1) @ _matrices(1, -across, 0, 1)


def add_warp(
    programs: Sequence[Program],
    linear: Draws,
    centre: ArrayLike,
    shift: ArrayLike,
    *,
    interpolation: str,
    fill: Fill,
    extent: Any = None,
) -> None:
    """Apply `linear` about `centre`, and then `shift`, onto an image of `extent`.

    All are (x, y), in the pixels of the first field.
    """
    whole = programs[0].extent()
    back = np.linalg.inv(linear)
    offset = centre - np.einsum("nij,nj->ni", back, np.add(centre, shift) + np.zeros(whole.shape))
    for program in programs:
        scale = program.extent() / whole
        own = np.dstack([back / scale[:, None], offset]) * scale[..., None]
        if extent is not None:
            program.sizes[:, AREA] = np.round(extent * scale)[:, ::-1]
        blends = interpolation == "bilinear" and program.mask_fill is None
        arguments = *program.sizes[:, AREA].T, program.filling(fill), blends
        program.add(Code.WARP, *arguments, *own.reshape(-1, 6).T)


@dataclass
class RandomRotation(Op):
    """Turn counter-clockwise by an angle drawn from `degrees`: a range, or so many either way.

    With `expand`, the result is large enough for all of the image. `center` is (x, y).
    """

    degrees: float | Range
    interpolation: str = "nearest"
    expand: bool = False
    center: Sequence[float] | None = None
    fill: Fill = 0

    draws = 1

    def __post_init__(self) -> None:
        self.degrees = either_way("degrees", self.degrees)
        self.interpolation = checked_interpolation(self.interpolation)
        self.center = None if self.center is None else numbers("center", self.center, (2,))
        self.fill = checked_fill("fill", self.fill)
        if self.expand and self.center:
            raise ValueError("expand=True turns about the middle, so it takes no center")

    def compile(self, programs: Sequence[Program], draws: Draws) -> None:
        linear, whole = turning(-between(self.degrees, draws[:, 0])), programs[0].extent()
        extent = whole
        if self.expand:
            reach = np.einsum("nij,nj->ni", abs(linear), whole / 2)
            extent = np.ceil(whole / 2 + reach - 1e-9) - np.floor(whole / 2 - reach + 1e-9)
        centre, shift = self.center or whole / 2, (extent - whole) / 2
        drawing: dict[str, Any] = {"interpolation": self.interpolation, "fill": self.fill}
        add_warp(programs, linear, centre, shift, extent=extent, **drawing)


@dataclass
class RandomAffine(Op):
    """Shear, turn clockwise and scale about `center`, (x, y), and then shift.

    Args:
        degrees: a range of angles, or so many either way.
        translate: the greatest shifts across and down, as shares of the width and height.
        scale: a range of factors.
        shear: a range of degrees along x, or so many either way; or ranges along x and y.
    """

    degrees: float | Range
    translate: Sequence[float] | None = None
    scale: Range | None = None
    shear: float | Sequence[float] | None = None
    interpolation: str = "nearest"
    fill: Fill = 0
    center: Sequence[float] | None = None

    draws = 6

    def __post_init__(self) -> None:
        self.degrees = either_way("degrees", self.degrees)
        self.translate = numbers(
            "translate", (0, 0) if self.translate is None else self.translate, (2,), 0, 1
        )
        self.scale = ordered("scale", (1, 1) if self.scale is None else self.scale, 1e-6)
        shear: Any = 0 if self.shear is None else self.shear
        along = (shear[:2], shear[2:]) if np.shape(shear) == (4,) else (shear, 0)
        self._shears = [either_way("shear", one, most=89) for one in along]
        self.interpolation = checked_interpolation(self.interpolation)
        self.center = None if self.center is None else numbers("center", self.center, (2,))
        self.fill = checked_fill("fill", self.fill)

    def compile(self, programs: Sequence[Program], draws: Draws) -> None:
        ranges, whole = (self.degrees, self.scale, *self._shears), programs[0].extent()
        angle, scale, *shears = map(between, ranges, draws.T)
        linear = turning(angle) @ shearing(*np.tan(np.radians(shears))) * scale[:, None, None]
        shift = np.round((2 * draws[:, 4:] - 1) * np.array(self.translate) * whole)
        centre = self.center or whole / 2
        add_warp(programs, linear, centre, shift, interpolation=self.interpolation, fill=self.fill)

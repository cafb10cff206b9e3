"""torchvision's random changes of colour and texture."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tfbridge.errors import whole_number
from tfbridge.vision.arguments import Fill, Range, checked_fill, either_way, ordered, real
from tfbridge.vision.geometry import ATTEMPTS, tried_boxes
from tfbridge.vision.program import AREA, CHANNELS, Code, ColourOp, Draws, Op, Program, between


def retouch(op: Op, program: Program, codes: ArrayLike, amounts: ArrayLike) -> None:
    """Add a step that works between black and white."""
    name = type(op).__name__
    channels = program.sizes[:, CHANNELS]
    program.require((channels == 1) | (channels == 3), f"{name} needs a grey or RGB image")
    if program.white is None or (program.is_float and abs(program.white - 1) > 1e-6):
        raise ValueError(f"{name} needs uint8, or floats from 0 to 1: put it before Normalize")
    program.needs_fractions = True
    program.add(codes, amounts, 1 if program.is_float else 255)


@dataclass
class ColorJitter(ColourOp):
    """Change brightness, contrast, saturation and hue, in a random order.

    Each is a range, or how far to go either way: from a factor of 1, or for `hue` from no turn.
    """

    brightness: float | Range | None = 0
    contrast: float | Range | None = 0
    saturation: float | Range | None = 0
    hue: float | Range | None = 0

    steps = 4
    draws = 8

    def __post_init__(self) -> None:
        self._ranges = [
            ordered(name, value, 0)
            if np.ndim(value := getattr(self, name))
            else (max(1 - real(name, value or 0, 0), 0), 1 + (value or 0))
            for name in ("brightness", "contrast", "saturation")
        ] + [either_way("hue", 0 if self.hue is None else self.hue, most=0.5)]

    def compile_field(self, program: Program, draws: Draws) -> None:
        amounts = np.stack([*map(between, self._ranges, draws.T)], axis=1)
        codes = [Code.SCALE, Code.GREY_CONTRAST, Code.SATURATION, Code.HUE]
        used = np.where(amounts == (1, 1, 1, 0), Code.NOTHING, codes)
        rows = np.arange(len(draws))
        for which in draws[:, 4:].argsort(axis=1).T:
            retouch(self, program, used[rows, which], amounts[rows, which])


@dataclass
class RandomGrayscale(ColourOp):
    """With probability `p`, make all three channels the image's grey."""

    p: float = 0.1

    draws = 1

    def __post_init__(self) -> None:
        real("p", self.p, 0, 1)

    def compile_field(self, program: Program, draws: Draws) -> None:
        retouch(self, program, np.where(draws[:, 0] < self.p, Code.SATURATION, Code.NOTHING), 0)


@dataclass
class RandomSolarize(ColourOp):
    """With probability `p`, invert each value from `threshold` up, on the pixels' own scale."""

    threshold: float
    p: float = 0.5

    draws = 1

    def __post_init__(self) -> None:
        real("threshold", self.threshold, 0, 256)
        real("p", self.p, 0, 1)

    def compile_field(self, program: Program, draws: Draws) -> None:
        if self.threshold > 1 if program.is_float else 0 < self.threshold < 1:
            scale = "floats from 0 to 1" if program.is_float else "uint8, from 0 to 255"
            raise ValueError(f"the threshold of {self!r} must be on the pixels' scale: {scale}")
        threshold = self.threshold if program.is_float else np.ceil(self.threshold)
        codes = np.where(draws[:, 0] < self.p, Code.SOLARIZE, Code.NOTHING)
        retouch(self, program, codes, threshold)


@dataclass
class GaussianBlur(ColourOp):
    """Blur over `kernel_size` pixels, or (across, down), with a `sigma` or one from a range."""

    kernel_size: int | Sequence[int]
    sigma: float | Range = (0.1, 2.0)

    def __post_init__(self) -> None:
        sizes: Any = self.kernel_size if np.ndim(self.kernel_size) else (self.kernel_size,) * 2
        if len(sizes) != 2 or not all(whole_number("kernel_size", one, 1) % 2 for one in sizes):
            raise ValueError(f"kernel_size must be one or two odd numbers, not {self.kernel_size}")
        self._size = np.array(sizes[::-1])
        self.sigma = ordered("sigma", self.sigma if np.ndim(self.sigma) else [self.sigma] * 2, 1e-6)
        self.draws = int(self.sigma[0] < self.sigma[1])

    def compile_field(self, program: Program, draws: Draws) -> None:
        fits = (program.sizes[:, AREA] > self._size // 2).all(axis=1)
        program.require(fits, "the image must be over half of GaussianBlur's kernel_size")
        sigma = between(self.sigma, draws[:, 0] if self.draws else np.zeros(len(draws)))
        program.add(Code.BLUR, sigma, 0, *self._size)


@dataclass
class RandomErasing(Op):
    """With probability `p`, set a box to `value`, or with `"random"` to normal noise.

    It covers a share of the area drawn from `scale`, and its height over its width is drawn
    log-uniformly from `ratio`. If ten draws do not fit, nothing is erased.
    """

    p: float = 0.5
    scale: Range = (0.02, 0.33)
    ratio: Range = (0.3, 3.3)
    value: Fill | str = 0
    inplace: bool = False  # as torchvision takes it; a caller's array is never changed

    draws = 2 * ATTEMPTS + 4

    def __post_init__(self) -> None:
        real("p", self.p, 0, 1)
        self.scale = ordered("scale", self.scale, 0, 1)
        self.ratio = ordered("ratio", self.ratio, 1e-6)
        if isinstance(self.value, str) and self.value != "random":
            raise ValueError('value must be a number, one for each channel or "random"')
        self._fill = None if isinstance(self.value, str) else checked_fill("value", self.value)

    def compile(self, programs: Sequence[Program], draws: Draws) -> None:
        whole = programs[0].sizes[:, AREA]
        tried = tried_boxes(whole, self.scale, self.ratio, draws[:, 4:])[..., ::-1]
        fits = np.asarray((tried < whole[:, None]).all(axis=2))
        size = tried[np.arange(len(whole)), fits.argmax(axis=1)]
        corner = (draws[:, :2] * (whole - size + 1)).astype(np.int64)
        chosen = fits.any(axis=1) & (draws[:, 2] < self.p)
        for program in (one for one in programs if one.mask_fill is None):
            if self._fill is None and not program.is_float:
                raise ValueError(
                    'RandomErasing(value="random") is for floats: put it after Normalize'
                )
            own_corner, own_size = (one * program.sizes[:, AREA] // whole for one in (corner, size))
            codes = np.where(chosen & own_size.all(axis=1), Code.ERASE, Code.NOTHING)
            fill = -1 if self._fill is None else program.filling(self._fill)
            program.add(codes, *own_corner.T, *own_size.T, fill, draws[:, 3] * 2**32)

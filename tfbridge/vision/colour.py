"""Ops that change pixel values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from tfbridge.vision.arguments import real
from tfbridge.vision.program import CHANNELS, Code, ColourOp, Draws, Program


@dataclass
class Normalize(ColourOp):
    """(x - mean) / std, as float32. Each is one number or one for each channel.

    Both are on the pixels' scale: 0 to 255 for uint8, and 0 to 1 after `ToFloat`. It is computed as
    `x * (1 / std) - mean / std`, which is how a TensorFlow session runs `x / 127.5 - 1`.
    """

    mean: float | Sequence[float]
    std: float | Sequence[float]

    def __post_init__(self) -> None:
        mean, std = (np.asarray(value, np.float32).reshape(-1) for value in (self.mean, self.std))
        lengths_agree = len(mean) == len(std) or 1 in (len(mean), len(std))
        if not (lengths_agree and mean.size and std.size):
            raise ValueError(f"mean and std must be equally long, not {self.mean} and {self.std}")
        if not (np.isfinite(mean).all() and np.isfinite(std).all() and std.all()):
            raise ValueError(f"mean and std must be finite and std not 0: {self.mean}, {self.std}")
        # Mean 0 and std 1 only convert, whatever the scale.
        self._is_for_fractions = max(abs(mean).max(), abs(std).max()) <= 1 and (
            mean.any() or (std != 1).any()
        )
        self._pairs = np.stack(np.broadcast_arrays(1 / std, mean / std), axis=1)

    def compile_field(self, program: Program, draws: Draws) -> None:
        if self._is_for_fractions and not program.is_float:
            raise ValueError(
                f"{self!r} is for pixels from 0 to 1, and these are uint8, from 0 to 255. Put "
                "tb.vision.ToFloat() before it"
            )
        count = len(self._pairs)
        if count > 1:
            problem = f"Normalize has values for {count} channels, which this image does not have"
            program.require(program.sizes[:, CHANNELS] == count, problem)
        program.add(Code.NORMALIZE, len(program.constants), count)
        program.constants += self._pairs.ravel().tolist()
        only_scales = not self._pairs[:, 1].any() and (self._pairs == self._pairs[0]).all()
        program.has_converted |= not program.is_float
        white = program.white if only_scales else None
        program.is_float, program.white = True, white and white * float(self._pairs[0, 0])


@dataclass
class ToFloat(ColourOp):
    """Turn uint8 into float32 from 0 to 1, as `convert_image_dtype` does. Floats are unchanged."""

    def compile_field(self, program: Program, draws: Draws) -> None:
        Normalize(0, 1 if program.is_float else 255).compile_field(program, draws)


@dataclass
class Standardize(ColourOp):
    """Give each image or frame mean 0 and variance 1, as `per_image_standardization` does."""

    def compile_field(self, program: Program, draws: Draws) -> None:
        program.add(Code.STANDARDIZE)
        program.is_float, program.white = True, None


@dataclass
class Grayscale(ColourOp):
    """Turn RGB into one channel, as `rgb_to_grayscale` does. Grey stays as it is."""

    def compile_field(self, program: Program, draws: Draws) -> None:
        channels = program.sizes[:, CHANNELS]
        program.require((channels == 1) | (channels == 3), "Grayscale needs an RGB image")
        program.add(Code.GRAYSCALE)
        channels[:] = 1


def _brighten(program: Program, delta: ArrayLike, largest: float) -> None:
    if not program.is_float and largest > 1:
        raise ValueError(
            f"on uint8 pixels brightness is a share of the full range, as in TensorFlow; for "
            f"{largest:g} levels give {largest:g} / 255"
        )
    program.add(Code.BRIGHTNESS, np.multiply(delta, 1 if program.is_float else 255))


@dataclass
class Brightness(ColourOp):
    """Add `delta`. As in TensorFlow, on uint8 pixels it is a share of the full range."""

    delta: float

    def __post_init__(self) -> None:
        self.delta = real("delta", self.delta)

    def compile_field(self, program: Program, draws: Draws) -> None:
        _brighten(program, self.delta, abs(self.delta))


@dataclass
class RandomBrightness(ColourOp):
    """`Brightness` with a delta drawn uniformly from -`max_delta` to `max_delta`."""

    max_delta: float

    draws = 1

    def __post_init__(self) -> None:
        if real("max_delta", self.max_delta) < 0:
            raise ValueError(f"max_delta must be at least 0, not {self.max_delta}")

    def compile_field(self, program: Program, draws: Draws) -> None:
        _brighten(program, (2 * draws[:, 0] - 1) * self.max_delta, self.max_delta)


@dataclass
class Contrast(ColourOp):
    """Scale each value's distance from its frame's channel mean, as `adjust_contrast` does."""

    factor: float

    def __post_init__(self) -> None:
        self.factor = real("factor", self.factor)

    def compile_field(self, program: Program, draws: Draws) -> None:
        program.add(Code.CONTRAST, self.factor)


@dataclass
class RandomContrast(ColourOp):
    """`Contrast` with a factor drawn uniformly from `lower` to `upper`."""

    lower: float
    upper: float

    draws = 1

    def __post_init__(self) -> None:
        if not 0 <= real("lower", self.lower) <= real("upper", self.upper):
            raise ValueError(f"0 <= lower <= upper must hold, not {self.lower} and {self.upper}")

    def compile_field(self, program: Program, draws: Draws) -> None:
        program.add(Code.CONTRAST, self.lower + draws[:, 0] * (self.upper - self.lower))

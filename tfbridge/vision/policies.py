"""Ops that choose among other ops."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np

from tfbridge.errors import whole_number
from tfbridge.vision.arguments import Fill, checked_fill, real
from tfbridge.vision.colour import Normalize, Standardize, ToFloat
from tfbridge.vision.geometry import ChannelsFirst
from tfbridge.vision.jitter import retouch
from tfbridge.vision.program import Code, Draws, Integers, Op, Program, only
from tfbridge.vision.warping import add_warp, checked_interpolation, shearing, turning

# What a policy chooses from: these, doing nothing, and the steps after them.
_SHEAR_X, _SHEAR_Y, _SHIFT_X, _SHIFT_Y, _TURN = range(5)
_CODES = np.array(
    [Code.NOTHING] * 6
    + [Code.SCALE, Code.SATURATION, Code.GREY_CONTRAST, Code.SHARPNESS]
    + [Code.POSTERIZE, Code.SOLARIZE, Code.AUTOCONTRAST, Code.EQUALIZE]
)


@dataclass
class Apply:
    """Call `fn` on each image or clip, as a tensor, and go on with what it returns."""

    fn: Callable[[Any], Any]

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"Apply takes a function, not {self.fn!r}")


Ops: TypeAlias = Sequence[Op | Apply]


@dataclass
class RandomApply(Op):
    """With probability `p`, apply all of `transforms`, and otherwise none."""

    transforms: Sequence[Op]
    p: float = 0.5

    def __post_init__(self) -> None:
        real("p", self.p, 0, 1)
        if not isinstance(self.transforms, Sequence):
            raise TypeError(f"RandomApply takes a list of ops, not {self.transforms!r}")
        for op in self.transforms:
            if not isinstance(op, Op):
                raise TypeError(f"RandomApply cannot take {op!r}; give functions to random_map()")
            if isinstance(op, ToFloat | Normalize | Standardize | ChannelsFirst):
                raise ValueError(f"{op!r} must apply to every image, so put it after RandomApply")
        self.transforms = tuple(self.transforms)
        self.steps = sum(op.steps for op in self.transforms)
        self.draws = 1 + sum(op.draws for op in self.transforms)

    def compile(self, programs: Sequence[Program], draws: Draws) -> None:
        with only(programs, draws[:, 0] < self.p):
            rest = draws[:, 1:]
            for op in self.transforms:
                op.compile(programs, rest[:, : op.draws])
                rest = rest[:, op.draws :]


class _Policy(Op):
    """Rounds of one of fourteen changes each, in a random direction."""

    num_magnitude_bins: int
    interpolation: str
    fill: Fill

    # At full strength.
    slope: ClassVar[float]
    degrees: ClassVar[float]
    enhancing: ClassVar[float]
    lost_bits: ClassVar[int]

    def prepare(self, rounds: int) -> None:
        whole_number("num_magnitude_bins", self.num_magnitude_bins, 2)
        self.interpolation = checked_interpolation(self.interpolation)
        self.fill = checked_fill("fill", self.fill)
        self.steps, self.draws = 2 * rounds, 3 * rounds

    @abstractmethod
    def bins(self, draws: Draws) -> Draws: ...

    @abstractmethod
    def farthest(self, extent: Integers) -> Any: ...

    def compile(self, programs: Sequence[Program], draws: Draws) -> None:
        for start in range(0, self.draws, 3):
            kinds = (draws[:, start] * len(_CODES)).astype(np.int64)
            strength = self.bins(draws[:, start + 1]) / (self.num_magnitude_bins - 1)
            signed = np.where(draws[:, start + 2] < 0.5, -strength, strength)
            with only(programs, kinds <= _TURN):
                self._move(programs, np.eye(len(_CODES))[kinds].T * signed)
            for program in (one for one in programs if one.mask_fill is None):
                threshold = (
                    1 - strength if program.is_float else np.ceil(255 - 255 * strength - 1e-9)
                )
                codes, bits = _CODES[kinds], 8 - np.round(self.lost_bits * strength)
                special = [codes == Code.POSTERIZE, codes == Code.SOLARIZE], [bits, threshold]
                retouch(self, program, codes, np.select(*special, 1 + self.enhancing * signed))

    def _move(self, programs: Sequence[Program], amounts: Draws) -> None:
        extent = programs[0].extent()
        linear = shearing(*self.slope * amounts[[_SHEAR_X, _SHEAR_Y]])
        linear = turning(-self.degrees * amounts[_TURN]) @ linear
        centre = extent / 2 * (amounts[_TURN, :, None] != 0)  # shears hold the corner still
        shift = np.trunc(amounts[[_SHIFT_X, _SHIFT_Y]].T * self.farthest(extent))
        add_warp(programs, linear, centre, shift, interpolation=self.interpolation, fill=self.fill)


@dataclass
class RandAugment(_Policy):
    """`num_ops` random changes, each of `magnitude` out of `num_magnitude_bins`."""

    num_ops: int = 2
    magnitude: int = 9
    num_magnitude_bins: int = 31
    interpolation: str = "nearest"
    fill: Fill = None

    slope, degrees, enhancing, lost_bits = 0.3, 30.0, 0.9, 4

    def __post_init__(self) -> None:
        self.prepare(whole_number("num_ops", self.num_ops, 0, 100))
        whole_number("magnitude", self.magnitude, 0, self.num_magnitude_bins - 1)

    def bins(self, draws: Draws) -> Draws:
        return np.full_like(draws, self.magnitude)

    def farthest(self, extent: Integers) -> Any:
        return extent * (150 / 331)


@dataclass
class TrivialAugmentWide(_Policy):
    """One random change, of a random strength."""

    num_magnitude_bins: int = 31
    interpolation: str = "nearest"
    fill: Fill = None

    slope, degrees, enhancing, lost_bits = 0.99, 135.0, 0.99, 6

    def __post_init__(self) -> None:
        self.prepare(1)

    def bins(self, draws: Draws) -> Draws:
        return np.floor(draws * self.num_magnitude_bins)

    def farthest(self, extent: Integers) -> Any:
        return 32

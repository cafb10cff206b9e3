"""Ops that change pixel values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tfbridge.vision.program import CHANNELS, Code, Draws, Op, Program


@dataclass
class Normalize(Op):
    """(x - mean) / std, as float32. Each is one number or one for each channel.

    Both are on the stored scale, which is 0 to 255 for uint8. It is computed as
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
        self._pairs = np.stack(np.broadcast_arrays(1 / std, mean / std), axis=1)

    def compile(self, program: Program, draws: Draws, leader: Program | None) -> None:
        count = len(self._pairs)
        if count > 1:
            problem = f"Normalize has values for {count} channels, which this image does not have"
            program.require(program.sizes[:, CHANNELS] == count, problem)
        program.add(Code.NORMALIZE, len(program.constants), count)
        program.constants += self._pairs.ravel().tolist()
        program.is_float = True

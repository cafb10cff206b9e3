"""Which frames make a clip."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tfbridge.order.refs import Integers


@dataclass(frozen=True)
class Sampling:
    frames: int
    step: int
    mode: str
    short: str
    seed: int

    @property
    def span(self) -> int:
        """Frames from a clip's first to its last."""
        return (self.frames - 1) * self.step + 1

    def consecutive_clips(self, length: int) -> int:
        return max(length - self.span, 0) // (self.frames * self.step) + 1

    def indices(self, length: int, clip: int, draw: float) -> Integers:
        offsets, spare = np.arange(self.frames) * self.step, length - self.span
        if self.mode == "uniform" and self.frames > 1:
            return np.linspace(0, length - 1, self.frames).round().astype(np.int64)
        if spare < 0:
            return offsets % length if self.short == "loop" else np.minimum(offsets, length - 1)
        if self.mode == "all":
            return offsets + clip * self.frames * self.step
        return offsets + (int(draw * (spare + 1)) if self.mode == "random" else spare // 2)

"""Which frames make a clip."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tfbridge.order.refs import Integers

MAX_CLIP_FRAMES = MAX_STEP = 1_000_000
MAX_CLIP_BYTES = 32 << 30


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

    def excess(self, size: tuple[int, int]) -> str | None:
        """What is wrong, if a clip of such frames is above the limit."""
        needed = self.frames * size[0] * size[1] * 3
        if needed <= MAX_CLIP_BYTES:
            return None
        return (
            f"a clip of {self.frames:,} frames of {size[0]}x{size[1]} takes {needed >> 30:,} GiB, "
            f"and the limit is {MAX_CLIP_BYTES >> 30}; pass fewer frames= or a smaller size="
        )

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

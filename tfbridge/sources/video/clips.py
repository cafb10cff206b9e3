"""Which frames make a clip."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfbridge.order.refs import Integers

MAX_CLIP_FRAMES = MAX_STEP = MAX_CLIPS = 1_000_000
MAX_CLIP_BYTES = 32 << 30
SLACK = 1.5e-3  # seconds; some containers round times to a thousandth


class Stretch(NamedTuple):
    """The frames that clips are taken from: a whole video's, or a segment's."""

    first: int
    edges: NDArray[np.float64]  # when each is first shown, and when the last ends

    @property
    def frames(self) -> int:
        return len(self.edges) - 1

    @property
    def seconds(self) -> float:
        return float(self.edges[-1] - self.edges[0])

    def showing(self, times: NDArray[np.float64] | float) -> Integers:
        return np.searchsorted(self.edges[1:-1], np.add(times, SLACK), side="right")

    def between(self, start: float, end: float) -> Stretch:
        first = int(self.showing(start))
        last = max(int(np.searchsorted(self.edges[1:-1], end - SLACK)), first)
        return Stretch(first, self.edges[first : last + 2])


@dataclass(frozen=True)
class Sampling:
    frames: int
    step: int
    mode: str | int
    short: str
    seed: int
    fps: float | None

    @property
    def span(self) -> int:
        """Frames from a clip's first to its last, if they are taken by step."""
        return (self.frames - 1) * self.step + 1

    @property
    def clips(self) -> int | None:
        """Of each video, if that is known."""
        return self.mode if isinstance(self.mode, int) else None if self.mode == "all" else 1

    def excess(self, size: tuple[int, int]) -> str | None:
        """What is wrong, if a clip of such frames is above the limit."""
        needed = self.frames * size[0] * size[1] * 3
        if needed <= MAX_CLIP_BYTES:
            return None
        return (
            f"a clip of {self.frames:,} frames of {size[0]}x{size[1]} takes {needed >> 30:,} GiB, "
            f"and the limit is {MAX_CLIP_BYTES >> 30}; pass fewer frames= or a smaller size="
        )

    def starts(self, stretch: Stretch) -> int:
        """How many frames a whole clip can start at."""
        if self.fps is None:
            return max(stretch.frames - self.span + 1, 0)
        return int(np.searchsorted(stretch.edges[:-1], self._latest_start(stretch, self.fps)))

    def _latest_start(self, stretch: Stretch, fps: float) -> float:
        return float(stretch.edges[-1] - (self.frames - 1) / fps - SLACK * (self.frames > 1))

    def shortfall(self, stretch: Stretch) -> str:
        if self.fps is None:
            return f"has {stretch.frames} frames, and a clip spans {self.span}"
        return f"lasts {stretch.seconds:.3f} s, and a clip spans {(self.frames - 1) / self.fps:.3f}"

    def consecutive_clips(self, stretch: Stretch) -> int:
        if self.fps is None:
            return max(stretch.frames - self.span, 0) // (self.frames * self.step) + 1
        room = self._latest_start(stretch, self.fps) - stretch.edges[0] - SLACK / 2
        return int(max(room, 0) * self.fps / self.frames) + 1

    def indices(self, stretch: Stretch, clip: int, draw: float) -> Integers:
        """Counted from the stretch's first frame."""
        length, spare = stretch.frames, self.starts(stretch) - 1
        if self.mode == "uniform" and self.frames > 1:
            return np.linspace(0, length - 1, self.frames).round().astype(np.int64)
        places = np.arange(self.frames) + clip * self.frames * (self.mode == "all")
        start = self._start(max(spare, 0), clip, draw)
        loops = spare < 0 and self.short == "loop"
        if self.fps is None:
            offsets = start + places * self.step
            return offsets % length if loops else np.minimum(offsets, length - 1)
        later = places / self.fps
        if loops and stretch.seconds > 0:
            later = (later + SLACK) % stretch.seconds - SLACK
        return stretch.showing(stretch.edges[start] + later)

    def _start(self, spare: int, clip: int, draw: float) -> int:
        if self.mode == "all":
            return 0
        if isinstance(self.mode, int) and self.mode > 1:
            return round(spare * clip / (self.mode - 1))
        return int(draw * (spare + 1)) if self.mode == "random" else spare // 2

    def heard(self, stretch: Stretch, indices: Integers) -> tuple[float, float]:
        """When a clip's sound starts, and for how long it lasts."""
        start = float(stretch.edges[indices[0]])
        if self.fps is not None:
            return start, self.frames / self.fps
        if self.mode == "uniform":
            return start, stretch.seconds
        if self.starts(stretch):
            last, after = stretch.edges[indices[-1] :][:2].tolist()
            return start, last + self.step * (after - last) - start
        return start, self.frames * self.step * stretch.seconds / stretch.frames

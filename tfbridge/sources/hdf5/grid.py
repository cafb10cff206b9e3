"""Cuts the leading axes of arrays into rows, windows or patches."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tfbridge.order.refs import Integers


@dataclass(frozen=True)
class Grid:
    """Boxes of one size over the leading axes, every `stride`. Rows and windows have one axis."""

    size: tuple[int, ...]
    stride: tuple[int, ...]

    @property
    def axes(self) -> int:
        return len(self.size)

    @property
    def overlaps(self) -> bool:
        return any(map(int.__gt__, self.size, self.stride))

    def counts(self, extents: Integers) -> Integers:
        """Along each axis of each group."""
        along: Integers = ((extents - self.size) // self.stride + 1).clip(0)
        return along

    def origins(self, extents: Integers, numbers: Integers) -> Integers:
        """Of those boxes, in row-major order, in groups of those extents."""
        origins = self.counts(extents)
        for axis in reversed(range(self.axes)):
            numbers, origins[:, axis] = np.divmod(numbers, origins[:, axis])
        return origins * self.stride

"""Checks of what ops are given."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from tfbridge.errors import whole_number
from tfbridge.vision.raster import MAX_PIXELS

Range: TypeAlias = Sequence[float]  # least, most
Fill: TypeAlias = float | Sequence[float] | None  # for all channels, or for each
Size: TypeAlias = int | tuple[int, int]


def real(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> float:
    """A finite number."""
    if not isinstance(value, Real) or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number, not {value!r}")
    if not least <= float(value) <= most:
        bounds = f"at least {least:g}" if most == math.inf else f"from {least:g} to {most:g}"
        raise ValueError(f"{name} must be {bounds}, not {value!r}")
    return float(value)


def numbers(name: str, values: Any, counts: Sequence[int], *bounds: float) -> tuple[float, ...]:
    if np.ndim(values) != 1 or len(values) not in counts:
        raise ValueError(f"{name} must be {' or '.join(map(str, counts))} numbers, not {values!r}")
    return tuple(real(name, value, *bounds) for value in values)


def ordered(name: str, pair: Any, *bounds: float) -> Range:
    least, most = numbers(name, pair, (2,), *bounds)
    if least > most:
        raise ValueError(f"{name} must be (least, most), not {pair!r}")
    return least, most


def either_way(name: str, value: Any, most: float = math.inf) -> Range:
    """A range, or one number that reaches as far below 0 as above."""
    if np.ndim(value):
        return ordered(name, value, -most, most)
    return -real(name, value, 0, most), float(value)


def checked_fill(name: str, fill: Fill) -> tuple[float, ...]:
    values = np.atleast_1d(0 if fill is None else fill).tolist()
    return tuple(real(name, value) for value in values or [fill])


def checked_size(size: Any) -> tuple[int, int]:
    """(height, width), or one number for both."""
    if np.shape(size) not in ((), (2,)):
        raise ValueError(f"size must be a number or (height, width), not {size!r}")
    names, sides = (("height", "width"), size) if np.ndim(size) else (("size",) * 2, (size,) * 2)
    height, width = (whole_number(name, side, 1) for name, side in zip(names, sides, strict=True))
    if height * width > MAX_PIXELS:
        raise ValueError(f"size must be at most {MAX_PIXELS:,} pixels, not {height:,} by {width:,}")
    return height, width


def side_or_size(size: Any) -> Size:
    """Where one number is the length of the shorter side."""
    return checked_size(size) if np.ndim(size) else checked_size(size)[0]

"""Changes a sound's rate, for sound files and for video."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfbridge.errors import extra


def resampled_length(frames: int, stored: int, rate: int) -> int:
    return (2 * frames * rate + stored) // (2 * stored)


def resampled(samples: NDArray[Any], stored: int, rate: int) -> NDArray[Any]:
    """Along the first axis, to exactly `resampled_length`."""
    if stored == rate or not len(samples):
        return samples
    with extra("soxr", "audio"):
        import soxr

    length = resampled_length(len(samples), stored, rate)
    result: NDArray[Any] = soxr.resample(samples, stored, rate)[:length]
    if len(result) < length:  # it may round a half down
        result = np.concatenate([result, np.zeros_like(samples[:1])])
    return result

"""What every image decoder shares, and TensorFlow's layout of channels."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[Any]  # uint8 or uint16 [H, W, C]

MAX_PIXELS = 80_000_000
GREY_WEIGHTS = np.array([9797, 19234, 3737], np.uint32)  # libpng's, out of 32,768


class Region(NamedTuple):
    top: int
    left: int
    bottom: int
    right: int

    @staticmethod
    def all_of(pixels: Pixels) -> Region:
        return Region(0, 0, *pixels.shape[:2])


class Raster(ABC):
    """An image whose header has been read. Of an animation, it is the first frame.

    An intact file that cannot be read raises UnsupportedError. Any other error means damage.
    """

    height: int
    width: int
    channels: int
    wide = False  # whether its values have over 8 bits
    reduces = False  # whether `decode` takes an `out` of 1/2, 1/4 or 1/8 the size, rounded up

    @abstractmethod
    def decode(self, out: Pixels, needed: Region) -> None:
        """Fill at least that part of `out`, in its own dtype and channels."""

    def ignore_palette(self) -> None:  # noqa: B027
        """If it has one, give the indexes as grey."""

    def exif(self) -> bytes:
        """Empty if there is none, or if it has been applied."""
        return b""


class TooLargeError(ValueError):
    pass


def check_pixels(height: int, width: int) -> None:
    if not 0 < height * width <= MAX_PIXELS:
        kind = TooLargeError if height * width > 0 else ValueError
        raise kind(f"it is {height:,} by {width:,}, and the limit is {MAX_PIXELS:,} pixels")


def with_channels(pixels: Pixels, channels: int) -> Pixels:
    """Convert among grey, grey with alpha, RGB and RGBA. Alpha is dropped, not blended."""
    stored = pixels.shape[2]
    if stored == channels:
        return pixels
    colour = pixels[..., : 3 if stored >= 3 else 1]
    if channels < 3 <= stored:
        colour = (colour @ GREY_WEIGHTS >> 15)[..., None]
    result = np.empty((*pixels.shape[:2], channels), pixels.dtype)
    result[..., : 3 if channels >= 3 else 1] = colour
    if channels % 2 == 0:
        result[..., -1] = pixels[..., -1] if stored % 2 == 0 else np.iinfo(pixels.dtype).max
    return result


def fill(out: Pixels, pixels: Pixels) -> None:
    """Convert to the channels and dtype of `out`. A uint8 is a uint16's high byte."""
    pixels = with_channels(pixels, out.shape[2])
    out[...] = pixels >> 8 if pixels.itemsize > out.itemsize else pixels
    if pixels.itemsize < out.itemsize:
        out <<= 8

"""Turns an image upright, as its EXIF says."""

from __future__ import annotations

import struct
from contextlib import suppress

import numpy as np
from PIL import ExifTags, Image

from tfbridge.vision.raster import Pixels, Raster, Region

# For each orientation: whether axes are swapped, and then the steps down and across.
_UPRIGHT = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


def upright(image: Raster) -> Raster:
    exif = Image.Exif()
    with suppress(SyntaxError, struct.error):  # flawed metadata is passed over
        exif.load(image.exif())
        if (orientation := exif.get(ExifTags.Base.Orientation)) in _UPRIGHT:
            return _Turned(image, *_UPRIGHT[orientation])
    return image


class _Turned(Raster):
    def __init__(self, stored: Raster, swaps: bool, down: int, across: int) -> None:
        self._stored, self._swaps, self._steps = stored, swaps, (down, across)
        self.height, self.width = (stored.height, stored.width)[:: -1 if swaps else 1]
        self.channels, self.wide, self.reduces = stored.channels, stored.wide, stored.reduces

    def decode(self, out: Pixels, needed: Region) -> None:
        view = out[:: self._steps[0], :: self._steps[1]]
        view = view.swapaxes(0, 1) if self._swaps else view
        pixels = np.empty(view.shape, out.dtype)
        self._stored.decode(pixels, Region.all_of(pixels))
        view[...] = pixels

"""JPEG, through the libjpeg-turbo that Pillow has. TensorFlow's settings give its pixels."""

from __future__ import annotations

import os
import re
from functools import cache

import numpy as np
import PIL.Image

from tfbridge import native
from tfbridge.errors import UnsupportedError
from tfbridge.vision.raster import Pixels, Raster, Region, fill

_END = b"\xff\xd9"
_MARKER = re.compile(rb"\xff([^\0\xff])")
# libjpeg's words for a feature that it lacks, rather than for damage.
_LACKING = re.compile("Unsupported (JPEG|color)|not (implemented|supported)|omitted at compile")


@cache
def _decoder() -> native.JpegDecoder:
    extension: str = PIL.Image.core.__file__  # type: ignore[assignment, attr-defined]
    try:
        return native.JpegDecoder(os.fsencode(extension))
    except RuntimeError as error:
        raise ImportError(
            f"JPEG needs a Pillow that links to libjpeg-turbo, and this one will not do ({error}): "
            "run `pip install --force-reinstall --only-binary pillow pillow`"
        ) from None


def _classified(error: ValueError) -> Exception:
    if _LACKING.search(str(error)):
        return UnsupportedError(f"it is a kind of JPEG that libjpeg-turbo lacks ({error})")
    return error


class Jpeg(Raster):
    reduces = True

    def __init__(self, data: bytes, accurate: bool) -> None:
        try:
            self.height, self.width, components, bits, self._adobe, length = _decoder().header(data)
        except ValueError as error:
            raise _classified(error) from None
        # Checked here, so that it is found however few rows are decoded.
        if data.rfind(_END, length) < 0:
            raise ValueError("it is cut short")
        if bits != 8:
            raise UnsupportedError(f"it is a {bits}-bit JPEG")
        self._data, self._accurate, self._cmyk = data, accurate, components == 4
        self._header_bytes = length
        self.channels = 1 if components == 1 else 3

    def decode(self, out: Pixels, needed: Region) -> None:
        top, left, bottom, right = needed
        if out.shape[:2] == (self.height, self.width):
            self.decode_region(out[top:bottom, left:right], top, left)
        else:  # libjpeg-turbo 2.1 can crop wrongly while it reduces
            reduction = next(one for one in (2, 4, 8) if self.reduced_size(one) == out.shape[:2])
            self.decode_region(out[:bottom], reduction=reduction)

    def exif(self) -> bytes:
        data, at = self._data, 2
        while at < self._header_bytes and (marker := _MARKER.search(data, at)):
            start = marker.end() + 2
            at = marker.end() + int.from_bytes(data[marker.end() : start])
            if marker[1] == b"\xe1" and data.startswith(b"Exif\0", start):
                return data[start:at]
        return b""

    def reduced_size(self, reduction: int) -> tuple[int, int]:
        return -(-self.height // reduction), -(-self.width // reduction)

    def decode_region(self, out: Pixels, top: int = 0, left: int = 0, reduction: int = 1) -> None:
        """Fill `out` from that corner of the image, once it is reduced 1, 2, 4 or 8 times.

        These are the pixels that decoding it all would give, for a part of the work.
        """
        pixels = out
        if self._cmyk or out.itemsize > 1:
            pixels = np.empty((*out.shape[:2], 4 if self._cmyk else out.shape[2]), np.uint8)
        try:
            _decoder().decode(self._data, pixels, top, left, reduction, self._accurate)
        except ValueError as error:
            raise _classified(error) from None
        if self._cmyk:
            light = (pixels if self._adobe else 255 - pixels).astype(np.uint16)  # Adobe inverts it
            pixels = (light[..., :3] * light[..., 3:] // 255).astype(np.uint8)
        if pixels is not out:
            fill(out, pixels)

"""Image files, with their EXIF. The first byte chooses how they are declared."""

import io
import warnings
from unittest import mock

import numpy as np
from PIL import Image

import tfbridge as tb
from tfbridge.errors import RowError
from tfbridge.vision import decoding, jpeg, orientation, png, raster

TRACED = [
    decoding.open_image,
    jpeg.Jpeg.exif,
    orientation.upright,
    png.Png.__init__,
    png.Png._read_chunks,
    png.Png._read_samples,
]
_DECLARED = [tb.Image(orient=True), tb.Image(3, dtype="uint8"), tb.Image(palette=False)]


def run(data):
    """Returns whether it was decoded."""
    if not data:
        return False
    with mock.patch.object(raster, "MAX_PIXELS", 1 << 14), warnings.catch_warnings(action="ignore"):
        try:
            clips = decoding.encoded_clips([data[1:]], _DECLARED[data[0] % len(_DECLARED)])
            _, height, width, channels = clips.sizes[0]
            clips.pixels(
                0, np.empty((height, width, channels), np.uint8), raster.Region(0, 0, height, width)
            )
        except RowError:
            return False
    return True


def seeds():
    picture, exif = Image.fromarray(np.arange(189, dtype=np.uint8).reshape(7, 9, 3)), Image.Exif()
    exif[274] = 6
    for format, mode in (("JPEG", "RGB"), ("PNG", "RGB"), ("PNG", "P"), ("PNG", "LA")):
        picture.convert(mode).save(file := io.BytesIO(), format, exif=exif)
        yield from (bytes([number]) + file.getvalue() for number in range(len(_DECLARED)))

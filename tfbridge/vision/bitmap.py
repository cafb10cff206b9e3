"""BMP, WebP, PPM and AVIF, through Pillow, but never with pixels that a file lacks."""

from __future__ import annotations

import io
import struct
from typing import Any

import numpy as np
import PIL.features
from PIL import BmpImagePlugin, Image, ImageFile, PpmImagePlugin, WebPImagePlugin

from tfbridge.errors import UnsupportedError
from tfbridge.vision.raster import Pixels, Raster, Region, fill

_CHANNELS = {"1": 1, "L": 1, "LA": 2, "RGBA": 4, "PA": 4}  # by mode; the others become RGB
_WEBP_ALPHA, _WEBP_ANIMATED = 0x10, 0x02
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


class Bitmap(Raster):
    # The plugins are named outright, so Pillow never tries another format on untrusted bytes.
    plugin: type[ImageFile.ImageFile]
    _gives_ids = False

    def __init__(self, data: bytes) -> None:
        self._data = data
        self.height, self.width, self.channels = self._header()

    def decode(self, out: Pixels, needed: Region) -> None:
        try:
            fill(out, self._pixels())
        except Image.DecompressionBombError:
            problem = "it is above the limit that this program set in PIL.Image.MAX_IMAGE_PIXELS"
            raise UnsupportedError(problem) from None

    def ignore_palette(self) -> None:
        if self._open().mode == "P":
            self._gives_ids, self.channels = True, 1

    def exif(self) -> bytes:
        return self._open().getexif().tobytes()

    def _header(self) -> tuple[int, int, int]:
        image = self._open()
        self.wide = image.mode.startswith("I")
        return image.height, image.width, 1 if self.wide else _CHANNELS.get(image.mode, 3)

    def _open(self) -> ImageFile.ImageFile:
        return self.plugin(io.BytesIO(self._data))

    def _pixels(self) -> Pixels:
        image = self._open()
        _load_whole(image)
        if self.wide:
            return np.asarray(image).astype(np.uint16)[..., None]
        mode = "P" if self._gives_ids else _MODES[self.channels]
        return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))


def _load_whole(image: Any) -> None:
    """Pillow leaves missing rows black once any library has set LOAD_TRUNCATED_IMAGES."""

    def read(count: int) -> bytes:
        data: bytes = image.fp.read(count)
        if not data:
            raise ValueError("it is cut short")
        return data

    image.load_read = read  # the hook through which a plugin feeds its decoder
    try:
        image.load()
    finally:
        del image.load_read  # a cycle would keep the pixels until the next collection


class Bmp(Bitmap):
    plugin = BmpImagePlugin.BmpImageFile

    def _header(self) -> tuple[int, int, int]:
        self._start, header_size = struct.unpack_from("<II", self._data, 10)
        form = struct.unpack_from("<HI", self._data, 28) if header_size >= 40 else ()
        try:
            height, width, channels = super()._header()
        except OSError as error:
            if form and form[0] <= 64 and form[1] <= 6 and str(error).startswith("Unsupported"):
                raise UnsupportedError(f"it is a kind of BMP that Pillow lacks ({error})") from None
            raise
        # Pillow ignores the fourth byte of such pixels, and TensorFlow gives it as alpha.
        self._bgra = form == (32, 0)
        return height, width, 4 if self._bgra else channels

    def _pixels(self) -> Pixels:
        if not self._bgra:
            return super()._pixels()
        pixels = np.frombuffer(self._data, np.uint8, self.height * self.width * 4, self._start)
        top_first = struct.unpack_from("<i", self._data, 22)[0] < 0
        return pixels.reshape(self.height, self.width, 4)[
            :: 1 if top_first else -1, :, [2, 1, 0, 3]
        ]


class WebP(Bitmap):
    plugin = WebPImagePlugin.WebPImageFile

    def _header(self) -> tuple[int, int, int]:
        # Pillow allocates the canvas on opening, so the size is read here.
        form, data = self._data[12:16], self._data
        if form == b"VP8X":
            width, height = (int.from_bytes(data[at : at + 3], "little") + 1 for at in (24, 27))
            # TensorFlow gives an animation alpha too.
            return height, width, 4 if data[20] & (_WEBP_ALPHA | _WEBP_ANIMATED) else 3
        if form == b"VP8L":
            (bits,) = struct.unpack_from("<I", data, 21)
            return (bits >> 14 & 0x3FFF) + 1, (bits & 0x3FFF) + 1, 3 + (bits >> 28 & 1)
        width, height = struct.unpack_from("<HH", data, 26)
        return height & 0x3FFF, width & 0x3FFF, 3


class Ppm(Bitmap):
    plugin = PpmImagePlugin.PpmImageFile

    def _open(self) -> ImageFile.ImageFile:
        image: Any = super()._open()
        (tile,) = image.tile
        codec, extents, offset, arguments = tile
        if isinstance(arguments, tuple) and arguments[-1] > 255:  # the greatest value
            if image.mode != "I":
                raise UnsupportedError("it is a colour PPM of over 8 bits")
            # Pillow would stretch the values to 16 bits, and they are measurements.
            kept = ("raw", "I;16B") if codec == "ppm" else (codec, (arguments[0], 65_535))
            image.tile = [type(tile)(kept[0], extents, offset, kept[1])]
        return image  # type: ignore[no-any-return]


class Avif(Bitmap):
    def _open(self) -> ImageFile.ImageFile:
        if "avif" not in PIL.features.modules or not PIL.features.check_module("avif"):
            raise UnsupportedError("it is AVIF, which needs a wheel of Pillow 11.3 or later")
        from PIL import AvifImagePlugin

        image = AvifImagePlugin.AvifImageFile(io.BytesIO(self._data))
        # Pillow gives 8 bits without saying what there were; the codec's settings do.
        if self._data[self._data.index(b"av1C") + 6] & 0x40:
            raise UnsupportedError("it is an AVIF of over 8 bits")
        return image

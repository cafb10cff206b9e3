"""PNG, GIF, BMP and WebP, through Pillow, with channels laid out as TensorFlow lays them out."""

from __future__ import annotations

import io
import struct
from typing import Any

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray
from PIL import BmpImagePlugin, GifImagePlugin, Image, ImageFile, PngImagePlugin, WebPImagePlugin

Pixels = NDArray[np.uint8]

_GREY_WEIGHTS = np.array([9797, 19234, 3737], np.uint32)  # libpng's, out of 32,768
_PNG_CHANNELS = {0: 1, 2: 3, 3: 3, 4: 2, 6: 4}  # by colour type


def with_channels(pixels: Pixels, channels: int) -> Pixels:
    """Convert among grey, grey with alpha, RGB and RGBA. Alpha is dropped, not blended."""
    stored = pixels.shape[2]
    if stored == channels:
        return pixels
    colour = pixels[..., : 3 if stored >= 3 else 1]
    if channels < 3 <= stored:
        colour = (colour @ _GREY_WEIGHTS >> 15).astype(np.uint8)[..., None]
    result = np.empty((*pixels.shape[:2], channels), np.uint8)
    result[..., : 3 if channels >= 3 else 1] = colour
    if channels % 2 == 0:
        result[..., -1] = pixels[..., -1] if stored % 2 == 0 else 255
    return result


class Bitmap:
    """An image whose header has been read. Of an animation, it is the first frame."""

    # The plugins are named outright, so Pillow never tries another format on untrusted bytes.
    plugin: type[ImageFile.ImageFile]

    def __init__(self, data: bytes) -> None:
        self._data = data
        self.height, self.width, self.channels = self._header()

    def decode(self, out: Pixels, rows: int) -> None:
        out[...] = with_channels(self._pixels(), out.shape[2])

    def _header(self) -> tuple[int, int, int]:
        image = self._open()
        return image.height, image.width, {"L": 1, "1": 1, "RGBA": 4}.get(image.mode, 3)

    def _open(self) -> ImageFile.ImageFile:
        return self.plugin(io.BytesIO(self._data))

    def _pixels(self) -> Pixels:
        return _array(self._open(), {1: "L", 3: "RGB", 4: "RGBA"}[self.channels])


def _array(image: Image.Image, mode: str) -> Pixels:
    return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))


class Png(Bitmap):
    plugin = PngImagePlugin.PngImageFile

    def _header(self) -> tuple[int, int, int]:
        # Pillow checks neither the pixel data's checksums nor that the file is whole.
        view, at, kind, self._keyed = memoryview(self._data), 8, b"", False
        while kind != b"IEND":
            end = at + 8 + int.from_bytes(view[at : at + 4])
            if end + 4 > len(view):
                raise ValueError("it is cut short")
            kind = bytes(view[at + 4 : at + 8])
            critical = kind[:1].isupper()
            if critical and isal_zlib.crc32(view[at + 4 : end]) != int.from_bytes(
                view[end : end + 4]
            ):
                raise ValueError(f"its chunk {kind!r} fails its checksum")
            self._keyed |= kind == b"tRNS"
            at = end + 4
        width, height, depth, colour_type = struct.unpack_from(">IIBB", view, 16)
        self.wide_grey = depth == 16 and colour_type in (0, 4)
        self._wide_colour = depth == 16 and colour_type in (2, 6)
        return height, width, _PNG_CHANNELS[colour_type] + (colour_type == 3 and self._keyed)

    def decode(self, out: Pixels, rows: int) -> None:
        if out.itemsize == 2:
            if self.wide_grey:
                out[...] = np.atleast_3d(np.asarray(self._open()))
            else:
                out[...] = with_channels(self._pixels(), out.shape[2]).astype(np.uint16) * 257
            return
        if not (self._wide_colour and out.shape[2] == 1):
            super().decode(out, rows)
            return
        # Grey is mixed from all 16 bits. Reading the file as little-endian gives the low bytes.
        low: Any = self._open()
        low.tile = [type(tile)(*tile[:3], f"{low.mode};16L") for tile in low.tile]
        wide = self._pixels()[..., :3].astype(np.uint32) << 8 | np.asarray(low)[..., :3]
        out[..., 0] = (wide @ _GREY_WEIGHTS + (1 << 14)) >> 23

    def _pixels(self) -> Pixels:
        image = self._open()
        if image.mode.startswith("I"):  # 16-bit grey; Pillow keeps the high byte of the others
            wide = np.asarray(image)
            alpha = (wide != image.info.get("transparency", -1)) * 255
            return np.dstack([wide >> 8, alpha]).astype(np.uint8)
        mode = "L" if self.channels < 3 else "RGB"
        return _array(image, mode + "A" if self._keyed or self.channels % 2 == 0 else mode)


class Gif(Bitmap):
    plugin = GifImagePlugin.GifImageFile

    def _header(self) -> tuple[int, int, int]:
        if not self._data.rstrip(b"\0\r\n").endswith(b";"):
            raise ValueError("it is cut short")
        return *super()._header()[:2], 3

    def _pixels(self) -> Pixels:
        pixels = _array(self._open(), "RGBA")
        return pixels[..., :3] * (pixels[..., 3:] > 0)  # TensorFlow draws on black


class Bmp(Bitmap):
    plugin = BmpImagePlugin.BmpImageFile

    def _header(self) -> tuple[int, int, int]:
        height, width, channels = super()._header()
        self._start, header_size = struct.unpack_from("<II", self._data, 10)
        # Pillow ignores the fourth byte of such pixels, and TensorFlow gives it as alpha.
        self._bgra = header_size >= 40 and struct.unpack_from("<HI", self._data, 28) == (32, 0)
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
            return height, width, 4 if data[20] & 0x10 else 3
        if form == b"VP8L":
            (bits,) = struct.unpack_from("<I", data, 21)
            return (bits >> 14 & 0x3FFF) + 1, (bits & 0x3FFF) + 1, 3 + (bits >> 28 & 1)
        width, height = struct.unpack_from("<HH", data, 26)
        return height & 0x3FFF, width & 0x3FFF, 3

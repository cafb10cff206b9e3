"""TIFF, through Pillow, where that keeps every page, band and bit."""

from __future__ import annotations

import io
from typing import Any

from PIL import ImageFile, TiffImagePlugin
from PIL.ExifTags import Base as Tag

from tfbridge.errors import UnsupportedError
from tfbridge.vision.bitmap import Bitmap

# None, the fax codings, LZW, JPEG, deflate, PackBits, LZMA and Zstandard.
_COMPRESSIONS = (1, 2, 3, 4, 5, 6, 7, 8, 32946, 32773, 34925, 50000)
_NUMBER_KINDS = {1: "unsigned", 2: "signed", 3: "floating-point"}
_BIG_TIFF = 43


class Tiff(Bitmap):
    plugin = TiffImagePlugin.TiffImageFile

    def _header(self) -> tuple[int, int, int]:
        tags = self._first_directory()
        starts = tags.get(Tag.StripOffsets) or tags.get(Tag.TileOffsets)
        if not starts or tags.next is None:
            raise ValueError("it is cut short")
        lengths = tags.get(Tag.StripByteCounts) or tags.get(Tag.TileByteCounts) or [0]
        if max(map(sum, zip(starts, lengths, strict=False))) > len(self._data):
            raise ValueError("it is cut short")
        self._bands = tags.get(Tag.SamplesPerPixel, 1)
        if kind := self._unsupported(tags):
            raise UnsupportedError(f"it is a TIFF {kind}")
        return super()._header()

    def exif(self) -> bytes:
        return b""  # Pillow turns a TIFF upright

    def _first_directory(self) -> Any:
        if self._data[3] == _BIG_TIFF:
            raise UnsupportedError("it is a big-endian BigTIFF")
        header = self._data[: 16 if self._data[2] == _BIG_TIFF else 8]
        tags: Any = TiffImagePlugin.ImageFileDirectory_v2(header)
        stream = io.BytesIO(self._data)
        stream.seek(tags.next)
        tags.next = None  # and so it stays if the directory is not whole
        tags.load(stream)
        return tags

    def _unsupported(self, tags: Any) -> str | None:
        bits, number = max(tags.get(Tag.BitsPerSample, [1])), max(tags.get(Tag.SampleFormat, [1]))
        if tags.next:
            return "of several pages"
        if tags.get(Tag.NewSubfileType, 0) & 1:
            return "that starts with a preview, as a camera's raw file does"
        if (compression := tags.get(Tag.Compression, 1)) not in _COMPRESSIONS:
            return f"with compression {compression}"
        if number != 1 or (bits > 8 and (bits, self._bands) != (16, 1)):
            kind = _NUMBER_KINDS.get(number, "other")
            return f"with {self._bands} band(s) of {bits}-bit {kind} values"
        return None

    def _open(self) -> ImageFile.ImageFile:
        problem = f"it is a TIFF whose {self._bands} band(s) are not grey or colour, with any alpha"
        try:
            image = super()._open()
        except SyntaxError:
            raise UnsupportedError(problem) from None
        if len(image.getbands()) != self._bands or image.mode in ("LAB", "RGBX"):
            raise UnsupportedError(problem)
        self._require_every_strip(image)
        return image

    def _require_every_strip(self, image: Any) -> None:
        """Pillow leaves black whatever no strip or tile covers."""
        boxes = [tile[1] for tile in image.tile]
        area = sum((right - left) * (bottom - top) for left, top, right, bottom in boxes)
        in_planes = image.tag_v2.get(Tag.PlanarConfiguration) == 2 and image.tile[0][0] == "raw"
        if area < image.width * image.height * (self._bands if in_planes else 1):
            raise ValueError("some of its strips are missing")

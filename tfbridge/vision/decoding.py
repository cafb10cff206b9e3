"""Encoded images: told from content, sized from their headers, and decoded one at a time."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tfbridge import native
from tfbridge.errors import CorruptDataError, RowError, SchemaError
from tfbridge.vision.bitmap import Bitmap, Bmp, Gif, Pixels, Png, WebP
from tfbridge.vision.jpeg import Jpeg
from tfbridge.vision.program import Allocate, Clips, Integers

MAX_PIXELS = 80_000_000
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".apng", ".gif", ".bmp", ".webp"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".avif"),
)

_BITMAPS = ((0, b"\x89PNG\r\n\x1a\n", Png), (0, b"GIF8", Gif), (0, b"BM", Bmp), (8, b"WEBP", WebP))


def open_image(data: bytes, accurate_dct: bool = False) -> Jpeg | Bitmap:
    """Read an image's header."""
    if data.startswith(b"\xff\xd8\xff"):
        return Jpeg(data, accurate_dct)
    for offset, signature, reader in _BITMAPS:
        if data.startswith(signature, offset):
            return reader(data)
    if not data:
        raise ValueError("it is empty")
    raise ValueError(f"it is not JPEG, PNG, GIF, BMP or WebP, but starts with {data[:24]!r}")


def check_pixels(height: int, width: int) -> None:
    if not 0 < height * width <= MAX_PIXELS:
        raise ValueError(f"it is {height:,} by {width:,}, and the limit is {MAX_PIXELS:,} pixels")


def undecodable(row: int, error: Exception) -> Exception:
    """Decoders raise many classes for bad bytes, and do no I/O here."""
    problem = f'the image cannot be decoded: {error}; replace it, or pass on_error="skip"'
    return error if isinstance(error, MemoryError) else RowError(CorruptDataError, row, problem)


def encoded_clips(
    encoded: native.Spans | Sequence[bytes],
    channels: int | None,
    accurate_dct: bool,
    dtype: str | None = None,
) -> Clips:
    """Images whose sizes are known, and which are decoded as they are transformed."""
    images, sizes = [], np.empty((len(encoded), 4), np.int64)
    for row, data in enumerate(encoded.copies() if isinstance(encoded, native.Spans) else encoded):
        try:
            image = open_image(data, accurate_dct)
            check_pixels(image.height, image.width)
        except Exception as error:
            raise undecodable(row, error) from None
        if dtype is None and getattr(image, "wide_grey", False):
            problem = (
                'the image is grey of over 8 bits: give tb.Image or ImageDataset dtype="uint16" '
                'to keep its values, or dtype="uint8" to keep their high byte as TensorFlow does'
            )
            raise RowError(SchemaError, row, problem)
        images.append(image)
        sizes[row] = 1, image.height, image.width, channels or image.channels

    def decode(row: int, out: Pixels, rows: int) -> None:
        try:
            images[row].decode(out, rows)
        except Exception as error:
            raise undecodable(row, error) from None

    return Clips(decode, sizes, is_float=False, rank=3)


def uint16_pixels(
    encoded: native.Spans | Sequence[bytes],
    channels: int | None,
    accurate_dct: bool,
    empty: Allocate,
) -> tuple[Pixels, Integers]:
    """All images end to end in one flat array, and their shapes."""
    clips = encoded_clips(encoded, channels, accurate_dct, "uint16")
    assert callable(clips.pixels)
    shapes = clips.sizes[:, 1:]
    out, start = empty([int(shapes.prod(axis=1).sum())], np.uint16), 0
    for row, (height, width, depth) in enumerate(shapes.tolist()):
        stop = start + height * width * depth
        clips.pixels(row, out[start:stop].reshape(height, width, depth), height)
        start = stop
    return out, shapes

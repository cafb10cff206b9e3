"""Encoded images: told from content, sized from their headers, and decoded one at a time."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

import numpy as np

from tfbridge import native
from tfbridge.errors import ArgumentError, CorruptDataError, RowError, UnsupportedError
from tfbridge.features import Image
from tfbridge.vision.bitmap import Avif, Bmp, Ppm, WebP
from tfbridge.vision.gif import Gif
from tfbridge.vision.jpeg import Jpeg
from tfbridge.vision.orientation import upright
from tfbridge.vision.png import Png
from tfbridge.vision.program import Allocate, Clips, Integers
from tfbridge.vision.raster import Pixels, Raster, Region, TooLargeError, check_pixels
from tfbridge.vision.tiff import Tiff

_READERS: list[tuple[re.Pattern[bytes], Callable[[bytes], Raster]]] = [
    (re.compile(rb"\x89PNG\r\n\x1a\n"), Png),
    (re.compile(rb"GIF8"), Gif),
    (re.compile(rb"BM"), Bmp),
    (re.compile(rb"(?s).{8}WEBP"), WebP),
    (re.compile(rb"II[*+]\0|MM\0[*+]"), Tiff),
    (re.compile(rb"P[1-6]\s+[\d#]"), Ppm),
    (re.compile(rb"(?s).{4}ftyp(.{4}){0,8}avi[fs]"), Avif),
]
_OTHER_FORMATS = {
    "JPEG 2000": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    "JPEG XL": rb"\0\0\0\x0cJXL |\xff\x0a",
    "JPEG XR": rb"II\xbc\x01",
    "HEIF": rb".{4}ftyp(hei[cmsx]|hev[cx]|m[is]f1)",
    "a camera's raw file": rb"IIRO|IIU\0|FUJIFILMCCD|.{4}ftypcrx ",
    "OpenEXR": rb"v/1\x01",
    "Radiance HDR": rb"#\?(RADIANCE|RGBE)",
    "PFM": rb"P[Ff]\s+\d",
    "PAM": rb"P7\n",
    "DICOM": rb".{128}DICM",
    "FITS": rb"SIMPLE  =",
    "Photoshop's PSD": rb"8BPS",
    "an icon": rb"\0\0[\x01\x02]\0[^\0]\0|icns",
    "QOI": rb"qoif",
    "DDS": rb"DDS \x7c",
    "PCX": rb"\x0a[\0\x02-\x05]\x01[\x01\x02\x04\x08]",
    "SGI": rb"\x01\xda[\0\x01][\x01\x02]",
    "Sun raster": rb"\x59\xa6\x6a\x95",
    "TGA": rb".[\0\x01][\x01-\x03\x09-\x0b].{13}[\x01\x08\x0f\x10\x18\x20]",
    "SVG": rb"(<\?xml.{,500})?\s*<svg",
    "PDF or PostScript": rb"%PDF-|%!PS",
}


def open_image(data: bytes, accurate_dct: bool = False) -> Raster:
    """Read an image's header."""
    if data.startswith(b"\xff\xd8\xff"):
        return Jpeg(data, accurate_dct)
    for signature, reader in _READERS:
        if signature.match(data):
            return reader(data)
    if not data:
        raise ValueError("it is empty")
    for name, other in _OTHER_FORMATS.items():
        if re.match(other, data, re.DOTALL):
            raise UnsupportedError(f"it is {name}")
    formats = "JPEG, PNG, GIF, BMP, WebP, TIFF, PPM or AVIF"
    raise ValueError(f"it is not {formats}, but starts with {data[:24]!r}")


def undecodable(row: int, error: Exception) -> Exception:
    """Decoders raise many classes for bad bytes, and do no I/O here."""
    if isinstance(error, MemoryError | ImportError):
        return error
    if isinstance(error, UnsupportedError | TooLargeError):
        advice = (
            "scale it down or cut it into tiles"
            if isinstance(error, TooLargeError)
            else "store it as PNG or as an array in HDF5 or TFRecord"
        )
        problem = f'the image is not supported: {error}; {advice}, or pass on_error="skip"'
        return RowError(UnsupportedError, row, problem)
    problem = f'the image cannot be decoded: {error}; replace it, or pass on_error="skip"'
    return RowError(CorruptDataError, row, problem)


def is_wide_grey(image: Raster) -> bool:
    """Whether its values are likely to be measurements, whose low byte matters."""
    return image.wide and image.channels < 3


def _opened(data: bytes, declared: Image) -> Raster:
    image = open_image(data, declared.dct == "accurate")
    check_pixels(image.height, image.width)
    if not declared.palette:
        image.ignore_palette()
    return upright(image) if declared.orient else image


def encoded_clips(encoded: native.Spans | Sequence[bytes], declared: Image) -> Clips:
    """Images whose sizes are known, and which are decoded as they are transformed."""
    images, sizes = list[Raster](), np.empty((len(encoded), 4), np.int64)
    contents = encoded.copies() if isinstance(encoded, native.Spans) else encoded
    firsts = _first_equals(contents)
    for row, data in enumerate(contents):
        if firsts[row] < row:
            images.append(images[firsts[row]])
            sizes[row] = sizes[firsts[row]]
            continue
        try:
            image = _opened(data, declared)
        except Exception as error:
            raise undecodable(row, error) from None
        if declared.dtype is None and is_wide_grey(image):
            problem = (
                'the image is grey of over 8 bits: give tb.Image or ImageDataset dtype="uint16" '
                'to keep its values, or dtype="uint8" to keep their high byte as TensorFlow does'
            )
            raise RowError(ArgumentError, row, problem)
        if not declared.palette and declared.channels == 1 and image.channels > 2:
            problem = (
                "the image holds colours, not ids: read it with channels=3, and map them to ids"
            )
            raise RowError(ArgumentError, row, problem)
        images.append(image)
        sizes[row] = 1, image.height, image.width, declared.channels or image.channels

    lasts, kept = {first: row for row, first in enumerate(firsts)}, dict[int, Pixels]()

    def decode(row: int, out: Pixels, needed: Region) -> None:
        comes_again = row < lasts[first := firsts[row]]
        if first in kept and kept[first].shape == out.shape:
            out[...] = kept[first] if comes_again else kept.pop(first)
            return
        try:
            images[row].decode(out, Region.all_of(out) if comes_again else needed)
        except Exception as error:
            raise undecodable(row, error) from None
        if out.itemsize > 1 and not (declared.palette or images[row].wide):
            out >>= 8  # ids are not stretched
        if comes_again:
            kept[first] = out.copy()

    may_reduce = np.array([one.reduces for one in images]) if declared.reduce else None
    return Clips(decode, sizes, is_float=False, rank=3, may_reduce=may_reduce)


def _first_equals(contents: Sequence[bytes]) -> list[int]:
    """Windows share their frames. Hashing whole images would cost too much for other data."""
    seen: dict[tuple[int, bytes], int] = {}
    samples = ((len(data), data[:: len(data) // 64 + 1]) for data in contents)
    likely = (seen.setdefault(sample, row) for row, sample in enumerate(samples))
    return [first if contents[first] == contents[row] else row for row, first in enumerate(likely)]


def uint16_pixels(
    encoded: native.Spans | Sequence[bytes], declared: Image, empty: Allocate
) -> tuple[Pixels, Integers]:
    """All images end to end in one flat array, and their shapes."""
    clips = encoded_clips(encoded, declared)
    assert callable(clips.pixels)
    shapes = clips.sizes[:, 1:]
    out, start = empty([int(shapes.prod(axis=1).sum())], np.uint16), 0
    for row, (height, width, depth) in enumerate(shapes.tolist()):
        stop = start + height * width * depth
        pixels = out[start:stop].reshape(height, width, depth)
        clips.pixels(row, pixels, Region.all_of(pixels))
        start = stop
    return out, shapes

"""Stores pixels as PNG."""

from __future__ import annotations

import io
import struct
import zlib
from typing import Any

import numpy as np
import PIL.Image
import torch

from tfbridge.encoding.values import (
    Array,
    as_array,
    cast,
)
from tfbridge.errors import SchemaError
from tfbridge.features import (
    Image,
)

_PNG_FILTER_UP, _PNG_COLOUR_TYPES = 2, {1: 0, 2: 4, 3: 2, 4: 6}


def encoded_image(image: Any, declaration: Image) -> bytes:
    """Bytes are stored as they are, and pixels as PNG."""
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    pixels = as_array(image)
    dtype = declaration.dtype or "uint8"
    if dtype == "uint16" and pixels.dtype.kind in "iu":
        pixels = cast(pixels, torch.uint16)
    shaped = pixels.ndim in (2, 3) and pixels.shape[2:] <= (4,) and pixels.size
    if pixels.dtype != dtype or not shaped:
        found = f"{pixels.dtype} {list(pixels.shape)}"
        advice = ': declare it with dtype="uint16"' if shaped and pixels.dtype == "uint16" else ""
        raise SchemaError(f"an image is encoded bytes or {dtype} [H, W, C], not {found}{advice}")
    if dtype == "uint16":
        return _wide_png(np.atleast_3d(pixels))
    stream = io.BytesIO()
    PIL.Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels).save(stream, "PNG")
    return stream.getvalue()


def _wide_png(pixels: Array) -> bytes:
    """Of 16-bit images, Pillow writes only grey."""
    height, width, channels = pixels.shape
    rows = np.ascontiguousarray(pixels, ">u2").reshape(height, -1).view(np.uint8)
    filtered = np.insert(np.diff(rows, axis=0, prepend=np.uint8(0)), 0, _PNG_FILTER_UP, axis=1)
    header = struct.pack(">IIBB3x", width, height, 16, _PNG_COLOUR_TYPES[channels])
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(filtered.tobytes()), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks
    )

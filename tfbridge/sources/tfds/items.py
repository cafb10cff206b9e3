"""Values that TFDS packs into bytes: tensors, plain or deflated, and images of wide types."""

from __future__ import annotations

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from isal import igzip_lib, isal_zlib
from PIL import PngImagePlugin

from tfbridge import native
from tfbridge.errors import CorruptDataError, RowError, SchemaError
from tfbridge.features import Raw, Shape
from tfbridge.runtime.columns import Column, Unequal
from tfbridge.runtime.images import Encoded
from tfbridge.runtime.memory import Array, Memory, numpy_dtype
from tfbridge.sources.example.arrays import raw_column
from tfbridge.vision.decoding import check_pixels, open_image, undecodable

MAX_INFLATED_BYTES = 1 << 31


def tensors(
    values: list[bytes], dtype: Any, shape: Shape, shapes: Array | None, zlib: bool, memory: Memory
) -> Column:
    """`shapes` has each tensor's own, where several sizes are unknown."""
    if zlib:
        limit = MAX_INFLATED_BYTES
        if None not in shape:
            limit = min(limit, dtype.itemsize * math.prod(size or 1 for size in shape))
        values = [_inflated(value, limit, row) for row, value in enumerate(values)]
    if None not in shape[1:]:
        return raw_column(Raw(dtype, shape), native.Spans.of(values), memory)
    rows = []
    for row, value in enumerate(values):
        with _fitting(row):
            flat = np.frombuffer(value, numpy_dtype(dtype)).copy()
        rows.append(shaped(flat, shape if shapes is None else tuple(shapes[row]), row))
    return rows


def shaped(flat: Array, shape: Shape, row: int) -> torch.Tensor:
    with _fitting(row):
        return Memory().tensor(flat.reshape([-1 if size is None else size for size in shape]))


@contextmanager
def _fitting(row: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise RowError(SchemaError, row, f"the tensor does not fit its shape: {error}") from None


def _inflated(value: bytes, limit: int, row: int) -> bytes:
    inflater = isal_zlib.decompressobj()
    try:
        data = inflater.decompress(value, limit + 1)
    except igzip_lib.IsalError as error:  # type: ignore[misc]
        raise RowError(CorruptDataError, row, f"the tensor does not inflate: {error}") from None
    if len(data) > limit:
        raise RowError(SchemaError, row, f"the tensor inflates to more than {limit:,} bytes")
    if not inflater.eof:
        raise RowError(CorruptDataError, row, "the deflated tensor is cut short")
    return data


def float_images(images: Encoded, memory: Memory) -> Column:
    """Each float32 is stored as the four bytes of an RGBA pixel."""
    pixels = Encoded(images.images, 4, False).resolve(memory)
    if isinstance(pixels, Unequal):
        return Unequal(image.view(np.float32) for image in pixels)
    assert isinstance(pixels, np.ndarray)
    return pixels.view(np.float32) if pixels.size else np.empty((0, 0, 0, 1), np.float32)


def uint16_images(images: Encoded) -> Column:
    """16-bit grey PNG, as depth cameras give."""
    rows = Unequal()
    for row in range(len(images.images)):
        try:
            data = images.images[row]
            header = open_image(data)
            check_pixels(header.height, header.width)
            image = PngImagePlugin.PngImageFile(io.BytesIO(data))
            if not image.mode.startswith("I"):
                raise ValueError("it is not a 16-bit grey PNG")
            rows.append(np.array(image, np.uint16)[..., None])
        except Exception as error:
            raise undecodable(row, error) from None
    if not rows:
        return np.empty((0, 0, 0, 1), np.uint16)
    return np.stack(rows) if len({row.shape for row in rows}) == 1 else rows

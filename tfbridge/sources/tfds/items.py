"""Values that TFDS packs into bytes: tensors, plain or deflated, and images of wide types."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from isal import igzip_lib, isal_zlib

from tfbridge import native
from tfbridge.columns.images import Encoded, KeptEncoded
from tfbridge.columns.kinds import Column, Unequal
from tfbridge.columns.memory import Array, Memory, numpy_dtype
from tfbridge.errors import CorruptDataError, RowError, SchemaError, UnsupportedError
from tfbridge.features import Image, Raw, Shape
from tfbridge.sources.example.arrays import raw_column
from tfbridge.sources.tfds.schema import Field
from tfbridge.vision.program import Clips

MAX_INFLATED_BYTES = 1 << 31
_PNG = b"\x89PNG"
_PNG_DEPTH_AND_COLOUR = slice(24, 26)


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


class _KeptWide(KeptEncoded):
    def clips(self) -> Clips:
        dtype = self.declared.dtype or "float32"
        problem = (
            f"transform decodes only uint8 images, and these are {dtype}; leave them out of "
            "it, or read them with decode_images=True and make them float32 in a map"
        )
        raise RowError(SchemaError, 0, problem)


def images(stored: Encoded, field: Field, decode: bool, memory: Memory) -> Column:
    """Images of the declared type. As in TFDS, uint8 cuts a 16-bit file and uint16 widens any."""
    channels = stored.declared.channels
    arguments = (
        stored.files,
        Image(channels, dtype=None if field.dtype == "float32" else field.dtype),
    )
    if not decode:
        return (KeptEncoded if field.dtype == "uint8" else _KeptWide)(*arguments)
    if field.guessed and channels in (None, 1):
        _refuse_wide_grey(stored)
    if field.dtype == "float32":
        return _float_images(stored, memory)
    return Encoded(*arguments) if field.dtype == "uint8" else Encoded(*arguments).resolve(memory)


def _refuse_wide_grey(stored: Encoded) -> None:
    for row in range(len(stored.files)):
        data = stored.files[row]
        if data.startswith(_PNG) and data[_PNG_DEPTH_AND_COLOUR] == b"\x10\x00":
            problem = (
                "this is a 16-bit grey PNG, and a folder with no features.json does not say "
                "whether to keep its low byte; pass decode_images=False and decode it in a map"
            )
            raise RowError(UnsupportedError, row, problem)


def _float_images(images: Encoded, memory: Memory) -> Column:
    """Each float32 is stored as the four bytes of an RGBA pixel."""
    pixels = Encoded(images.files, Image(4)).resolve(memory)
    if isinstance(pixels, Unequal):
        return Unequal(image.view(np.float32) for image in pixels)
    assert isinstance(pixels, np.ndarray)
    return pixels.view(np.float32) if pixels.size else np.empty((0, 0, 0, 1), np.float32)

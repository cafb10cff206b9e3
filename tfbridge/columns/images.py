"""Columns of images: as input to `tb.vision`, and as its results."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from tfbridge import native
from tfbridge.columns.kinds import (
    Column,
    Deferred,
    FileBytes,
    Grouped,
    Scattered,
    Unequal,
    resolved,
)
from tfbridge.columns.memory import Array, Memory
from tfbridge.errors import ArgumentError, RowError, SchemaError
from tfbridge.features import Image
from tfbridge.ragged import Ragged
from tfbridge.vision.decoding import encoded_clips, uint16_pixels
from tfbridge.vision.program import Clips, Integers, Program, compile_ops
from tfbridge.vision.running import run

_FILE_STARTS = b"\xff\xd8\xff\xe0", b"\xff\xd8\xff\xe1", b"\xff\xd8\xff\xdb", b"\x89PNG"


@dataclass(frozen=True, slots=True)
class Encoded(FileBytes):
    """One encoded image in each row."""

    declared: Image

    def clips(self) -> Clips:
        if self.declared.dtype == "uint16":
            problem = (
                'transform takes uint16 only as Masks(field): otherwise use dtype="uint8" to keep '
                "their high byte, or make them float32 in a map before it"
            )
            raise RowError(ArgumentError, 0, problem)
        return encoded_clips(self.files, self.declared)

    def resolve(self, memory: Memory) -> Column:
        if self.declared.dtype == "uint16":
            return _stacked_if_alike(*uint16_pixels(self.files, self.declared, memory.empty))
        clips = self.clips()
        return computed(compile_ops((), [clips], ()), clips, self, memory)[0]


class KeptEncoded(Encoded):
    """Images that are delivered as their bytes, unless a transform decodes them."""

    def resolve(self, memory: Memory) -> Column:
        return self.files.copies() if isinstance(self.files, native.Spans) else list(self.files)


def holds_bytes(value: Any) -> bool:
    """Whether this is bytes, or lists with nothing else in them."""
    if isinstance(value, bytes):
        return True
    return type(value) in (list, tuple) and all(map(holds_bytes, value))


def as_encoded(rows: Sequence[Any]) -> Deferred:
    """Ragged of image bytes, or of lists of them. Lists of one length will be stacked."""
    single = [isinstance(row, bytes) for row in rows]
    if all(single):
        return Encoded(rows, Image())
    if any(single):
        raise RowError(SchemaError, 0, "some rows hold one image, and others a list of them")
    lengths = [len(row) for row in rows]
    items = as_encoded([item for row in rows for item in row])
    return Grouped(items, np.cumsum([0, *lengths]), fixed=min(lengths) == max(lengths))


def as_clips(column: Column, memory: Memory) -> Clips:
    if isinstance(column, Encoded):
        return column.clips()
    if isinstance(column, Scattered):
        return Clips.alike(column.spans, column.shape, column.dtype)
    column = resolved(column, memory)
    refuse_encoded_rows(column)
    if isinstance(column, np.ndarray):
        offsets = np.arange(len(column) + 1) * column[:1].nbytes
        spans = native.Spans.cut(np.ascontiguousarray(column), offsets)
        return Clips.alike(spans, column.shape[1:], column.dtype)
    if isinstance(column, Ragged) and isinstance(column.values, np.ndarray):
        bounds = pairwise(column.offsets.tolist())
        column = Unequal(column.values[start:stop] for start, stop in bounds)
    if not isinstance(column, Unequal):
        problem = "transform needs pixels; declare the field as tb.Image or tb.Raw"
        raise RowError(SchemaError, 0, problem)
    return Clips.of(column)


def starts_as_image(row: Array) -> bool:
    """Whether these uint8 numbers begin as a JPEG or PNG file does."""
    return row[:4].tobytes() in _FILE_STARTS


def refuse_encoded_rows(column: Any) -> None:
    """Rows of uint8 that each hold an image's file would pass for a grey picture."""
    rows = column.values if isinstance(column, Ragged) else column[0] if len(column) else None
    if not (isinstance(rows, np.ndarray) and rows.dtype == np.uint8 and rows.ndim in (1, 2)):
        return
    if rows.size and starts_as_image(rows.reshape(-1, rows.shape[-1])[0]):
        problem = (
            "these bytes are an encoded image, not pixels; declare the field as "
            "tb.HDF5Field(path, feature=tb.Image()), or in a TFRecord as tb.Image()"
        )
        raise RowError(ArgumentError, 0, problem)


def computed(
    programs: Sequence[Program], clips: Clips, before: Column, memory: Memory
) -> list[Column]:
    """Run programs, and give the results of each the form that the column had `before`."""
    each = zip(run(programs, clips, memory.empty, memory.scratch), programs, strict=True)
    return [_shaped(values, program.shapes(), before) for values, program in each]


def _shaped(values: Array, shapes: Integers, before: Column) -> Column:
    of_frames = shapes.shape[1] == 4 and len(shapes) and (shapes[:, 1:] == shapes[0, 1:]).all()
    if isinstance(before, Ragged) and of_frames:
        return Ragged(values.reshape(before.offsets[-1], *shapes[0, 1:]), before.offsets)
    return _stacked_if_alike(values, shapes)


def _stacked_if_alike(values: Array, shapes: Integers) -> Column:
    """The column of the images that lie end to end in `values`."""
    if not len(shapes):
        return values.reshape([0] * (1 + shapes.shape[1]))
    if (shapes == shapes[0]).all():
        return values.reshape(len(shapes), *shapes[0].tolist())
    parts: list[Array] = np.split(values, np.cumsum(shapes.prod(axis=1))[:-1])
    return Unequal(part.reshape(shape) for part, shape in zip(parts, shapes, strict=True))

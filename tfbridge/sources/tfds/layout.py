"""How TFDS lays a field out in an Example, and how to make its column from what was parsed."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from tfbridge.columns.images import Encoded
from tfbridge.columns.kinds import Column, Columns, Grouped, grouped, row_of
from tfbridge.columns.memory import Memory
from tfbridge.columns.names import Nested
from tfbridge.errors import RowError, SchemaError
from tfbridge.features import Audio, Bytes, Feature, Float, Image, Int, Raw, Shape
from tfbridge.order.refs import Integers
from tfbridge.ragged import Ragged
from tfbridge.sources.tfds import items
from tfbridge.sources.tfds.schema import RAGGED_LENGTHS, RAGGED_VALUES, Field

_VALUES, _LENGTHS = f"/{RAGGED_VALUES}", f"/{RAGGED_LENGTHS}"
_MOST_VALUES = 1 << 29  # as many floats as fill the largest Example
_MOST_FILLED_VALUES = 1 << 22


class Layout:
    """`stored` declares the Example's keys. A field that cannot be read raises ValueError."""

    def __init__(self, field: Field, decode_images: bool, audio: Audio | None) -> None:
        self.audio = audio if field.is_sound else None
        if field.kind not in ("tensor", "text", "label", "image"):
            raise ValueError(field.kind)
        if not field.keys:
            raise ValueError("a top-level feature that is not a dict")
        if field.encoding not in ("none", "bytes", "zlib"):
            raise ValueError(f"the encoding {field.encoding!r}")
        if field.kind != "image":
            _require_sane_size(field)
        self.name, self._field, self._decode = Nested.of(field.keys), field, decode_images
        self._dtype = None if field.dtype == "bytes" else Raw(field.dtype, ()).dtype
        self._packed = field.encoding != "none"
        self._own_shapes = self._packed and field.shape.count(None) > 1
        self._key = field.path + "/value" * self._own_shapes
        self._lengths = field.lengths
        self._reshape: Shape | None = None
        shape = () if self._packed or field.kind == "image" else field.shape
        if None in shape:
            whole = self._lengths + shape
            if whole.count(None) > 1 or len(self._lengths) > 1:
                raise ValueError("several unknown sizes with no encoding")
            if whole[0] is not None and self._dtype is None:
                raise ValueError("strings with an unknown size that is not the first")
            self._reshape = None if whole[0] is None else whole
            self._lengths, shape = (None,), () if self._reshape else shape[1:]
        self.stored: dict[str, Feature] = {}
        outer = (None,) if self._lengths else ()
        self._declare(self._key, self._feature(outer, shape))
        if self._own_shapes:
            self._declare(f"{field.path}/shape", Int((*outer, len(field.shape))))

    @property
    def is_one_list(self) -> bool:
        """Whether its items lie one after another under a single key."""
        return len(self.stored) == len(self._lengths) == 1 and not self._reshape

    def column(self, parsed: Columns, memory: Memory) -> Column:
        values, offsets = self._items(parsed, self._key)
        shapes = None
        if self._own_shapes:
            shapes, own = self._items(parsed, f"{self._field.path}/shape")
            if offsets is not None:
                _require(np.diff(own) == np.diff(offsets), "the tensors and shapes do not pair up")
        try:
            column = self._converted(values, shapes, memory)
        except RowError as error:
            error.row = error.row if offsets is None else row_of(offsets, error.row)
            raise
        if offsets is None:
            return column
        if self._reshape:
            assert isinstance(column, np.ndarray)
            rows = enumerate(pairwise(offsets))
            return [items.shaped(column[a:b], self._reshape, row) for row, (a, b) in rows]
        for level, length in zip(self._levels(parsed, offsets), self._lengths[::-1], strict=True):
            column = grouped(column, level, fixed=length is not None)
        return column

    def _declare(self, key: str, feature: Feature) -> None:
        self.stored[key + _VALUES * (len(self._lengths) > 1)] = feature
        for level in range(len(self._lengths) - 1):
            self.stored[f"{key}{_LENGTHS}{level}"] = Int((None,))

    def _feature(self, outer: Shape, shape: Shape) -> Feature:
        field, dtype = self._field, self._dtype
        if field.kind == "image":
            channels = field.shape[-1] if len(field.shape) == 3 else 0
            whole = field.dtype in ("uint8", "uint16") and channels in (None, 1, 3, 4)
            if not whole and (field.dtype, channels) != ("float32", 1):
                if self._decode:
                    raise ValueError(f"decoding {field.dtype} images of shape {field.shape}")
                channels = None
            return Image(channels, shape=outer)
        if self.audio:
            return self.audio.with_shape(outer)
        filled = field.optional and not outer and not self._packed
        default = np.full([size or 0 for size in shape], _least(dtype), object) if filled else None
        if dtype is None or self._packed:
            return Bytes(outer + shape, default=default)
        if dtype.is_floating_point:
            return Float(outer + shape, dtype=dtype, default=default)
        stored = torch.int64 if dtype is torch.uint64 else dtype
        return Int(outer + shape, dtype=stored, default=default)

    def _items(self, parsed: Columns, key: str) -> tuple[Any, Any]:
        """A key's innermost items, and where each record's start; None if each has one."""
        column = parsed[key + _VALUES * (len(self._lengths) > 1)]
        if not self._lengths:
            return column, None
        if isinstance(column, list):
            return [item for row in column for item in row], np.cumsum([0, *map(len, column)])
        assert isinstance(column, Ragged | Grouped)
        return column.values if isinstance(column, Ragged) else column.items, column.offsets

    def _converted(self, values: Any, shapes: Any, memory: Memory) -> Column:
        field = self._field
        if isinstance(values, Encoded):
            return items.images(values, field, self._decode, memory)
        if self._packed:
            zlib = field.encoding == "zlib"
            return items.tensors(values, self._dtype, field.shape, shapes, zlib, memory)
        if field.kind == "text":
            # TFDS lets any bytes into Text, and this keeps them all.
            return [value.decode(errors="surrogateescape") for value in values]
        column: Column = values.view(np.uint64) if field.dtype == "uint64" else values
        return column

    def _levels(self, parsed: Columns, offsets: Integers) -> list[Integers]:
        """The offsets of each sequence, from the innermost out."""
        levels = []
        for level in reversed(range(len(self._lengths) - 1)):
            lengths = parsed[f"{self._key}{_LENGTHS}{level}"]
            assert isinstance(lengths, Ragged)
            sizes, fixed = np.asarray(lengths.values), self._lengths[level + 1]
            sound = (sizes >= 0) & (sizes <= offsets[-1]) if fixed is None else sizes == fixed
            _require(sound, "a nested sequence has an impossible length", lengths.offsets)
            levels.append(np.concatenate([[0], np.cumsum(sizes)]))
            adds_up = (levels[-1][lengths.offsets] == offsets)[1:]
            _require(adds_up, "the lengths of the nested sequences do not match their values")
            offsets = lengths.offsets
        if (length := self._lengths[0]) is not None:
            _require(np.diff(offsets) == length, f"the sequence does not have {length} items")
        return [*levels, offsets]


def _least(dtype: torch.dtype | None) -> bytes | float:
    """What TFDS gives for an absent optional value."""
    if dtype is None:
        return b""
    if dtype is torch.float64:
        return -math.inf  # its least, after passing through float32
    if dtype.is_floating_point:
        return torch.finfo(dtype).min
    return 0 if dtype is torch.bool else torch.iinfo(dtype).min


def _require_sane_size(field: Field) -> None:
    limit = _MOST_FILLED_VALUES if field.optional else _MOST_VALUES
    if field.encoding != "none":
        limit = items.MAX_INFLATED_BYTES
    if math.prod(size or 1 for size in field.shape) > limit:
        raise ValueError(f"the shape {list(field.shape)} is above the limit of {limit:,} values")


def _require(sound: Any, problem: str, offsets: Integers | None = None) -> None:
    if not sound.all():
        place = int(sound.argmin())
        raise RowError(SchemaError, place if offsets is None else row_of(offsets, place), problem)

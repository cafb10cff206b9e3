"""Columns of masks. Ids are only copied, so their bytes pass through the kernels as channels."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tfbridge.columns.images import (
    Encoded,
    as_clips,
    refuse_encoded_rows,
)
from tfbridge.columns.kinds import (
    Column,
    Unequal,
    resolved,
)
from tfbridge.columns.memory import Array, Memory
from tfbridge.errors import ArgumentError, RowError, SchemaError
from tfbridge.features import Image
from tfbridge.ragged import Ragged
from tfbridge.stages.transform.fields import Field, channels_last, check_layout
from tfbridge.vision.program import (
    AREA,
    Clips,
    Program,
)
from tfbridge.vision.targets import Masks


class MaskField(Field):
    """`lead` is the image that it follows. From `colour_channels` on, a decoded mask is refused."""

    def __init__(
        self, masks: Masks, lead: Field | None, colour_channels: float, *arguments: Any
    ) -> None:
        self._fill, self._lead, self._colour_channels = masks.fill, lead, colour_channels
        super().__init__(masks.field, *arguments)

    def _as_clips(self, column: Column, layout: str | None) -> Clips:
        items, first = self._ids(column)
        shape = first.shape[isinstance(items, np.ndarray) :]
        if (
            not isinstance(column, Encoded)
            and len(shape) > 2
            and self._colour_channels <= shape[-1] <= 4
        ):
            problem = (
                "this mask was decoded before the transform, when any palette became colours; "
                "declare it with palette=False, or put the transform first"
            )
            raise RowError(ArgumentError, 0, problem)
        is_stack = (
            len(shape) == 3 and not isinstance(column, Encoded) and self._is_stack(shape, layout)
        )
        self._dtype, self._is_flat = first.dtype, len(shape) == 2 or is_stack
        if (fill := np.array(self._fill).astype(self._dtype)) != self._fill:
            raise RowError(
                ArgumentError, 0, f"a mask of {self._dtype} cannot hold fill={self._fill}"
            )
        self.is_channels_first = layout == "channels_first" and not self._is_flat
        items = channels_last(items, self._memory) if self.is_channels_first else items
        self._items = _each_array(self._as_bytes, items)
        clips = as_clips(self._items, self._memory)
        if layout is None and not self._is_flat:
            check_layout(clips.sizes // [1, 1, 1, self._dtype.itemsize], clips.rank)
        self._check_not_turned(clips)
        return replace(clips, mask_fill=fill.tobytes())

    def _ids(self, column: Column) -> tuple[Any, Array]:
        """The column as arrays, and the first of them."""
        if isinstance(column, Encoded):
            own = column.declared
            declared = Image(
                1 if own.channels == 1 else None, dtype=own.dtype, palette=False, orient=own.orient
            )
            column = Encoded(column.files, declared)
        items: Any = resolved(column, Memory())
        if isinstance(items, np.ndarray) and not len(items):  # every list is empty
            items = items.reshape(0, 1, 1, 1)
        refuse_encoded_rows(items)
        if isinstance(items, Unequal):  # an empty list has no shape of its own
            model = max(items, key=np.ndim)
            items = Unequal(model[:0] if one.shape == (0,) else one for one in items)
        first = items[0] if isinstance(items, Unequal) else getattr(items, "values", items)
        if not isinstance(first, np.ndarray) or first.dtype.hasobject:
            raise RowError(
                SchemaError, 0, "a mask must be an array; declare it as tb.Image or tb.Raw"
            )
        return items, first

    def _image_sizes(self) -> Array | None:
        """(height, width) of the image that each item follows."""
        if self._lead is None or not len(rows := self._lead.rows):
            return None
        items = np.searchsorted(rows, self.rows).clip(max=len(rows) - 1)
        sizes: Array = self._lead.clips.sizes[items, AREA]
        return sizes

    def _is_stack(self, shape: tuple[int, ...], layout: str | None) -> bool:
        """Whether three axes are [frames or instances, H, W], rather than [H, W, C]."""
        if (sizes := self._image_sizes()) is None or not self._lead:
            return layout == "channels_first"
        fits_last, fits_first = (
            _are_alike(np.array(axes), sizes[0]) for axes in (shape[1:], shape[:2])
        )
        if fits_last != fits_first:
            return bool(fits_last)
        return layout == "channels_first" or (
            bool(fits_last) and shape[-1] > 4 and (layout is None or self._lead.clips.rank == 4)
        )

    def _check_not_turned(self, clips: Clips) -> None:
        if (sizes := self._image_sizes()) is None:
            return
        own = clips.sizes[:, AREA]
        are_turned = (
            _are_alike(own[:, ::-1], sizes) & ~_are_alike(own, sizes) & (clips.sizes[:, 0] > 0)
        )
        for item in np.flatnonzero(are_turned)[:1].tolist():
            problem = (
                f"the mask is {own[item].tolist()} and its image {sizes[item].tolist()}, so one is "
                "turned; store them alike, or see whether the image needs orient=True or False"
            )
            raise RowError(SchemaError, item, problem)

    def _as_bytes(self, ids: Array) -> Array:
        ids = np.ascontiguousarray(ids, self._dtype)
        return (ids[..., None] if self._is_flat else ids).view(np.uint8)

    def _computed(self, programs: list[Program]) -> list[Column]:
        columns = super()._computed([replace(one, channels_first=False) for one in programs])
        return [
            _each_array(partial(self._as_ids, program.channels_first), column)
            for program, column in zip(programs, columns, strict=True)
        ]

    def _as_ids(self, channels_first: bool, values: Array) -> Array:
        ids: Array = values.view(self._dtype)
        if self._is_flat:
            return ids[..., 0]
        return np.ascontiguousarray(np.moveaxis(ids, -1, -3) if channels_first else ids)


def _each_array(change: Callable[[Array], Array], column: Any) -> Column:
    if isinstance(column, Ragged):
        return Ragged(_each_array(change, column.values), column.offsets)
    return Unequal(map(change, column)) if isinstance(column, Unequal) else change(column)


def _are_alike(a: Array, b: Array) -> Any:
    """Whether sizes have one shape, as far as rounding the smaller allows."""
    gap = abs(a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0])
    return gap < np.maximum(a.sum(axis=-1), b.sum(axis=-1))
